"""MXFP4 × MXFP4 through Triton's `dot_scaled`, for sizes that are whole tiles."""

import torch
import triton
import triton.language as tl

import nybl

TILE_M, TILE_N, TILE_K = 128, 256, 128


@triton.jit
def _kernel(
    x_codes: tl.tensor,
    x_scales: tl.tensor,
    w_codes: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)
    features = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(K // TILE_K):
        code = step * (TILE_K // 2) + tl.arange(0, TILE_K // 2)
        block = step * (TILE_K // 32) + tl.arange(0, TILE_K // 32)
        x = tl.load(x_codes + rows[:, None] * (K // 2) + code[None, :])
        w = tl.load(w_codes + features[None, :] * (K // 2) + code[:, None])
        x_scale = tl.load(x_scales + rows[:, None] * (K // 32) + block[None, :])
        w_scale = tl.load(w_scales + features[:, None] * (K // 32) + block[None, :])
        sums = tl.dot_scaled(x, x_scale, "e2m1", w, w_scale, "e2m1", sums)
    tl.store(out + rows[:, None] * N + features[None, :], sums.to(tl.bfloat16))


def scaled_gemm(x: nybl.MXFP4, w: nybl.MXFP4) -> torch.Tensor:
    (m, k), n = x.shape, w.shape[0]
    if m % TILE_M or n % TILE_N or k % TILE_K:
        raise ValueError(f"{m} × {n} × {k} is not a whole number of tiles")
    out = x.codes.new_empty(m, n, dtype=torch.bfloat16)
    operands = (x.codes, x.scales, w.codes, w.scales, out)
    _kernel[m // TILE_M, n // TILE_N](*operands, n, k, TILE_M, TILE_N, TILE_K, num_warps=8)
    return out
