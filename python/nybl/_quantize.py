"""Conversions between floats and the quantised formats."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor

from nybl._dispatch import call
from nybl._errors import bad_argument
from nybl._gradient import is_differentiable
from nybl._operands import MXFP4, NO_SCALING, Encoded, Operand, Quantized, Scaling, values_of
from nybl._outputs import FLOATS, require_tensor
from nybl._scaled import FP8, INT4, NVFP4, NVFP4_SCALING, SCALE_NAMES, checked_block

QUANTIZED: dict[str, type[Quantized]] = {kind.format: kind for kind in (MXFP4, FP8, NVFP4, INT4)}

Converted = TypeVar("Converted", bound=Encoded)
Rounding = Literal["even", "floor", "rceil", "ceil"]


def _needs_gradient(source: Operand) -> bool:
    if not torch.is_grad_enabled():
        return False
    if isinstance(source, Quantized) and any(part.requires_grad for part in source._tensors()):
        return True
    return is_differentiable(source)


def made_from(converted: Converted, source: Operand) -> Converted:
    converted._from_differentiable = _needs_gradient(source)
    return converted


def convert(operation: str, out: Converted, source: Operand, *settings: Any) -> Converted:
    out._from_differentiable = _needs_gradient(source)
    if out._from_differentiable:
        with torch.no_grad():  # Or float scales would get a history, which keeps the source alive.
            call(operation, (out, source, *settings))
    else:
        call(operation, (out, source, *settings))
    return out


def _refuse_option(name: str, value: object, format: str) -> None:
    raise bad_argument("quantize", name, f"the default, as {format} has no such choice", value)


def _fp8_scaling(block: object, scale_dtype: torch.dtype | None) -> Scaling:
    rows, cols = (128, 128) if block is None else checked_block("quantize", block)
    if scale_dtype in (None, torch.float32):
        return rows, cols, "f32", False
    if scale_dtype in (torch.uint8, getattr(torch, "float8_e8m0fnu", None)):
        return rows, cols, "u8", False
    raise bad_argument("quantize", "scale_dtype", "float32, or uint8 for E8M0", scale_dtype)


def _int4_scaling(x: Tensor, group: object, zeros: object, dtype: torch.dtype | None) -> Scaling:
    k, group = x.shape[-1], 32 if group is None else group
    is_count = isinstance(group, (int, torch.SymInt))
    size: Any = group
    if not is_count or size <= 0 or (size != k and (size % 32 != 0 or k % size != 0)):
        raise bad_argument("quantize", "group", f"K={k}, or a multiple of 32 that divides it", size)
    if not isinstance(zeros, bool):
        raise bad_argument("quantize", "zeros", "True or False", repr(zeros))
    if dtype is None:
        dtype = torch.float16 if x.dtype == torch.float16 else torch.bfloat16
    if dtype not in (torch.bfloat16, torch.float16):
        raise bad_argument("quantize", "scale_dtype", "bfloat16 or float16", dtype)
    return 1, size, SCALE_NAMES[dtype], zeros


def _scaling_for(
    x: Tensor, format: str, block: object, group: object, zeros: object, dtype: torch.dtype | None
) -> Scaling:
    if block is not None and format != "fp8":
        _refuse_option("block", block, format)
    if format == "int4":
        return _int4_scaling(x, group, zeros, dtype)
    if group is not None:
        _refuse_option("group", group, format)
    if zeros is not False:
        _refuse_option("zeros", zeros, format)
    if format == "fp8":
        return _fp8_scaling(block, dtype)
    if dtype is not None:
        _refuse_option("scale_dtype", dtype, format)
    return NVFP4_SCALING if format == "nvfp4" else NO_SCALING


@overload
def quantize(x: Tensor, rounding: Rounding = ..., *, format: Literal["mxfp4"] = ...) -> MXFP4: ...
@overload
def quantize(
    x: Tensor,
    *,
    format: Literal["fp8"],
    block: Sequence[int] | None = ...,
    scale_dtype: torch.dtype | None = ...,
) -> FP8: ...
@overload
def quantize(x: Tensor, *, format: Literal["nvfp4"]) -> NVFP4: ...
@overload
def quantize(
    x: Tensor,
    *,
    format: Literal["int4"],
    group: int | None = ...,
    zeros: bool = ...,
    scale_dtype: torch.dtype | None = ...,
) -> INT4: ...
@overload
def quantize(x: Tensor, rounding: Rounding = ..., *, format: str, **options: Any) -> Quantized: ...
def quantize(  # type: ignore[misc]
    x: Tensor,
    rounding: Rounding = "even",
    *,
    format: str = "mxfp4",
    block: Sequence[int] | None = None,
    group: int | None = None,
    zeros: bool = False,
    scale_dtype: torch.dtype | None = None,
) -> Quantized:
    """`x` [..., K] as "mxfp4", "fp8", "nvfp4" or "int4". Four-bit formats need an even K.

    MXFP4: `rounding` is the rule for the blocks' scales.
    FP8: `block` is (128, 128) by default, and (1, 128) is usual for activations. `scale_dtype` is
    float32, or uint8 for powers of two.
    INT4: `group` is 32 by default. With `zeros`, each has a zero point of its own. `scale_dtype`
    is float16 for a float16 `x`, and otherwise bfloat16.
    """
    require_tensor("quantize", "x", x)
    if not isinstance(format, str) or format not in QUANTIZED:
        raise bad_argument("quantize", "format", f"one of {list(QUANTIZED)}", repr(format))
    shape = x.shape
    if len(shape) == 0 or (format != "fp8" and shape[-1] % 2 != 0):
        expected = "at least one dimension" if format == "fp8" else "an even last dimension"
        raise bad_argument("quantize", "x", expected, f"shape {list(shape)}")
    if format != "mxfp4" and rounding != "even":
        _refuse_option("rounding", repr(rounding), format)
    scaling = _scaling_for(x, format, block, group, zeros, scale_dtype)
    if len(shape) <= 3:
        return convert("quantize", QUANTIZED[format]._empty(x, shape, scaling), x, rounding)
    # The library has one leading dimension, and scales may not reach from a matrix to the next.
    x = x.flatten(0, -3)
    q = convert("quantize", QUANTIZED[format]._empty(x, x.shape, scaling), x, rounding)
    return q._map(lambda part: part.unflatten(0, shape[:-2]))


def dequantize(q: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values of `q`, worked out in float32 and rounded to `dtype`."""
    if not isinstance(q, Quantized):
        raise bad_argument("dequantize", "q", "a nybl.MXFP4, FP8, NVFP4 or INT4", type(q))
    if dtype not in FLOATS:
        raise bad_argument("dequantize", "dtype", "bfloat16, float16 or float32", dtype)
    shape = q.shape
    if len(shape) > 3:
        matrices = q._map(lambda part: part.flatten(0, len(shape) - 3))
        return dequantize(matrices, dtype).view(shape)
    result = values_of(q).new_empty(shape, dtype=dtype)
    call("dequantize", (result, q))
    return result
