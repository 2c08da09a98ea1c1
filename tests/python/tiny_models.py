"""Small random transformers models, and gpt-oss checkpoints in their real layout."""

import json

import float64
import random_data
import scaled
import torch
import transformers
from safetensors.torch import save_file

import nybl

FORMATS = ["mxfp4", "fp8", "nvfp4", "int4"]
PROMPT = torch.arange(3, 23).view(2, 10)
SIZES = {
    "vocab_size": 128,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
EXTRAS = {
    "llama": {"mlp_bias": True},
    "phi3": {},
    "gemma": {"head_dim": 16},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 4},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "zamba": {  # Its third and fifth layers share a block.
        "num_hidden_layers": 5,
        "layers_block_type": ["mamba", "mamba", "hybrid", "mamba", "hybrid"],
        "use_mamba_kernels": False,
    },
    "qwen3_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
}


def tiny_model(kind, dtype=torch.float32, **changes):
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **EXTRAS[kind], **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.3)
    return model.eval()


def accelerate(model, *arguments, **options):
    return nybl.accelerate(model, *arguments, progress=False, **options)


def decode(q):
    return (float64 if isinstance(q, nybl.MXFP4) else scaled).decode(q)


def load(folder, *arguments, **options):
    return nybl.from_pretrained(folder, *arguments, progress=False, **options)


def load_plainly(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def assert_has_the_weights(theirs, model):
    """transformers decodes to BF16, and rounds FP8's scales to it first."""
    theirs(PROMPT)  # Decompresses the weights.
    for name, layer in model.named_modules():
        if hasattr(layer, "ffn"):
            floats = nybl.unpack(layer.ffn).map(decode)
            for key, expected in layer.layout.weights(floats).items():
                result = theirs.get_submodule(name).state_dict()[key]
                torch.testing.assert_close(result.double(), expected.double(), rtol=2**-7, atol=0)


def write_shards(folder, tensors, shards):
    files = {
        name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors"
        for index, name in enumerate(tensors)
    }
    for file in set(files.values()):
        part = {name: tensors[name].contiguous() for name in tensors if files[name] == file}
        save_file(part, folder / file, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def write_gpt_oss(folder, change=lambda tensors: None, **settings):
    model = tiny_model("gpt_oss", torch.bfloat16, **settings)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        q = random_data.weights(*tensors.pop(name).mT.shape, device="cpu", dtype="mxfp4")
        tensors[f"{name}_blocks"] = q.codes.unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = q.scales + 1
    change(tensors)
    write_shards(folder, tensors, 3)
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(folder)
