"""Parameters that either engine's loader fills and shards, with no padding for a kernel."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from nybl.integrations._serving.layouts import WHOLE, Part
from nybl.integrations._serving.shard import GATE_UP, MATRICES, Shard


def create_parameters(layer: Any, shard: Shard, experts: int, loader: Any, advice: str) -> None:
    """`loader` is the layer's own method, and `advice` says how the engine reloads weights."""

    def per_matrix(matrix: str) -> tuple[int, ...]:
        return (experts, shard.stacked(matrix)) if matrix == GATE_UP else (experts,)

    for name, (matrix, part) in shard.parameters.items():
        if part.block == (WHOLE, WHOLE):
            # If a model's loader leaves up's scale out, that must show.
            tensor, kind = torch.full(per_matrix(matrix), torch.nan, dtype=part.dtype), "tensor"
        else:
            rows, columns = shard.grid(matrix, part)
            sizes = experts, shard.stacked(matrix) * rows, columns * part.dtype.itemsize
            tensor = torch.zeros(sizes, dtype=torch.uint8).view(part.dtype)  # E8M0 has no zero.
            kind = (
                "channel" if part.block[1] == WHOLE else "group" if part.block[0] == 1 else "block"
            )
        load = _converting(loader.__func__, shard, matrix, part, tensor.shape, advice)
        _add(layer, name, tensor, weight_loader=MethodType(load, layer), quant_method=kind)
    for name in shard.layout.unused:
        for matrix in MATRICES:
            # Some models write these directly. vLLM's reload is told not to wait for them.
            tensor = torch.ones(per_matrix(matrix), dtype=torch.float32)
            _add(layer, f"{matrix}_{name}", tensor, weight_loader=_skip, weight_loader_numel=0)


def create_biases(
    layer: Any, shard: Shard, experts: int, loader: Any, name: str, dtype: torch.dtype
) -> None:
    for matrix in MATRICES:
        rows = shard.stacked(matrix) * shard.size(matrix)[0]
        _add(
            layer, f"{matrix}_{name}", torch.zeros(experts, rows, dtype=dtype), weight_loader=loader
        )


def _add(layer: Any, name: str, tensor: Tensor, **attributes: Any) -> None:
    parameter = torch.nn.Parameter(tensor, requires_grad=False)
    vars(parameter).update(attributes)
    layer.register_parameter(name, parameter)


def _converting(
    load: Callable[..., Any], shard: Shard, matrix: str, part: Part, shape: torch.Size, advice: str
) -> Callable[..., Any]:
    sides = zip(part.block, shard.block(matrix, part), strict=True)
    down, across = (stored // side if stored else 1 for stored, side in sides)
    rows, columns = shard.grid(matrix, part, shard.ranks)

    @functools.wraps(load)
    def convert_and_load(
        layer: Any, param: Any, loaded_weight: Any, *rest: Any, **more: Any
    ) -> Any:
        if shard.layout.operand and (param.shape, param.dtype) != (shape, part.dtype):
            raise RuntimeError(f"nybl has packed these experts. Update them {advice}.")
        if part.convert:
            loaded_weight = part.convert(loaded_weight.to(param.device))
        if down > 1:
            loaded_weight = loaded_weight.to(part.dtype).repeat_interleave(down, -2)[..., :rows, :]
        if across > 1:
            loaded_weight = loaded_weight.to(part.dtype).repeat_interleave(across, -1)[
                ..., :columns
            ]
        return load(layer, param, loaded_weight, *rest, **more)

    return convert_and_load


def _skip(param: Any, *rest: Any, **more: Any) -> bool:
    return True
