"""Allocating results, and folding leading dimensions into the rows that the library takes."""

import math
from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from nybl._errors import bad_argument
from nybl._operands import MXFP4

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def require_tensor(operation: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise bad_argument(operation, name, "a tensor", type(value))


def require_rank(operation: str, name: str, shape: Sequence[int], rank: int) -> None:
    if len(shape) != rank:
        raise bad_argument(operation, name, f"{rank} dimensions", f"shape {list(shape)}")


def _is_expanded(tensor: Tensor) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and stride == 0 for size, stride in steps)


def output_for(
    operation: str,
    x: Tensor,
    shape: tuple[int, ...],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """`out`, or a new tensor beside `x`, which may be MXFP4 codes."""
    if out is None:
        if out_dtype is None:
            if x.dtype in FLOATS:  # torch takes a while to parse each argument.
                return x.new_empty(*shape) if shape else x.new_empty(())
            out_dtype = torch.bfloat16
        elif out_dtype not in FLOATS:
            raise bad_argument(operation, "out_dtype", "bfloat16, float16 or float32", out_dtype)
        return x.new_empty(shape, dtype=out_dtype)
    require_tensor(operation, "out", out)
    if out.shape != shape:
        raise bad_argument(operation, "out", f"shape {list(shape)}", list(out.shape))
    if out_dtype is not None and out_dtype != out.dtype:
        raise bad_argument(operation, "out_dtype", f"out's type, {out.dtype}", out_dtype)
    # The library finds every overlap, but `as_rows` may hand it a copy.
    if len(shape) > 2 and _is_expanded(out):
        raise bad_argument(operation, "out", "distinct elements", f"strides {list(out.stride())}")
    if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
        raise bad_argument(operation, "out", "a tensor that needs no gradient", "one that does")
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)  # Autograd may have saved the old contents.
    return out


@overload
def as_rows(x: Tensor) -> Tensor: ...
@overload
def as_rows(x: MXFP4) -> MXFP4: ...
def as_rows(x: Tensor | MXFP4) -> Tensor | MXFP4:
    """[..., K] as [M, K]: a view, unless no strides can express that."""
    if isinstance(x, MXFP4):
        if x.codes.ndim == 2 or x.preshuffled:
            return x
        return MXFP4(as_rows(x.codes), as_rows(x.scales))
    shape = x.shape
    if len(shape) in (0, 2):  # The library reports the first.
        return x
    return x.reshape(math.prod(shape[:-1]), shape[-1])


def store_rows(out: Tensor, rows: Tensor) -> None:
    """Completes a write to `as_rows(out)`, which may have been a copy."""
    if rows is not out and not out.is_contiguous():
        with torch.no_grad():
            out.copy_(rows.view(out.shape))
