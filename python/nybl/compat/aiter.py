"""aiter's MXFP4 GEMM functions and quantiser, with its signatures and layouts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nybl._C import Error
from nybl._config import Config
from nybl._errors import bad_argument
from nybl._formats import quantize
from nybl._gemm import gemm
from nybl._operands import BLOCK, MXFP4, blocks_in
from nybl._outputs import require_rank, require_tensor

__all__ = [
    "dynamic_mxfp4_quant",
    "gemm_afp4wfp4",
    "gemm_afp4wfp4_preshuffle",
    "gemm_afp4wfp4_preshuffled_scales",
    "gemm_afp4wfp4_preshuffled_weight_scales",
]

_Hint = Mapping[str, Any] | None
_LEAST_SHUFFLED_ROWS = 32


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even") -> tuple[Tensor, Tensor]:
    """Row-major codes and column-major scales. As in aiter, `scaling_mode` changes nothing."""
    q = quantize(x, "even")
    require_rank("dynamic_mxfp4_quant", "x", x.shape, 2)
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
) -> Tensor:
    """x·wᵀ, for codes `x` [M, K/2] and `w` [N, K/2] and their scales, all with any strides.

    `config` is followed if this back end has its tile and split. With `skip_reduce`, a `config`
    that splits K gives float32 partial sums [S, M, N] and leaves `y` untouched.
    """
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
    """`gemm_afp4wfp4` with shuffled weights and scales; `x_scales` are plain if M < 32.

    Only gfx950 reads that order. Elsewhere every call first copies the weights into plain order.
    """
    row_bytes = _row_bytes("x", x_fp4)
    if len(x_fp4) >= _LEAST_SHUFFLED_ROWS:
        x_scales = _plain_scales("x_scales", x_scales, x_fp4)
    require_tensor("gemm_afp4wfp4", "w", w_preshuf)
    if row_bytes == 0 or row_bytes % 32 != 0 or w_preshuf.numel() % (16 * row_bytes) != 0:
        expected = f"16-row tiles of {row_bytes} bytes a row, a multiple of 32"
        raise bad_argument("gemm_afp4wfp4", "w", expected, f"shape {list(w_preshuf.shape)}")
    codes = w_preshuf.view(torch.uint8).reshape(-1, row_bytes)
    if torch.version.hip and codes.is_cuda:
        w = MXFP4(codes, _scale_rows("w_scales", w_scales, codes), preshuffled=True)
    else:
        codes = codes.view(-1, row_bytes // 16, 16, 16).transpose(1, 2).reshape(-1, row_bytes)
        w = MXFP4(codes, _plain_scales("w_scales", w_scales, codes))
    return _multiply(MXFP4(x_fp4, x_scales), w, dtype, y, config, skip_reduce)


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
    x_scales = _plain_scales("x_scales", x_scales, x)
    return gemm_afp4wfp4(x, w, x_scales, _plain_scales("w_scales", w_scales, w), dtype, y, config)


def _row_bytes(name: str, codes: Tensor) -> int:
    require_tensor("gemm_afp4wfp4", name, codes)
    require_rank("gemm_afp4wfp4", name, codes.shape, 2)
    return codes.shape[1]


def _scale_rows(name: str, shuffled: Tensor, codes: Tensor) -> Tensor:
    """Shuffled scales in their padded shape. aiter also folds every 32 rows into one."""
    require_tensor("gemm_afp4wfp4", name, shuffled)
    columns = 8 * max(1, (blocks_in(2 * _row_bytes("codes", codes)) + 7) // 8)
    if shuffled.numel() % (32 * columns) != 0 or shuffled.numel() < len(codes) * columns:
        expected = f"{len(codes)} rows, padded to a multiple of 32, of {columns} shuffled scales"
        raise bad_argument("gemm_afp4wfp4", name, expected, f"shape {list(shuffled.shape)}")
    return shuffled.view(torch.uint8).reshape(-1, columns)


def _plain_scales(name: str, shuffled: Tensor, codes: Tensor) -> Tensor:
    padded = _scale_rows(name, shuffled, codes)
    # The axes are r/32, g/8, g%4, r%16, g/4%2 and r/16%2, for row r and column g.
    tiles = padded.view(-1, padded.shape[1] // 8, 4, 16, 2, 2)
    plain = tiles.permute(0, 5, 3, 1, 4, 2).reshape(padded.shape)
    return plain[: len(codes), : blocks_in(2 * codes.shape[1])]


def _multiply(
    x: MXFP4, w: MXFP4, dtype: torch.dtype, y: Tensor | None, hint: _Hint, skip_reduce: bool
) -> Tensor:
    if skip_reduce and hint and not w.preshuffled and x.shape[-1] == w.shape[-1]:
        length = _slice_length(x.shape[-1], hint)
        if length < x.shape[-1]:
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
    tile = BLOCK * blocks_in(max(1, int(hint.get("BLOCK_SIZE_K", 256))))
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
