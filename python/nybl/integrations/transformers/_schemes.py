"""The ways in which a layer's matrices may be quantised, and plain rounding to each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from nybl._operands import FLOAT_FORMATS, Encoded, Quantized, scaling_of
from nybl._quantize import quantize
from nybl._scaled import NVFP4
from nybl.checkpoints._compressed_tensors import multiplier_for

Format = Literal["mxfp4", "fp8", "nvfp4", "int4"]
BITS: dict[Format, float] = {"mxfp4": 4.25, "fp8": 8, "nvfp4": 4.5, "int4": 4.5}
"""For each weight, with its share of the scales."""

WHOLE_ROW = (1, 0)


class Scheme(NamedTuple):
    """All that matrices must have in common for their rows to change places."""

    format: str
    block: tuple[int, int] = WHOLE_ROW
    """Of FP8 and INT4, whose blocks are a matter of choice."""
    scale_dtype: torch.dtype | None = None
    has_zeros: bool = False

    @staticmethod
    def of(q: Encoded) -> Scheme:
        (rows, cols, scale_type, has_zeros), k = scaling_of(q), q.shape[-1]
        dtype = FLOAT_FORMATS.get(scale_type, torch.uint8)
        if q.format == "fp8":
            return Scheme("fp8", WHOLE_ROW if rows == 1 and cols >= k else (rows, cols), dtype)
        if q.format == "int4":
            block = WHOLE_ROW if cols == k and k not in (32, 64, 128) else (1, cols)
            return Scheme("int4", block, dtype, has_zeros)
        return Scheme(q.format)

    @staticmethod
    def usual(format: Format, matrix: Tensor) -> Scheme:
        """FP8 by rows, since transformers reads no other from compressed-tensors' experts."""
        if format == "int4":
            dtype = torch.float16 if matrix.dtype == torch.float16 else torch.bfloat16
            return Scheme(format, WHOLE_ROW if matrix.shape[-1] % 32 else (1, 32), dtype)
        return Scheme(format, scale_dtype=torch.float32 if format == "fp8" else None)

    def round(self, matrix: Tensor) -> Quantized:
        rows, cols = self.block[0], self.block[1] or matrix.shape[-1]
        options: dict[str, Any] = {"scale_dtype": self.scale_dtype}
        if self.format == "fp8":
            options["block"] = (rows, cols)
        if self.format == "int4":
            options |= {"group": cols, "zeros": self.has_zeros}
        q = quantize(matrix, format=self.format, **options)
        if isinstance(q, NVFP4):  # A save has a divisor, so it must be a value that one reads as.
            q.global_scale.copy_(multiplier_for(q.global_scale.reciprocal()))
        return q


def round_matrices(floats: Mapping[str, Tensor], schemes: Mapping[str, Scheme]) -> dict[str, Any]:
    """By FeedForward's names. Gate and up get one global scale, as a fused matrix must have."""
    rounded = {}
    if {"gate", "up"} <= floats.keys() and schemes["up"].format == "nvfp4":
        both = schemes["up"].round(torch.cat([floats["gate"], floats["up"]], -2))
        rows = floats["up"].shape[-2]
        rounded = {"gate": both.narrow(-2, 0, rows), "up": both.narrow(-2, rows, rows)}
    return {role: rounded.get(role) or schemes[role].round(w) for role, w in floats.items()}


def round_to(format: Format, floats: Mapping[str, Tensor]) -> dict[str, Any]:
    return round_matrices(floats, {role: Scheme.usual(format, w) for role, w in floats.items()})
