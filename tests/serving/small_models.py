"""Small random checkpoints in their makers' layouts, and how an engine is held to transformers."""

import ipaddress

import float64
import formats
import psutil
import torch
import transformers
from safetensors.torch import save_file

import nybl

VOCABULARY, LAYERS, STEPS = 128, 2, 12
PROMPTS = [list(range(5, 24)), [90, 3, 41], list(range(120, 50, -7))]
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TO_QUANTISE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_KINDS = {
    "qwen3_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 80,
        "norm_topk_prob": True,
    },
    # Three blocks wide, so the second of two ranks starts inside one.
    "qwen3_moe in FP8": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 384},
    "qwen3_moe to quantise": _TO_QUANTISE,
    "qwen3_moe with a dense layer": _TO_QUANTISE
    | {"mlp_only_layers": [0], "intermediate_size": 64},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    # Three MXFP4 blocks wide, so two ranks get 64 and 32.
    "gpt_oss": {"num_local_experts": 6, "num_experts_per_tok": 4, "intermediate_size": 96},
}


def random_mxfp4(*shape):
    """With a deviation of about 0.1."""
    *rows, k = shape
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8)
    return nybl.MXFP4(codes, torch.randint(121, 124, (*rows, k // 32), dtype=torch.uint8))


def write(folder, kind, seed, sinks):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind.split()[0], **_SIZES, **_KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.3)
        if name.endswith("sinks") and not sinks:
            parameter.fill_(-1e4)
    if kind == "gpt_oss":
        _save_as_mxfp4(model, folder)
    elif kind.endswith("FP8"):
        _save_as_fp8(model, folder)
    else:
        model.save_pretrained(folder)
    return model.float().eval()


def _save_as_mxfp4(model, folder):
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        matrices = tensors.pop(name).mT
        q = random_mxfp4(*matrices.shape)
        matrices.copy_(float64.decode(q))
        tensors[f"{name}_blocks"] = q.codes.unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = q.scales
    _save(model, folder, tensors, {"quant_method": "mxfp4"})


def _save_as_fp8(model, folder):
    """As Qwen stores experts. The other layers stay in BF16, for want of vLLM's CPU kernels."""
    tensors = {name: t for name, t in model.state_dict().items() if ".experts." not in name}
    for name, stack in model.float().named_parameters():
        prefix, _, fused = name.partition(".experts.")
        projections = fused.split("_")[:-1]
        for expert, matrices in enumerate(stack if fused else ()):
            for projection, matrix in zip(
                projections, matrices.chunk(len(projections)), strict=True
            ):
                stored, values = formats.BLOCK_FP8.random(*matrix.shape)
                matrix.copy_(values)
                place = f"{prefix}.experts.{expert}.{projection}_proj"
                tensors |= {f"{place}.{part}": tensor for part, tensor in stored.items()}
    others = [name for name, _ in model.named_modules() if name.endswith(("_proj", ".gate"))]
    _save(model, folder, tensors, formats.BLOCK_FP8.config | {"modules_to_not_convert": others})


def _save(model, folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    type(model.config)(**config, quantization_config=quantization).save_pretrained(folder)


@torch.no_grad()
def expected_logprobs(model, prompt, tokens):
    """[tokens, vocabulary]: what each of `tokens` would have been chosen from."""
    logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    return logits.float().log_softmax(-1)


def assert_agrees(model, completions):
    """`completions` has, for each of PROMPTS, its tokens and their [STEPS, vocabulary] logprobs."""
    errors = [
        (torch.as_tensor(logprobs) - expected_logprobs(model, prompt, tokens)).abs().amax(-1)
        for prompt, (tokens, logprobs) in zip(PROMPTS, completions, strict=True)
    ]
    errors = torch.cat(errors)
    print("largest error of each step:", errors.sort().values)
    assert len(errors) == len(PROMPTS) * STEPS
    # A near tie in a router sends a token to another expert in BF16, so a few steps may differ.
    assert errors.quantile(0.8) < 0.15
    assert errors.isfinite().all()


def assert_loopback_only():
    """Of this process and the engine's. They must listen somewhere, or this would show nothing."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [s for process in processes for s in process.net_connections()]
    addresses = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
    assert addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses


def reports(log):
    """The plug-in's lines, without their loggers' prefixes."""
    lines = log.read_text(errors="replace").splitlines()
    return [line[line.index("nybl runs") :] for line in lines if "nybl runs" in line]
