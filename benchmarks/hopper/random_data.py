"""Random operands, made on the device that uses them. The Python tests use these too."""

import math

import torch
from float64 import Matrix, select
from torch import Tensor

import nybl

GPT_OSS_ACTIVATION = {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0}


def normal(*shape: int, device: str, dtype: torch.dtype = torch.bfloat16, std: float = 1) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device).normal_(std=std)


def mxfp4(*shape: int, device: str, scales: tuple[int, int] = (124, 127)) -> nybl.MXFP4:
    """Uniform codes, and scale bytes that are uniform over a closed range."""
    *rows, k = shape
    low, high = scales
    return nybl.MXFP4(
        torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device),
        torch.randint(low, high + 1, (*rows, math.ceil(k / 32)), dtype=torch.uint8, device=device),
    )


def weights(*shape: int, device: str, dtype: torch.dtype | str = torch.bfloat16) -> Matrix:
    """Of a float type or a format's name, and of a size that keeps products near 1."""
    std = max(shape[-1], 1) ** -0.5
    if isinstance(dtype, torch.dtype):
        return normal(*shape, device=device, dtype=dtype, std=std)
    if dtype != "mxfp4":
        return nybl.quantize(normal(*shape, device=device, std=std), format=dtype)
    top = 127 + round(math.log2(std / 1.7))  # Scale bytes 124..127 give a deviation of 1.7.
    return mxfp4(*shape, device=device, scales=(top - 3, top))


def feed_forward(
    *shape: int, device: str, dtype: torch.dtype | str = torch.bfloat16, gpt_oss: bool = False
) -> nybl.FeedForward:
    """`shape` is (D, H) or (E, D, H). `gpt_oss` adds its biases, clamps and interleaved rows."""
    *experts, d, h = shape
    both = weights(*experts, 2 * h, d, device=device, dtype=dtype)
    down = weights(*experts, d, h, device=device, dtype=dtype)
    if not gpt_oss:
        return nybl.FeedForward(both.narrow(-2, 0, h), both.narrow(-2, h, h), down)
    gate, up = (select(both, (..., slice(first, None, 2), slice(None))) for first in (0, 1))
    biases = (normal(*experts, size, device=device, std=0.25) for size in (h, h, d))
    return nybl.FeedForward(gate, up, down, *biases, **GPT_OSS_ACTIVATION)


def router_logits(tokens: int, experts: int, device: str) -> Tensor:
    """Uneven, as real routers are, and the same in every run."""
    torch.manual_seed(0)
    return torch.randn(tokens, experts, device=device) + 0.5 * torch.randn(experts, device=device)
