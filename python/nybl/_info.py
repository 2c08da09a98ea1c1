"""What this build can do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from nybl import _C
from nybl._config import Config
from nybl._errors import bad_argument
from nybl._gemm import check_matrix_lists, values_of
from nybl._operands import MXFP4, FeedForward, Operand, flatten, flatten_feed_forward
from nybl._outputs import FLOATS, as_rows, require_rank, require_tensor


@dataclass(frozen=True)
class Backend:
    name: str
    built: bool
    devices: tuple[torch.device, ...]
    """Those that it can run on."""
    description: str
    """What it found, or why it cannot run."""


def backends() -> list[Backend]:
    """Every back end, also those that this build lacks."""
    return [
        Backend(name, built, tuple(map(torch.device, devices)), description)
        for name, built, devices, description in _C.backends()
    ]


def _stand_in(beside: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An argument that is only asked for its shape and type, and so needs no memory."""
    default = beside.dtype if beside.dtype in FLOATS else torch.bfloat16
    return beside.new_empty((), dtype=dtype or default).expand(shape)


def _product_arguments(op: str, x: Any, w: Any) -> tuple[object, ...]:
    values = as_rows(values_of(op, x))
    operands = (*flatten(op, "x", as_rows(x)), *flatten(op, "w", w))
    require_rank(op, "x", values.shape, 2)
    require_rank(op, "w", w.shape, 2 if op == "gemm" else 3)
    out = _stand_in(values, values.shape[0], w.shape[-2])
    ends = () if op == "gemm" else (_stand_in(values, w.shape[0], dtype=torch.int32),)
    return out, *operands, *ends, None


def _list_arguments(op: str, xs: Any, ws: Any) -> tuple[object, ...]:
    check_matrix_lists(xs, ws)
    outs = [_stand_in(x, x.shape[0], w.shape[0]) for x, w in zip(xs, ws, strict=True)]
    return outs, xs, ws, [1] * len(xs), [0] * len(xs)


def _layer_arguments(op: str, x: Any, ffn: Any) -> tuple[object, ...]:
    require_tensor(op, "x", x)
    x = as_rows(x)
    choice = (*x.shape[:1], 1)
    routing = (_stand_in(x, *choice, dtype=torch.int32), _stand_in(x, *choice))
    return _stand_in(x, *x.shape), x, *flatten_feed_forward(op, ffn), *routing


_QUERIES = {
    "gemm": (_C.gemm_configs, _product_arguments),
    "grouped_gemm": (_C.grouped_gemm_configs, _product_arguments),
    "gemm_list": (_C.gemm_list_configs, _list_arguments),
    "swiglu": (_C.swiglu_configs, _layer_arguments),
    "moe": (_C.moe_configs, _layer_arguments),
}


def configs(
    op: Literal["gemm", "grouped_gemm", "gemm_list", "swiglu", "moe"],
    x: Tensor | MXFP4 | Sequence[Tensor],
    w: Operand | FeedForward | Sequence[Tensor],
) -> list[Config]:
    """The Configs that are valid for `op`, given its first two arguments."""
    if op not in _QUERIES:
        raise bad_argument("configs", "op", f"one of {list(_QUERIES)}", repr(op))
    query, arguments_for = _QUERIES[op]
    return [Config(*fields) for fields in query(*arguments_for(op, x, w))]
