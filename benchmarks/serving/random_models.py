"""Real models' shapes with random weights, so that nothing has to be downloaded."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

SHAPES: dict[str, dict[str, Any]] = {
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "vocab_size": 201088,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "qwen3-30b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "vocab_size": 151936,
    },
}


def write_config(name: str, folder: Path, layers: int | None) -> None:
    config = SHAPES[name] | {"dtype": "bfloat16"}
    if layers:
        config["num_hidden_layers"] = layers
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")


@torch.no_grad()
def randomize(name: str, parameter: torch.Tensor, seed: int = 0) -> None:
    """Keeps activations near 1, so that tokens spread over the experts as in a trained model."""
    random = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()) + seed)
    if parameter.dtype == torch.uint8:
        low, high = (119, 121) if "scale" in name else (0, 256)
        parameter.random_(low, high, generator=random)
    elif "norm" in name:
        parameter.fill_(1)
    elif "embed" in name:
        parameter.normal_(generator=random)
    elif "bias" in name or parameter.ndim == 1:
        parameter.normal_(std=0.02, generator=random)
    else:
        # Attention averages a request's tokens, and at full size would route them all alike.
        gain = 0.25 if "o_proj" in name else 1
        parameter.normal_(std=gain / parameter.shape[-1] ** 0.5, generator=random)


@register_model_loader("random")
class RandomLoader(DummyModelLoader):
    """vLLM's own dummy weights are so small that every token goes to the same experts."""

    def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
        for name, parameter in model.named_parameters():
            randomize(name, parameter)
