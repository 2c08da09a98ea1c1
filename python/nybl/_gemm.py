"""Matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nybl import _C
from nybl._config import Config, Precision, flatten_config
from nybl._dispatch import is_traced, launch
from nybl._errors import bad_argument
from nybl._gradient import forbid_gradient
from nybl._operands import MXFP4, Operand, flatten
from nybl._outputs import as_rows, output_for, require_rank, require_tensor, store_rows


def values_of(operation: str, x: Tensor | MXFP4) -> Tensor:
    """The tensor that has the activations' rows and device."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, MXFP4):
        return x.codes
    raise bad_argument(operation, "x", "a tensor or MXFP4", type(x))


def gemm(
    x: Tensor | MXFP4,
    w: Operand,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: Precision = "full",
    batch_invariant: bool = False,
    config: Config | None = None,
) -> Tensor:
    """x·wᵀ + bias, for `x` [..., K], `w` [N, K] and `bias` [N].

    The result has the type of `out`, else `out_dtype`, else that of `x`, else bfloat16.
    `precision="fast"` allows FP8 tensor cores and rounding float activations to 8 bits. With
    `batch_invariant`, a row's bits depend neither on the other rows nor on their number.
    """
    flat_w = flatten("gemm", "w", w)
    flat_config = flatten_config("gemm", config)
    # Decoding waits on the host, so the usual call skips the steps that it does not need.
    if out is None and out_dtype is None and not is_traced():
        result = _C.new_gemm(x, *flat_w, bias, precision, batch_invariant, flat_config)
        if result is not None:
            return forbid_gradient("gemm", result, x, w, bias)

    w_shape = w.shape
    require_rank("gemm", "w", w_shape, 2)
    values = values_of("gemm", x)
    result = output_for("gemm", values, (*values.shape[:-1], w_shape[0]), out, out_dtype)
    rows = as_rows(result)
    operands = (*flatten("gemm", "x", as_rows(x)), *flat_w, bias)
    launch("gemm", rows, *operands, precision, batch_invariant, flat_config)
    store_rows(result, rows)
    return forbid_gradient("gemm", result, x, w, bias)


def grouped_gemm(
    x: Tensor | MXFP4,
    w: Operand,
    ends: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: Precision = "full",
    batch_invariant: bool = False,
    config: Config | None = None,
) -> Tensor:
    """Multiplies rows ends[e−1] up to ends[e] of `x` [T, K] by w[e]ᵀ, and adds bias[e].

    `w` is [E, N, K], and `ends` is int32 [E] on the same device. Rows past the last end are zero.
    The keywords are those of `gemm`.
    """
    name = "grouped_gemm"
    values = values_of(name, x)
    operands = (*flatten(name, "x", x), *flatten(name, "w", w), ends, bias)
    require_rank(name, "x", values.shape, 2)
    require_rank(name, "w", w.shape, 3)
    result = output_for(name, values, (values.shape[0], w.shape[1]), out, out_dtype)
    launch(name, result, *operands, precision, batch_invariant, flatten_config(name, config))
    return forbid_gradient(name, result, x, w, bias)


def _one_per_problem(name: str, values: object, count: int) -> list:  # type: ignore[type-arg]
    if not isinstance(values, (list, tuple)):
        raise bad_argument("gemm_list", name, "a list", type(values))
    if len(values) != count:
        raise bad_argument("gemm_list", name, f"{count} entries, one per problem", len(values))
    return list(values)


def _factors(name: str, factor: float | Sequence[float], count: int) -> list[float]:
    if hasattr(factor, "tolist"):  # Arrays, tensors and their scalars.
        factor = factor.tolist()
    if isinstance(factor, (int, float)):
        return [float(factor)] * count
    return _one_per_problem(name, factor, count)


def check_matrix_lists(xs: Sequence[Tensor], ws: Sequence[Tensor]) -> None:
    if not isinstance(xs, (list, tuple)):
        raise bad_argument("gemm_list", "xs", "a list", type(xs))
    for name, matrices in (("xs", xs), ("ws", _one_per_problem("ws", ws, len(xs)))):
        for index, matrix in enumerate(matrices):
            require_tensor("gemm_list", f"{name}[{index}]", matrix)
            require_rank("gemm_list", f"{name}[{index}]", matrix.shape, 2)


def gemm_list(
    xs: Sequence[Tensor],
    ws: Sequence[Tensor],
    alpha: float | Sequence[float] = 1,
    beta: float | Sequence[float] = 0,
    *,
    out: Sequence[Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    precision: Precision = "full",
    batch_invariant: bool = False,
    config: Config | None = None,
) -> list[Tensor]:
    """out[i] = alpha·xs[i]·ws[i]ᵀ + beta·out[i], each problem with its own M, N and K.

    `alpha` and `beta` are numbers, or one per problem. A `beta` other than 0 needs `out`. The other
    keywords are those of `gemm`.
    """
    name = "gemm_list"
    check_matrix_lists(xs, ws)
    count = len(xs)
    alphas, betas = _factors("alpha", alpha, count), _factors("beta", beta, count)
    if out is None and any(factor != 0 for factor in betas):
        raise bad_argument(name, "out", "tensors to add to, as beta is not 0", None)
    given = [None] * count if out is None else _one_per_problem("out", out, count)
    results = [
        output_for(name, xs[i], (xs[i].shape[0], ws[i].shape[0]), given[i], out_dtype)
        for i in range(count)
    ]
    if count > 0:
        options = (precision, batch_invariant, flatten_config(name, config))
        launch(name, results, list(xs), list(ws), alphas, betas, *options)
    return [forbid_gradient(name, results[i], xs[i], ws[i]) for i in range(count)]
