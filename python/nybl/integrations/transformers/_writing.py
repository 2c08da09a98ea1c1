"""A model's quantised matrices, from its state dict to a checkpoint's names and layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from nybl._C import Error
from nybl._layers import Layer, StackedExperts
from nybl.integrations.transformers._conversions import (
    rules_for_linear_experts,
    rules_for_saving_quantized,
    stacks_experts,
)
from nybl.integrations.transformers._rows import Rows, move_rows
from nybl.integrations.transformers._schemes import Scheme
from nybl.integrations.transformers._tensors import Style, as_tensors


@contextmanager
def having(holder: Any, name: str, value: Any) -> Iterator[None]:
    before = {key: old for key, old in vars(holder).items() if key == name}
    if value is not None:
        setattr(holder, name, value)
    try:
        yield
    finally:
        vars(holder).pop(name, None)
        vars(holder).update(before)


def quantized_layers(model: Any) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, Layer)}
    return {name: each for name, each in layers.items() if each.layout and not each.ffn.down.dtype}


def take_matrices(model: Any, state_dict: dict[str, Tensor]) -> dict[str, Rows]:
    """Removes the quantised ones from `state_dict`."""
    matrices = {}
    for name, layer in quantized_layers(model).items():
        keys = [key for key in state_dict if key.startswith(f"{name}.")]
        own = {key.removeprefix(f"{name}."): state_dict.pop(key) for key in keys}
        weights = layer.layout.take(own, Scheme.of(layer.ffn.up), Scheme.of(layer.ffn.down))
        for key, weight in (own | weights).items():
            if isinstance(weight, Rows):
                matrices[f"{name}.{key}"] = weight
            else:
                state_dict[f"{name}.{key}"] = weight
    return matrices


def _is_one_matrix(rows: Rows) -> bool:
    try:
        rows.matrix()
    except Error:
        return False
    return True


def rules_for(model: Any, matrices: dict[str, Rows]) -> list[Any]:
    rules = rules_for_saving_quantized(model)
    if any(map(stacks_experts, rules)):
        return rules
    # Llama 4's are the only experts that transformers itself makes Linears of.
    has_linears = any(isinstance(module, StackedExperts) for module in model.modules())
    is_split = has_linears or not all(map(_is_one_matrix, matrices.values()))
    return rules_for_linear_experts() + rules if is_split else rules


def stored_tensors(
    model: Any, matrices: dict[str, Rows], rules: list[Any], style: Style
) -> dict[str, Tensor]:
    """Empties `matrices`."""
    from transformers.core_model_loading import revert_weight_conversion

    def revert(names: list[str], parts: list[Tensor]) -> Any:
        with having(model, "_weight_conversions", rules):
            return revert_weight_conversion(model, dict(zip(names, parts, strict=True)))

    tensors: dict[str, Tensor] = {}
    for scheme in dict.fromkeys(rows.scheme for rows in matrices.values()):
        names = [name for name, rows in matrices.items() if rows.scheme == scheme]
        stored = move_rows(partial(revert, names), [matrices.pop(name) for name in names])
        for name in list(stored):
            parts = as_tensors(name, stored.pop(name).matrix(), style)
            tensors |= {key: part.clone() for key, part in parts.items()}  # A file has no views.
    return tensors
