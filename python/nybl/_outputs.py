"""The products' results as a tracer needs them. Otherwise the binding makes them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nybl._errors import bad_argument
from nybl._operands import Encoded, values_of

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def require_tensor(operation: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise bad_argument(operation, name, "a tensor", type(value))


def require_operand(operation: str, name: str, value: object) -> None:
    if not isinstance(value, (Tensor, Encoded)):
        raise bad_argument(operation, name, "a tensor, quantised or packed weights", type(value))


def require_rank(operation: str, name: str, shape: Sequence[int], rank: int) -> None:
    if len(shape) != rank:
        raise bad_argument(operation, name, f"{rank} dimensions", f"shape {list(shape)}")


def result_shape(operation: str, x: Any, w: Any) -> tuple[int, ...]:
    require_operand(operation, "x", x)
    if operation in ("swiglu", "moe"):
        return tuple(values_of(x).shape)
    require_operand(operation, "w", w)
    require_rank(operation, "w", w.shape, 3 if operation == "grouped_gemm" else 2)
    return (*values_of(x).shape[:-1], w.shape[-2])


def traced_result(operation: str, out: Any, dtype: torch.dtype | None, x: Any, w: Any) -> Any:
    """`out`, or a new tensor. The binding checks the rest when the graph runs."""
    if operation == "gemm_list":
        outs = [None] * len(x) if out is None else out
        return [traced_result("gemm", outs[i], dtype, x[i], w[i]) for i in range(len(x))]
    if out is not None:
        require_tensor(operation, "out", out)
        if dtype is not None and dtype != out.dtype:
            raise bad_argument(operation, "out_dtype", f"out's type, {out.dtype}", dtype)
        return out
    shape, beside = result_shape(operation, x, w), values_of(x)
    if dtype is None:
        dtype = beside.dtype if beside.dtype in FLOATS else torch.bfloat16
    return beside.new_empty(shape, dtype=dtype)
