"""FP8, NVFP4 and INT4 as docs/formats.md defines them, in torch on the CPU."""

import float64
import pytest
import torch
from float64 import spread

import nybl

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
ALL = 2**20  # A side of a block that spans any matrix here.

KINDS = {
    "fp8": {"format": "fp8"},
    "fp8-32x64-e8m0": {"format": "fp8", "block": (32, 64), "scale_dtype": torch.uint8},
    "fp8-rows": {"format": "fp8", "block": (1, ALL)},
    "fp8-whole": {"format": "fp8", "block": (ALL, ALL)},
    "nvfp4": {"format": "nvfp4"},
    "int4": {"format": "int4"},
    "int4-zeros-f16": {"format": "int4", "zeros": True, "scale_dtype": torch.float16},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def decode(q):
    """Exact, in float64."""
    return float64.decode(q.to("cpu"))


def random_matrix(*shape, format, block=(128, 128), zeros=False, scale_dtype=None):
    """Every finite code, with uneven scales, some of them 0 or negative. Products are near 1."""
    *leading, n, k = shape
    std = max(k, 1) ** -0.5

    def random_bytes(*sizes, limit=256):
        return torch.randint(limit, sizes, dtype=torch.uint8)

    def random_scales(rows, columns, size):
        scales = size * (0.25 + torch.rand(*leading, -(-n // rows), -(-k // columns)))
        scales.view(-1)[5::7] = 0
        return scales

    if format == "fp8":
        values = random_bytes(*shape, limit=127) | random_bytes(*shape, limit=2) << 7
        scales = random_scales(*block, std / 100)
        if scale_dtype == torch.uint8:
            scales = (scales.log2() + 127).clamp(min=100).to(torch.uint8)
        return nybl.FP8(values.view(torch.float8_e4m3fn), scales, block)
    codes = random_bytes(*leading, n, k // 2)
    if format == "nvfp4":
        scales = random_scales(1, 16, 200).to(torch.float8_e4m3fn)
        return nybl.NVFP4(codes, scales, std / 500 * (0.5 + torch.rand(leading)))
    scales = random_scales(1, 32, std / 5).to(scale_dtype or torch.bfloat16)
    scales.view(-1)[::3] *= -1
    return nybl.INT4(codes, scales, random_bytes(*scales.shape, limit=16) if zeros else None)


def _per_block(x, block, reduce):
    """Short blocks are filled with zeros, which every rule counts in anyway."""
    rows, columns = (min(side, size) for side, size in zip(block, x.shape[-2:], strict=True))
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % columns, 0, -x.shape[-2] % rows))
    return reduce(padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)), (-3, -1))


def _to_e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn)


def _in_steps(x, steps):
    return torch.where(steps > 0, x / steps, 0)


def _paired(codes):
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def quantize(x, format, block=(128, 128), group=32, zeros=False, scale_dtype=None):
    """For finite values."""
    x = x.cpu().float()
    if format == "fp8":
        stored = scales = _per_block(x.abs(), block, torch.amax) / 448
        if scale_dtype == torch.uint8:
            stored = (scales.double().log2().ceil() + 127).clamp(min=0).to(torch.uint8)
            scales = (2 ** (stored.double() - 127)).float()
        return nybl.FP8(_to_e4m3(_in_steps(x, spread(scales, x.shape, block))), stored, block)
    if format == "nvfp4":
        whole = x.abs().amax((-2, -1), keepdim=True) / (6 * 448)
        scales = _to_e4m3(_in_steps(_per_block(x.abs(), (1, 16), torch.amax) / 6, whole))
        steps = _in_steps(x, spread(scales.float() * whole, x.shape, (1, 16)))
        even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
        nearest = even_first[(steps.abs()[..., None] - E2M1[even_first]).abs().argmin(-1)]
        return nybl.NVFP4(_paired(nearest + 8 * steps.signbit()), scales, whole[..., 0, 0])
    block = (1, group)
    low = _per_block(x, block, torch.amin).clamp(max=0)
    high = _per_block(x, block, torch.amax).clamp(min=0)
    span = high - low if zeros else 2 * torch.maximum(high, -low)
    scales = (span / 15).to(scale_dtype or torch.bfloat16)
    points = _in_steps(-low, scales.float()).round().clamp(0, 15) if zeros else 8 + 0 * low
    steps = _in_steps(x, spread(scales.float(), x.shape, block))
    codes = (steps.round() + spread(points, x.shape, block)).clamp(0, 15)
    return nybl.INT4(_paired(codes), scales, points.to(torch.uint8) if zeros else None)
