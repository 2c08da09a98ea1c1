"""`save_pretrained` for a model with nybl's layers, whose state dict has their weights."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from nybl._C import Error
from nybl._layers import Layer, SwiGLU
from nybl.integrations.transformers._conversions import rules_for_saving, steps_of
from nybl.integrations.transformers._recognize import find_layers

MXFP4_FORMAT = "mxfp4-pack-quantized"
MXFP4_WEIGHTS = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
"""In compressed-tensors' words."""

_WEIGHTS_FILE = re.compile(
    r"model(?P<variant>\.[^.]+?)?(-\d{5}-of-\d{5})?\.safetensors"
    r"|model\.safetensors\.index(?P<index_variant>\.[^.]+)?\.json"
)


def _quantization_config(model: Any, by_expert: bool) -> dict[str, Any] | None:
    layers = {name: model.get_submodule(name) for name in find_layers(model)}
    quantized: dict[str, Any] = {
        name: layer
        for name, layer in layers.items()
        if isinstance(layer, Layer) and layer.layout and layer.ffn.down.dtype is None
    }
    if not quantized:
        return None
    plain = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    for name in layers.keys() - quantized.keys():
        matrices = getattr(getattr(layers[name], "layout", None), "matrices", ())
        plain += [name, *(f"{name}.{matrix}".removesuffix(".weight") for matrix in matrices)]
    if all(layer.layout.codes_suffix == "_blocks" for layer in quantized.values()):
        return {"quant_method": "mxfp4", "modules_to_not_convert": sorted(plain)}

    weights = {**MXFP4_WEIGHTS, "symmetric": True, "scale_dtype": "torch.uint8"}
    group = {"targets": ["Linear"], "format": MXFP4_FORMAT, "weights": weights}
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": MXFP4_FORMAT,
        "config_groups": {"group_0": group},
        "ignore": sorted(plain),
    }
    # transformers reads experts only if all are quantised and each has its own tensors. It would
    # fill others with random numbers, whereas it refuses a configuration without a method.
    has_plain_experts = any(name.endswith(".experts") for name in layers.keys() - quantized.keys())
    has_experts = any(not isinstance(layer, SwiGLU) for layer in quantized.values())
    if has_plain_experts or (has_experts and not by_expert):
        del config["quant_method"]
    return config


def _weights_files(folder: Path) -> dict[str, str | None]:
    """With the variant of each."""
    matches = filter(None, map(_WEIGHTS_FILE.fullmatch, os.listdir(folder)))
    return {match[0]: match["variant"] or match["index_variant"] for match in matches}


def _move_in(staged: Path, folder: Path) -> None:
    old, new = _weights_files(folder), _weights_files(staged)
    for file in list(staged.iterdir()):
        file.replace(folder / file.name)
    for name, variant in old.items():  # An earlier save's single file would hide these shards.
        if name not in new and variant in new.values():
            (folder / name).unlink()


@contextmanager
def _having(holder: Any, name: str, value: Any) -> Iterator[None]:
    before = {key: old for key, old in vars(holder).items() if key == name}
    if value is not None:
        setattr(holder, name, value)
    try:
        yield
    finally:
        vars(holder).pop(name, None)
        vars(holder).update(before)


def saving_layers(save: Callable[..., None]) -> Callable[..., None]:
    @wraps(save)
    def save_pretrained(model: Any, save_directory: Any, *arguments: Any, **options: Any) -> None:
        if not any(isinstance(module, Layer) for module in model.modules()):
            return save(model, save_directory, *arguments, **options)
        rules = rules_for_saving(model)
        by_expert = options.get("save_original_format", True) and any(
            type(step).__name__ == "MergeModulelist" for rule in rules for step in steps_of(rule)
        )
        quantization = _quantization_config(model, by_expert)
        if quantization and getattr(model.config, "quantization_config", None):
            raise Error("save_pretrained: the model has both MXFP4 layers and another quantisation")

        folder = Path(save_directory).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with (
            _having(model, "_weight_conversions", rules),
            _having(model.config, "quantization_config", quantization),
            # Written aside first, so that a failure leaves the old files whole.
            TemporaryDirectory(prefix=".saving-", dir=folder) as temporary,
        ):
            staged = Path(temporary) / folder.name  # `push_to_hub` takes the name.
            save(model, staged, *arguments, **options)
            return _move_in(staged, folder)

    return save_pretrained
