"""The `quantization_config` of a save."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nybl.integrations.transformers._recognize import find_layers
from nybl.integrations.transformers._rows import Rows
from nybl.integrations.transformers._schemes import WHOLE_ROW, Scheme
from nybl.integrations.transformers._tensors import Style, config_group
from nybl.integrations.transformers._writing import quantized_layers, stored_names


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


def in_floats(model: Any, floats: Mapping[str, Tensor], rules: list[Any]) -> list[str]:
    """The modules that a reader might take for quantised.

    transformers goes by its modules' names, and the engines mostly by the checkpoint's.
    """
    names = {name for name, module in model.named_modules() if _is_matrix(module)}
    for name in set(find_layers(model)) - quantized_layers(model).keys():
        matrices = getattr(getattr(model.get_submodule(name), "layout", None), "matrices", ())
        names |= {name, *(f"{name}.{matrix}".removesuffix(".weight") for matrix in matrices)}
    for name, rank in stored_names(model, floats, rules).items():
        if rank == 2 and name.endswith(".weight"):
            names.add(name.removesuffix(".weight"))
    return sorted(names)


def _is_matrix(module: Any) -> bool:
    return getattr(module._parameters.get("weight"), "ndim", 0) == 2


def _group(scheme: Scheme, is_fp8_experts: bool, targets: list[str]) -> dict[str, Any]:
    group = config_group(scheme, targets)
    if is_fp8_experts:  # vLLM takes those only beside FP8 activations.
        scales = {"strategy": "group", "group_size": scheme.block[1]}
        scales = {"strategy": "token"} if scheme.block == WHOLE_ROW else scales
        group["input_activations"] = {"num_bits": 8, "type": "float", "dynamic": True, **scales}
    return group


def _groups(matrices: Mapping[str, Rows]) -> list[dict[str, Any]]:
    """transformers takes the first for the experts'. It is for all that no other names."""
    targets = defaultdict(list)
    for name, rows in sorted(matrices.items(), key=lambda item: -len(item[1].shape)):
        is_fp8_experts = rows.scheme.format == "fp8" and len(rows.shape) == 3
        targets[rows.scheme, is_fp8_experts].append(name.removesuffix(".weight"))
    first, *others = targets
    return [_group(*first, ["Linear"]), *(_group(*kind, targets[kind]) for kind in others)]


def quantization_config(
    model: Any, matrices: Mapping[str, Rows], floats: list[str], style: Style
) -> dict[str, Any]:
    if style == "gpt-oss":
        return {"quant_method": "mxfp4", "modules_to_not_convert": floats}
    if style != "compressed-tensors":
        lists = ("ignored_layers", "modules_to_convert")
        kept = {key: value for key, value in model._nybl_origin.config.items() if key not in lists}
        return kept | {"activation_scheme": "dynamic", "modules_to_not_convert": floats}
    groups = _groups(matrices)
    formats = {group["format"] for group in groups}
    # vLLM asks for a single expert's name, even if the checkpoint has them fused.
    experts = [rf"re:{re.escape(name)}\." for name in floats if name.endswith(".experts")]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": floats + experts,
    }
