"""Loads gpt-oss for transformers without ever widening its experts."""

import os
from pathlib import Path
from typing import Any

import torch

from nybl._C import Error
from nybl._config import Precision
from nybl._layers import Experts, check_precision
from nybl._operands import Device
from nybl.checkpoints import Checkpoint


def _local_folder(name: str | os.PathLike[str]) -> Path:
    if isinstance(name, str) and not Path(name).exists() and not name.startswith(("/", ".", "~")):
        from huggingface_hub import snapshot_download

        name = snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"])
    if not (Path(name) / "config.json").is_file():
        raise Error(f"{name}: expected a folder with a config.json")
    return Path(name)


def _read_config(folder: Path) -> Any:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder)
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if (config.model_type, method) != ("gpt_oss", "mxfp4"):
        raise Error(
            f"{folder / 'config.json'}: expected gpt_oss quantised as mxfp4, got "
            f"{config.model_type} quantised as {method}; nybl.accelerate takes other models"
        )
    del config.quantization_config  # Or transformers would load the experts in its own way.
    return config


def _load_without_experts(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    from transformers import GptOssForCausalLM

    class WithoutExperts(GptOssForCausalLM):  # type: ignore[misc]
        _keys_to_ignore_on_load_unexpected = (r"\.mlp\.experts\.",)

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            for layer in self.model.layers:
                layer.mlp.experts = None

    model, faults = WithoutExperts.from_pretrained(
        folder, config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
    )
    # transformers would go on with random numbers in their place.
    for name in faults["missing_keys"]:
        raise Error(f"{folder}: {name}: there is no such tensor")
    for name, got, expected in faults["mismatched_keys"]:
        raise Error(f"{folder}: {name}: expected shape {list(expected)}, got {list(got)}")
    model.__class__ = GptOssForCausalLM
    return model


def load_gpt_oss(
    name: str | os.PathLike[str],
    device: Device = "cpu",
    *,
    dtype: torch.dtype = torch.bfloat16,
    precision: Precision = "full",
    progress: bool = True,
) -> Any:
    """A transformers model from an MXFP4 gpt-oss checkpoint: a folder, or a name on the Hub."""
    from tqdm.auto import tqdm

    check_precision("load_gpt_oss", precision)
    folder = _local_folder(name)
    config = _read_config(folder)
    checkpoint = Checkpoint(folder)
    for tensor in checkpoint.names():  # Only maps them, but finds a damaged shard before any work.
        checkpoint.tensor(tensor)
    model = _load_without_experts(folder, config, dtype).to(device)
    down_shape = (config.num_local_experts, config.hidden_size, config.intermediate_size)
    layers = tqdm(model.model.layers, desc="nybl", unit="layer", disable=not progress)
    for index, layer in enumerate(layers):
        checkpoint.mxfp4(f"model.layers.{index}.mlp.experts.down_proj", down_shape)
        ffn = checkpoint.gpt_oss_experts(index)
        layer.mlp.experts = Experts(ffn.to(device), precision).eval()
    return model
