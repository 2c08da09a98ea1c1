"""Layers that are stored an expert at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from nybl import Error, FeedForward
from nybl._errors import bad_argument
from nybl._operands import Quantized, kind_of
from nybl.checkpoints._folder import read_config
from nybl.checkpoints._store import Store

Matrix = Tensor | Quantized

# Gate, up and down.
_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def _outline(matrix: object) -> str:
    if not isinstance(matrix, (Tensor, Quantized)):
        raise bad_argument("stack", "matrices", "tensors or quantised weights", type(matrix))
    order = ", preshuffled" if getattr(matrix, "preshuffled", False) else ""
    return f"{kind_of(matrix)}{order}, of shape {list(matrix.shape)} on {matrix.device}"


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """A copy [E, N, K] of matrices [N, K] of one kind. No value changes."""
    if len(matrices) == 0:
        raise bad_argument("stack", "matrices", "at least one", "none")
    first = matrices[0]
    for index, matrix in enumerate(matrices):
        if _outline(matrix) != _outline(first):
            raise bad_argument("stack", f"matrices[{index}]", _outline(first), _outline(matrix))

    def stacked(parts: Sequence[Any]) -> Any:
        return torch.stack(list(parts)) if isinstance(parts[0], Tensor) else parts[0]

    if isinstance(first, Tensor):
        return torch.stack([matrix for matrix in matrices if isinstance(matrix, Tensor)])
    fields = ([getattr(matrix, name) for matrix in matrices] for name in first.__match_args__)
    result = type(first)(*map(stacked, fields))
    result._from_differentiable = any(getattr(m, "_from_differentiable", False) for m in matrices)
    return result


def _count(store: Store, name: str, found: int) -> int:
    """`moe` skips an id past the last expert, so the loss of the last ones would never show."""
    config = read_config(store.folder)
    model = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for key in ("n_routed_experts", "num_experts", "num_local_experts"):
        if isinstance(stated := model.get(key), int) and stated > found:
            problem = f"expected {stated} experts, as config.json's {key} says, got {found}"
            raise store.fault(name, f"{problem}; if that is right, give their ids")
    return found


def read_experts(
    store: Store,
    read_matrix: Callable[[str], Matrix],
    name: str,
    ids: Iterable[int] | None,
    settings: dict[str, Any],
) -> FeedForward:
    parts = [ending.split(".") for ending in store.endings(f"{name}.")]
    stored = {(int(p[0]), p[1]) for p in parts if len(p) > 2 and p[0].isdecimal()}
    modules = {module for _, module in stored}
    roles = next((roles for roles in _NAMES if roles[2] in modules), None)
    if roles is None or not modules <= set(roles):
        expected = " or ".join("<expert>." + "/".join(roles) for roles in _NAMES)
        raise store.fault(name, f"expected {expected} under it, got {sorted(modules) or 'none'}")
    if roles[0] not in modules and "activation" not in settings:
        raise store.fault(name, f"it has no {roles[0]}; if that is right, name its activation")
    chosen = list(range(_count(store, name, max(stored)[0] + 1)) if ids is None else ids)

    def stacked(module: str, tensor: str) -> Any:
        read = store.tensor if tensor == "bias" else read_matrix
        matrices = [read(f"{name}.{expert}.{module}.{tensor}") for expert in chosen or [0]]
        try:
            return stack(matrices).narrow(0, 0, len(chosen))
        except Error as error:
            raise store.fault(f"{name}.*.{module}.{tensor}", str(error)) from None

    with_bias = {p[1] for p in parts if p[2:] == ["bias"]}
    weights: list[Any] = [
        stacked(module, "weight") if module in modules else None for module in roles
    ]
    biases: list[Any] = [
        stacked(module, "bias") if module in with_bias else None for module in roles
    ]
    return FeedForward(*weights, *biases, **settings)
