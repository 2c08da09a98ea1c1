"""aiter's MXFP4 GEMM functions and quantiser, with its signatures and layouts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nybl import MXFP4, Config, Error, gemm, grouped_gemm, quantize
from nybl._errors import bad_argument
from nybl.compat._shuffle import BLOCK, is_on_rocm, shuffled, with_shuffled_scales

__all__ = [
    "batched_gemm_a16wfp4",
    "batched_gemm_afp4wfp4",
    "dynamic_mxfp4_quant",
    "gemm_a4w4",
    "gemm_a16wfp4",
    "gemm_a16wfp4_preshuffle",
    "gemm_afp4wfp4",
    "gemm_afp4wfp4_preshuffle",
    "gemm_afp4wfp4_preshuffled_scales",
    "gemm_afp4wfp4_preshuffled_weight_scales",
]

_Hint = Mapping[str, Any] | None
_LEAST_SHUFFLED_ROWS = 32
_OUTPUT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even") -> tuple[Tensor, Tensor]:
    """Row-major codes and column-major scales. As in aiter, `scaling_mode` changes nothing."""
    _require_rank("dynamic_mxfp4_quant", 2, x=x)
    q = quantize(x, "even")
    return q.codes, q.scales.T.clone(memory_format=torch.contiguous_format).T


def gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: _Hint = None,
    skip_reduce: bool = False,
    backend: str | None = None,
) -> Tensor:
    """x·wᵀ, for codes `x` [M, K/2] and `w` [N, K/2] and their scales, all with any strides.

    `config` is followed if this back end has its tile and split. With `skip_reduce`, a `config`
    that splits K gives float32 partial sums [S, M, N] and leaves `y` untouched. `backend` chooses
    between aiter's two kernels for the same product, and changes nothing here.
    """
    if backend not in (None, "triton", "gluon"):
        raise bad_argument("gemm_afp4wfp4", "backend", "'triton', 'gluon' or None", repr(backend))
    return _multiply(MXFP4(x, x_scales), MXFP4(w, w_scales), dtype, y, config, skip_reduce)


def gemm_afp4wfp4_preshuffle(
    x_fp4: Tensor,
    w_preshuf: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: _Hint = None,
    skip_reduce: bool = False,
    *,
    use_aot: bool = True,
) -> Tensor:
    """`gemm_afp4wfp4` with shuffled weights and scales; `x_scales` are plain if M < 32."""
    name = "gemm_afp4wfp4_preshuffle"
    _require_rank(name, 2, x_fp4=x_fp4)
    if len(x_fp4) >= _LEAST_SHUFFLED_ROWS:
        x = with_shuffled_scales(name, "x_scales", x_fp4, x_scales)
    else:
        x = MXFP4(x_fp4, x_scales)
    w = shuffled(name, ("w_preshuf", "w_scales"), w_preshuf, w_scales, x.shape[1])
    return _multiply(x, w, dtype, y, config, skip_reduce)


def gemm_afp4wfp4_preshuffled_weight_scales(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: _Hint = None,
    use_aot: bool = True,
) -> Tensor:
    """aiter's older name for `gemm_afp4wfp4_preshuffle`."""
    return gemm_afp4wfp4_preshuffle(x, w, x_scales, w_scales, dtype, y, config)


def gemm_afp4wfp4_preshuffled_scales(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: _Hint = None,
) -> Tensor:
    """`gemm_afp4wfp4` with plain codes and both scales shuffled."""
    name = "gemm_afp4wfp4_preshuffled_scales"
    _require_rank(name, 2, x=x, w=w)
    left = with_shuffled_scales(name, "x_scales", x, x_scales)
    return _multiply(left, with_shuffled_scales(name, "w_scales", w, w_scales), dtype, y, config)


def gemm_a4w4(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    alpha: float | None = 1.0,
    beta: float | None = 0.0,
    bpreshuffle: bool | None = True,
    apreshuffle: bool | None = False,
    global_A_scale: Tensor | None = None,
    global_B_scale: Tensor | None = None,
) -> Tensor:
    """alpha·A·Bᵀ + beta·bias, for `A` [..., K/2] and `B` [N, K/2]. Both scales are shuffled."""
    name = "gemm_a4w4"
    if global_A_scale is not None or global_B_scale is not None:
        raise bad_argument(name, "global scales", "None, as for MXFP4", "those of NVFP4")
    if bias is not None and not beta:
        raise bad_argument(name, "beta", "a factor for the bias, such as 1", f"{beta}")
    if not isinstance(A, Tensor) or A.ndim == 0:
        raise bad_argument(name, "A", "a tensor [..., K/2]", repr(A))
    _require_rank(name, 2, B=B)
    rows, k = A.reshape(A.shape[:-1].numel(), A.shape[-1]), 2 * A.shape[-1]
    if apreshuffle:
        x = shuffled(name, ("A", "A_scale"), rows, A_scale, k)
    else:
        x = with_shuffled_scales(name, "A_scale", rows, A_scale)
    if bpreshuffle or bpreshuffle is None:
        w = shuffled(name, ("B", "B_scale"), B, B_scale, k)
    else:
        w = with_shuffled_scales(name, "B_scale", B, B_scale)

    if bias is None and alpha in (None, 1):
        y = gemm(x, w, out_dtype=dtype)
    else:
        sums = gemm(x, w, out_dtype=torch.float32).mul_(1 if alpha is None else alpha)
        y = (sums if bias is None else sums.add_(bias, alpha=beta or 0)).to(dtype)
    return y.view(*A.shape[:-1], w.shape[0])


def gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    atomic_add: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: _Hint = None,
) -> Tensor:
    """x·wᵀ, with float `x` quantised to MXFP4 as aiter does. `atomic_add` adds it to `y`."""
    _require_rank("gemm_a16wfp4", 2, x=x)
    operands = quantize(x, "even"), MXFP4(w, w_scales)
    if not atomic_add or y is None:
        return _multiply(*operands, dtype, y, config)
    sums = _multiply(*operands, torch.float32, None, config)
    _require_shape("gemm_a16wfp4", y, sums.shape)
    return y.add_(sums)


def gemm_a16wfp4_preshuffle(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    prequant: bool = True,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: _Hint = None,
    skip_reduce: bool = False,
) -> Tensor:
    """`gemm_a16wfp4` with shuffled weights and scales. Without `prequant`, `x` stays as it is."""
    name = "gemm_a16wfp4_preshuffle"
    _require_rank(name, 2, x=x)
    weights = shuffled(name, ("w", "w_scales"), w, w_scales, x.shape[1])
    return _multiply(quantize(x, "even") if prequant else x, weights, dtype, y, config, skip_reduce)


def batched_gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: _Hint = None,
) -> Tensor:
    """y[b] = x[b]·w[b]ᵀ, for codes `x` [B, M, K/2] and `w` [B, N, K/2]."""
    name = "batched_gemm_afp4wfp4"
    y = _batched_output(name, x, w, dtype, y, transpose_bm=False)
    _multiply_batch(MXFP4(x, x_scales), MXFP4(w, w_scales), y, None)
    return y


def batched_gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: _Hint = None,
    transpose_bm: bool = False,
    prequant: bool = True,
    y_scale: Tensor | None = None,
) -> Tensor:
    """y[b] = x[b]·w[b]ᵀ / y_scale, for float `x` [B, M, K], which `prequant` quantises to MXFP4.

    With `transpose_bm`, `y` is [M, B, N].
    """
    y = _batched_output("batched_gemm_a16wfp4", x, w, dtype, y, transpose_bm)
    out = y.transpose(0, 1) if transpose_bm else y
    _multiply_batch(quantize(x, "even") if prequant else x, MXFP4(w, w_scales), out, y_scale)
    return y


def _require_rank(operation: str, rank: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise bad_argument(operation, name, "a tensor", type(tensor))
        if tensor.ndim != rank:
            raise bad_argument(operation, name, f"{rank} dimensions", f"shape {list(tensor.shape)}")


def _require_shape(operation: str, y: Tensor, shape: tuple[int, ...]) -> None:
    _require_rank(operation, len(shape), y=y)
    if y.shape != shape:
        raise bad_argument(operation, "y", f"shape {list(shape)}", list(y.shape))


def _multiply(
    x: Tensor | MXFP4,
    w: MXFP4,
    dtype: torch.dtype,
    y: Tensor | None,
    hint: _Hint,
    skip_reduce: bool = False,
) -> Tensor:
    if skip_reduce and hint and isinstance(x, MXFP4) and not w.preshuffled:
        length = _slice_length(x.shape[-1], hint)
        if length < x.shape[-1] == w.shape[-1]:
            return _partial_sums(x, w, length)
    out_dtype = dtype if y is None else None
    if hint and not torch.compiler.is_compiling():
        keys = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "NUM_KSPLIT")
        try:
            return gemm(x, w, out=y, out_dtype=out_dtype, config=Config(*map(hint.get, keys)))
        except Error:
            pass  # Any fault but the hint's is raised again below.
    return gemm(x, w, out=y, out_dtype=out_dtype)


def _slice_length(k: int, hint: Mapping[str, Any]) -> int:
    """The elements in each part of a split K: whole tiles, which hold whole blocks."""
    tile = BLOCK * -(-max(1, int(hint.get("BLOCK_SIZE_K", 256))) // BLOCK)
    parts = max(1, int(hint.get("NUM_KSPLIT", 1)))
    return tile * -(-k // (parts * tile))


def _partial_sums(x: MXFP4, w: MXFP4, length: int) -> Tensor:
    def slices(q: MXFP4) -> list[MXFP4]:
        pairs = zip(
            q.codes.split(length // 2, -1), q.scales.split(length // BLOCK, -1), strict=True
        )
        return [MXFP4(codes, scales) for codes, scales in pairs]

    xs, ws = slices(x), slices(w)
    sums = x.codes.new_empty((len(xs), x.shape[0], w.shape[0]), dtype=torch.float32)
    for part in range(len(xs)):
        gemm(xs[part], ws[part], out=sums[part])
    return sums


def _batched_output(
    operation: str, x: Tensor, w: Tensor, dtype: torch.dtype, y: Tensor | None, transpose_bm: bool
) -> Tensor:
    _require_rank(operation, 3, x=x, w=w)
    (batch, m, _), n = x.shape, w.shape[1]
    if len(w) != batch:
        raise bad_argument(operation, "w", f"{batch} matrices, like x", len(w))
    shape = (m, batch, n) if transpose_bm else (batch, m, n)
    if y is None:
        y = x.new_empty(shape, dtype=dtype)
    _require_shape(operation, y, shape)
    if not y.is_floating_point():
        raise bad_argument(operation, "y", "a float type", y.dtype)
    return y


def _multiply_batch(x: Tensor | MXFP4, w: MXFP4, y: Tensor, y_scale: Tensor | None) -> None:
    is_final = y_scale is None and y.dtype in _OUTPUT_TYPES
    is_direct = is_final and (y.is_contiguous() or is_on_rocm(y))
    dtype = y.dtype if is_final else torch.float32
    out = y if is_direct else y.new_empty(y.shape, dtype=dtype)
    batch, m, _ = y.shape
    if is_on_rocm(y):  # It has no grouped_gemm.
        for b in range(batch):
            left = MXFP4(x.codes[b], x.scales[b]) if isinstance(x, MXFP4) else x[b]
            gemm(left, MXFP4(w.codes[b], w.scales[b]), out=out[b])
    else:
        if isinstance(x, MXFP4):
            x = MXFP4(x.codes.flatten(0, 1), x.scales.flatten(0, 1))
        else:
            x = x.flatten(0, 1)
        ends = torch.arange(1, batch + 1, dtype=torch.int32, device=y.device) * m
        grouped_gemm(x, w, ends, out=out.flatten(0, 1))
    if not is_direct:
        y.copy_(out if y_scale is None else out.div_(y_scale))
