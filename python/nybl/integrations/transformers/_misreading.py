"""Keeps plain transformers from loading a save that it would misread."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nybl._layers import Layer, StackedExperts, SwiGLU
from nybl.checkpoints._folder import REFUSAL, WEIGHTS_ENTRY, is_refusal
from nybl.integrations.transformers._conversions import converter_for, stacks_experts
from nybl.integrations.transformers._recognize import find_layers, is_experts
from nybl.integrations.transformers._rows import Rows
from nybl.integrations.transformers._schemes import WHOLE_ROW, Scheme
from nybl.integrations.transformers._tensors import Style
from nybl.integrations.transformers._writing import quantized_layers


def _has_float_experts(model: Any) -> bool:
    layers = set(find_layers(model)) - quantized_layers(model).keys()
    return any(
        is_experts(layer) or (isinstance(layer, Layer) and not isinstance(layer, SwiGLU))
        for layer in map(model.get_submodule, layers)
    )


def _of_experts(model: Any, schemes: set[Scheme], has_linears: bool) -> str | None:
    """In compressed-tensors' layout."""
    if _has_float_experts(model):
        return "it takes all experts to be quantised"
    if len(schemes) > 1:
        return "it takes all experts to be quantised alike"
    if has_linears:
        return None
    for scheme in schemes:  # It decodes these itself, and not as that library does.
        if scheme.format == "nvfp4":
            return "it leaves out the global scales of NVFP4 experts"
        if scheme.has_zeros:
            return "it leaves out the zero points of INT4 experts"
        if scheme.format == "fp8" and scheme.block != WHOLE_ROW:
            return "it takes FP8 experts to have a scale for each row"
    return None


def misreading(
    model: Any, matrices: Mapping[str, Rows], rules: list[Any] | None, style: Style
) -> str | None:
    """Why transformers would load wrong or random weights, and at most write of it in its log.

    `rules` are as `stored_tensors` takes them.
    """
    if style == "gpt-oss":
        return None
    # Llama 4's are the only experts that it makes Linears of, for compressed-tensors to decode.
    has_linears = any(isinstance(module, StackedExperts) for module in model.modules())
    experts = {rows.scheme for rows in matrices.values() if len(rows.shape) == 3}
    if style == "compressed-tensors" and (reason := _of_experts(model, experts, has_linears)):
        return reason
    if experts and rules is None:
        return "it does not decode experts that are stored fused"
    is_unstacked = False
    for name, rows in matrices.items():
        rule = converter_for(name, rules or [])
        if len(rows.shape) == 2 and rule:
            return f"it does not decode the matrices from which it makes {name}"
        sizes = zip(rows.shape[-2:], rows.scheme.block, strict=True)
        is_in_blocks = style != "compressed-tensors" and rows.scheme.format == "fp8"
        if is_in_blocks and any(size > side and size % side for size, side in sizes):
            return "it takes FP8's blocks to divide a matrix evenly"
        is_unstacked |= len(rows.shape) == 3 and not (rule and stacks_experts(rule))
    # Last, because this one alone has a remedy.
    if is_unstacked and not has_linears:
        return "it has no rule for stacking this family's experts"
    return None


def add_refusal(config_file: Path, reason: str) -> None:
    """After the save, since transformers never writes this entry."""
    config = json.loads(config_file.read_text(encoding="utf-8"))
    config[WEIGHTS_ENTRY] = REFUSAL + reason
    config_file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def drop_refusal(config: Any) -> None:
    if is_refusal(getattr(config, WEIGHTS_ENTRY, None)):
        delattr(config, WEIGHTS_ENTRY)
