"""Matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nybl._config import Config, Precision
from nybl._dispatch import call
from nybl._errors import bad_argument
from nybl._operands import Operand, Quantized


def gemm(
    x: Tensor | Quantized,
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
    result: Tensor = call("gemm", (out, out_dtype, x, w, bias, precision, batch_invariant, config))
    return result


def grouped_gemm(
    x: Tensor | Quantized,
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
    result: Tensor = call(
        "grouped_gemm", (out, out_dtype, x, w, ends, bias, precision, batch_invariant, config)
    )
    return result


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


def list_factors(
    xs: Sequence[Tensor],
    ws: Sequence[Tensor],
    alpha: float | Sequence[float],
    beta: float | Sequence[float],
    out: Sequence[Tensor] | None,
) -> tuple[list[float], list[float]]:
    """Each problem's alpha and beta, once the lists are known to be of one length."""
    if not isinstance(xs, (list, tuple)):
        raise bad_argument("gemm_list", "xs", "a list", type(xs))
    count = len(_one_per_problem("ws", ws, len(xs)))
    alphas, betas = _factors("alpha", alpha, count), _factors("beta", beta, count)
    if out is not None:
        _one_per_problem("out", out, count)
    elif any(factor != 0 for factor in betas):
        raise bad_argument("gemm_list", "out", "tensors to add to, as beta is not 0", None)
    return alphas, betas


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
    alphas, betas = list_factors(xs, ws, alpha, beta, out)
    results: list[Tensor] = call(
        "gemm_list", (out, out_dtype, xs, ws, alphas, betas, precision, batch_invariant, config)
    )
    return results
