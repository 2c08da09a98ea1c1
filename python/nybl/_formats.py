"""Conversions between floats, MXFP4 and packed weights."""

from collections.abc import Sequence
from typing import Literal, TypeVar, overload

import torch
from torch import Tensor

from nybl import _C
from nybl._dispatch import launch
from nybl._errors import bad_argument
from nybl._gradient import forbid_gradient, is_differentiable
from nybl._operands import (
    MXFP4,
    FeedForward,
    Operand,
    Packed,
    blocks_in,
    flatten,
    map_matrices,
)
from nybl._outputs import FLOATS, as_rows, require_tensor

Converted = TypeVar("Converted", MXFP4, Packed)


def _made_from(source: Operand, converted: Converted) -> Converted:
    converted._from_differentiable = torch.is_grad_enabled() and is_differentiable(source)
    return converted


def _empty_mxfp4(beside: Tensor, shape: Sequence[int]) -> MXFP4:
    *rows, k = shape
    return MXFP4(
        beside.new_empty((*rows, k // 2), dtype=torch.uint8),
        beside.new_empty((*rows, blocks_in(k)), dtype=torch.uint8),
    )


def quantize(x: Tensor, rounding: Literal["even", "floor", "rceil", "ceil"] = "even") -> MXFP4:
    """`x` [..., K] as MXFP4, for any even K. `rounding` is the rule for the blocks' scales."""
    require_tensor("quantize", "x", x)
    if x.ndim == 0 or x.shape[-1] % 2 != 0:
        raise bad_argument("quantize", "x", "an even last dimension", f"shape {list(x.shape)}")
    q = _empty_mxfp4(x, x.shape)
    if x.ndim == 3:  # The library takes these with any strides.
        launch("quantize", q.codes, q.scales, x, rounding)
    else:
        launch("quantize", as_rows(q.codes), as_rows(q.scales), as_rows(x), rounding)
    return _made_from(x, q)


def dequantize(q: MXFP4, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values of `q`, rounded to `dtype`."""
    if not isinstance(q, MXFP4):
        raise bad_argument("dequantize", "q", "a nybl.MXFP4", type(q))
    if dtype not in FLOATS:
        raise bad_argument("dequantize", "dtype", "bfloat16, float16 or float32", dtype)
    result = q.codes.new_empty(q.shape, dtype=dtype)
    if result.ndim == 3:
        launch("dequantize", result, *flatten("dequantize", "q", q))
    else:
        launch("dequantize", as_rows(result), *flatten("dequantize", "q", as_rows(q)))
    return forbid_gradient("dequantize", result, q)


@overload
def pack(w: Operand) -> Packed: ...
@overload
def pack(w: FeedForward) -> FeedForward: ...
def pack(w: Operand | FeedForward) -> Packed | FeedForward:
    """Weights [N, K] or [E, N, K] in their device's fastest layout. Packing is optional.

    The result holds its own copy of the matrices. A FeedForward shares its biases with `w`.
    """
    if isinstance(w, FeedForward):
        return map_matrices(w, pack)
    if isinstance(w, Packed):
        return w
    flat = flatten("pack", "w", w)
    storage = flat[0].new_empty(_C.packed_size(*flat), dtype=torch.uint8)
    _C.pack(storage, *flat)
    # As torch._dynamo.mark_static_address does, which would take a second to import. Without it,
    # torch.compile's CUDA graphs would copy the weights before every replay.
    storage._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return _made_from(w, Packed(storage, w.shape, w.dtype if isinstance(w, Tensor) else None))


@overload
def unpack(p: Packed) -> Tensor | MXFP4: ...
@overload
def unpack(p: FeedForward) -> FeedForward: ...
def unpack(p: Packed | FeedForward) -> Tensor | MXFP4 | FeedForward:
    """The bytes that were packed. Preshuffled weights come back in plain order."""
    if isinstance(p, FeedForward):
        return map_matrices(p, lambda w: unpack(w) if isinstance(w, Packed) else w)
    if not isinstance(p, Packed):
        raise bad_argument("unpack", "p", "a result of nybl.pack", type(p))
    flat = flatten("unpack", "p", p)
    if p._dtype is None:
        q = _empty_mxfp4(p._storage, p.shape)
        launch("unpack", q.codes, q.scales, *flat)
        return _made_from(p, q)
    values = p._storage.new_empty(p.shape, dtype=p._dtype)
    launch("unpack", values, p._storage.new_empty(0), *flat)
    return forbid_gradient("unpack", values, p)
