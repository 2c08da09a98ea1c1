"""torch.autocast, which treats the five products as it does `linear`."""

from typing import Any

import torch
from torch import Tensor

from nybl._operands import Encoded, FeedForward
from nybl._outputs import FLOATS

# How many of the leading arguments are cast. `moe`'s routing weights are not among them.
PRODUCTS = {"gemm": 3, "grouped_gemm": 4, "gemm_list": 2, "swiglu": 2, "moe": 2}


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype in FLOATS else value
    if isinstance(value, (list, tuple)):
        return [_cast(item, dtype) for item in value]
    if isinstance(value, FeedForward):
        return value.map(lambda w: _cast(w, dtype), lambda bias: _cast(bias, dtype))
    return value


def autocast(operation: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    if operation not in PRODUCTS:
        return arguments
    out, out_dtype, *inputs = arguments
    x, w = inputs[:2]
    first = x[0] if isinstance(x, (list, tuple)) and len(x) > 0 else x
    device = first.device.type if isinstance(first, (Tensor, Encoded)) else None
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return arguments
    dtype = torch.get_autocast_dtype(device)
    if out is None and out_dtype is None:
        out_dtype = dtype
    # Packed floats would have to be packed again at every call, so the rest takes their type.
    matrix: Any = w.down if isinstance(w, FeedForward) else w
    if isinstance(matrix, Encoded) and matrix.dtype is not None:
        dtype = matrix.dtype
    count = PRODUCTS[operation]
    return (out, out_dtype, *_cast(inputs[:count], dtype), *inputs[count:])
