"""A model's quantised matrices, from its state dict to a checkpoint's names and layout."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from nybl._C import Error
from nybl._layers import Layer
from nybl.integrations.transformers._conversions import converter_for, steps_of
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


def _revert(model: Any, rules: list[Any], names: list[str], tensors: list[Tensor]) -> Any:
    from transformers.core_model_loading import revert_weight_conversion

    with having(model, "_weight_conversions", rules):
        return revert_weight_conversion(model, dict(zip(names, tensors, strict=True)))


def stored_names(model: Any, floats: Mapping[str, Tensor], rules: list[Any]) -> dict[str, int]:
    """What a save will call them, with the rank of each."""
    shapes = [torch.empty_like(tensor, device="meta") for tensor in floats.values()]
    return {name: t.ndim for name, t in _revert(model, rules, list(floats), shapes).items()}


def _take_single_experts(
    model: Any, matrices: dict[str, Rows], rules: list[Any]
) -> Iterator[tuple[str, Rows]]:
    """Quantisers store each expert by itself, even in a family that has no rule to split them."""
    renamings = [rule for rule in rules if not steps_of(rule)]
    for name, layer in quantized_layers(model).items():
        gate_up, down = f"{name}.gate_up_proj", f"{name}.down_proj"
        if not name.endswith(".experts") or not {gate_up, down} <= matrices.keys():
            continue
        if layer.layout.interleaved or converter_for(gate_up, rules):
            continue
        end = ".0.down_proj.weight"
        (stored,) = _revert(model, renamings, [name + end], [torch.empty(0)])
        split = partial(_split_experts, stored.removesuffix(end))
        yield from move_rows(partial(split, ("gate", "up")), [matrices.pop(gate_up)]).items()
        yield from move_rows(partial(split, ("down",)), [matrices.pop(down)]).items()


def _split_experts(name: str, roles: tuple[str, ...], stacks: list[Tensor]) -> dict[str, Tensor]:
    return {
        f"{name}.{index}.{role}_proj.weight": part
        for index, expert in enumerate(stacks[0])
        for role, part in zip(roles, expert.chunk(len(roles)), strict=True)
    }


def _take_by_rules(
    model: Any, matrices: dict[str, Rows], rules: list[Any]
) -> Iterator[tuple[str, Rows]]:
    for scheme in dict.fromkeys(rows.scheme for rows in matrices.values()):
        names = [name for name, rows in matrices.items() if rows.scheme == scheme]
        stored = move_rows(partial(_revert, model, rules, names), [matrices.pop(n) for n in names])
        while stored:
            yield stored.popitem()


def stored_tensors(
    model: Any, matrices: dict[str, Rows], rules: list[Any] | None, style: Style
) -> dict[str, Tensor]:
    """Empties `matrices`. With None for `rules`, they keep the model's own names."""
    singles = () if rules is None else _take_single_experts(model, matrices, rules)
    expected = sum(rows.shape.numel() for rows in matrices.values())
    tensors: dict[str, Tensor] = {}
    sizes = {}
    for name, rows in chain(singles, _take_by_rules(model, matrices, rules or [])):
        parts, sizes[name] = as_tensors(name, rows.matrix(), style), rows.shape.numel()
        tensors |= {key: part.clone() for key, part in parts.items()}  # A file has no views.
    if sum(sizes.values()) != expected:
        raise Error(
            "save_pretrained: transformers' rules give several of this model's matrices one name; "
            "pass save_original_format=False"
        )
    return tensors
