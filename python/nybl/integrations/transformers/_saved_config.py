"""The `quantization_config` of a save, and whether plain transformers would read that rightly."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from nybl._layers import Layer, StackedExperts, SwiGLU
from nybl.integrations.transformers._conversions import stacks_experts, steps_of
from nybl.integrations.transformers._recognize import find_layers, is_experts
from nybl.integrations.transformers._rows import Rows
from nybl.integrations.transformers._schemes import Scheme
from nybl.integrations.transformers._tensors import Style, config_group
from nybl.integrations.transformers._writing import quantized_layers


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a model came from, if its `quant_method` was "fp8"."""

    style: Style
    config: dict[str, Any]

    def can_store(self, scheme: Scheme) -> bool:
        if scheme.format == "mxfp4":
            return self.style == "deepseek-v4"
        return scheme[:2] == ("fp8", tuple(self.config.get("weight_block_size") or ()))


def choose_style(model: Any, matrices: Mapping[str, Rows]) -> Style:
    schemes = {rows.scheme for rows in matrices.values()}
    styles = {layer.layout.style for layer in quantized_layers(model).values()}
    if styles == {"gpt-oss"} and schemes == {Scheme("mxfp4")}:
        return "gpt-oss"
    origin: Origin | None = getattr(model, "_nybl_origin", None)
    return origin.style if origin and all(map(origin.can_store, schemes)) else "compressed-tensors"


def _in_floats(model: Any) -> list[str]:
    """The modules that a reader might take for quantised."""
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    for name in set(find_layers(model)) - quantized_layers(model).keys():
        matrices = getattr(getattr(model.get_submodule(name), "layout", None), "matrices", ())
        names += [name, *(f"{name}.{matrix}".removesuffix(".weight") for matrix in matrices)]
    return sorted(names)


def _groups(matrices: Mapping[str, Rows]) -> list[dict[str, Any]]:
    """transformers takes the first for the experts'. It is for all that no other names."""
    targets = defaultdict(list)
    for name, rows in sorted(matrices.items(), key=lambda item: -len(item[1].shape)):
        targets[rows.scheme].append(name.removesuffix(".weight"))
    first, *others = targets
    return [config_group(first, ["Linear"]), *(config_group(s, targets[s]) for s in others)]


def quantization_config(model: Any, matrices: Mapping[str, Rows], style: Style) -> dict[str, Any]:
    if style == "gpt-oss":
        return {"quant_method": "mxfp4", "modules_to_not_convert": _in_floats(model)}
    if style != "compressed-tensors":
        lists = ("ignored_layers", "modules_to_convert")
        kept = {key: value for key, value in model._nybl_origin.config.items() if key not in lists}
        return kept | {"activation_scheme": "dynamic", "modules_to_not_convert": _in_floats(model)}
    groups = _groups(matrices)
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": _in_floats(model),
    }


def _has_float_experts(model: Any) -> bool:
    layers = set(find_layers(model)) - quantized_layers(model).keys()
    return any(
        is_experts(layer) or (isinstance(layer, Layer) and not isinstance(layer, SwiGLU))
        for layer in map(model.get_submodule, layers)
    )


def misreading(
    model: Any, matrices: Mapping[str, Rows], rules: list[Any], style: Style
) -> str | None:
    """Why transformers would load wrong or random weights, and at most write of it in its log."""
    if style == "gpt-oss":
        return None
    converters = [(rule, rule.reverse_transform()) for rule in rules[::-1] if steps_of(rule)]
    experts = {rows.scheme for rows in matrices.values() if len(rows.shape) == 3}
    for name, rows in matrices.items():
        rule = next((rule for rule, back in converters if back.rename_source_key(name)[1]), None)
        if len(rows.shape) == 3 and not (rule and stacks_experts(rule)):
            return "it decodes experts only in a family whose checkpoints store each by itself"
        if len(rows.shape) == 2 and rule:
            return f"it does not decode the matrices from which it makes {name}"
        sizes = zip(rows.shape[-2:], rows.scheme.block, strict=True)
        is_in_blocks = style != "compressed-tensors" and rows.scheme.format == "fp8"
        if is_in_blocks and any(size > side and size % side for size, side in sizes):
            return "it takes FP8's blocks to divide a matrix evenly"
    if style != "compressed-tensors":
        return None
    if _has_float_experts(model):
        return "it takes all experts to be quantised"
    if len(experts) > 1:
        return "it takes all experts to be quantised alike"
    has_linears = any(isinstance(module, StackedExperts) for module in model.modules())
    if experts == {Scheme("nvfp4")} and not has_linears:
        return "it leaves out the global scales of NVFP4 experts"
    return None
