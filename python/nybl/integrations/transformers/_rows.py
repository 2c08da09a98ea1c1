"""Quantised matrices in a form whose rows can be stacked, split and interleaved as floats' can."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nybl._C import Error
from nybl._operands import MXFP4, Quantized
from nybl._quantize import dequantize
from nybl._scaled import FP8, INT4, NVFP4
from nybl.integrations.transformers._schemes import Scheme


def _spread(scales: Tensor, side: int, rows: int) -> Tensor:
    if side == 1:
        return scales
    return scales[..., torch.arange(rows, device=scales.device) // side, :]


def _gathered(scales: Tensor, side: int) -> Tensor:
    """The reverse of `_spread`."""
    firsts = scales[..., ::side, :].contiguous()
    again = _spread(firsts, side, scales.shape[-2])
    if side > 1 and not torch.isclose(again, scales, rtol=0, atol=0, equal_nan=True).all():
        raise Error("rows that must share a scale have different ones")
    return firsts


@dataclass(frozen=True)
class Rows:
    scheme: Scheme
    parts: tuple[Tensor, ...]
    """The codes, the scales and so on, each [..., N, some]. A shared scale is repeated."""

    @staticmethod
    def of(q: Quantized) -> Rows:
        parts, rows = q._tensors(), q.shape[-2]
        if isinstance(q, FP8):
            parts[1] = _spread(q.scales, q.block[0], rows)
        if isinstance(q, NVFP4):
            parts[2] = _spread(q.global_scale[..., None, None], rows, rows)
        return Rows(Scheme.of(q), tuple(parts))

    @property
    def shape(self) -> torch.Size:
        *rows, columns = self.parts[0].shape
        return torch.Size([*rows, columns if self.scheme.format == "fp8" else 2 * columns])

    def matrix(self) -> Quantized:
        codes, scales, *more = self.parts
        if self.scheme.format == "fp8":
            rows, cols = self.scheme.block
            return FP8(codes, _gathered(scales, rows), (rows, cols or codes.shape[-1]))
        if self.scheme.format == "nvfp4":
            return NVFP4(codes, scales, _gathered(more[0], codes.shape[-2])[..., 0, 0])
        return INT4(codes, scales, *more) if self.scheme.format == "int4" else MXFP4(codes, scales)

    def values(self, dtype: torch.dtype) -> Tensor:
        """Also of rows that no one matrix can hold."""
        codes, scales, *more = self.parts
        if self.scheme.format == "fp8":
            return dequantize(
                FP8(codes, scales, (1, self.scheme.block[1] or codes.shape[-1])), dtype
            )
        if self.scheme.format == "nvfp4":
            unscaled = NVFP4(codes, scales, more[0].new_ones(codes.shape[:-2]))
            return dequantize(unscaled).mul_(more[0]).to(dtype)
        return dequantize(self.matrix(), dtype)

    def to(self, device: torch.device | str | int) -> Rows:
        return Rows(self.scheme, tuple(part.to(device) for part in self.parts))


def common_scheme(matrices: Iterable[Rows]) -> Scheme:
    first, *others = {rows.scheme for rows in matrices}
    if others:
        raise Error(f"its parts are quantised in different ways: {first} and {others[0]}")
    return first


def move_rows(
    function: Callable[[list[Tensor]], dict[str, Tensor]], matrices: Sequence[Rows]
) -> dict[str, Rows]:
    """What `function`, which only moves whole rows, would make of the matrices' values."""
    scheme = common_scheme(matrices)
    moved = [function(list(parts)) for parts in zip(*(m.parts for m in matrices), strict=True)]
    # transformers drops dimensions of size 1 when it splits experts.
    return {
        name: Rows(scheme, tuple(each[name].reshape(*codes.shape[:-1], -1) for each in moved))
        for name, codes in moved[0].items()
    }
