"""FP8, NVFP4 and INT4: the formats whose scales may be any number. Stored pickles name them here.

E4M3 tensors are held as bytes, which every release of torch can pickle, copy and trace.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nybl import _C
from nybl._errors import bad_argument
from nybl._operands import FLOAT_FORMATS, Quantized, Scaling, blocks_in

_SCALE_TYPES = {**FLOAT_FORMATS, "u8": torch.uint8}
SCALE_NAMES = {dtype: name for name, dtype in _SCALE_TYPES.items()}
_FINEST_SIDE = 32
NVFP4_SCALING: Scaling = (1, 16, "u8", False)


def _bytes(beside: Tensor, *shape: int) -> Tensor:
    return beside.new_empty(shape, dtype=torch.uint8)


def checked_block(operation: str, block: object) -> tuple[int, int]:
    if isinstance(block, (tuple, list)) and len(block) == 2:
        rows, cols = block
        if all(isinstance(side, (int, torch.SymInt)) and 0 < side < 2**31 for side in block):
            return rows, cols
    raise bad_argument(operation, "block", "two positive integers", repr(block))


def _blocks_of(shape: Sequence[int], block: tuple[int, int]) -> list[int]:
    down = [blocks_in(rows, block[0]) for rows in shape[-2:-1]]
    return [*shape[:-2], *down, blocks_in(shape[-1], block[1])]


class FP8(Quantized):
    """E4M3 `values` [..., R, K], each times the scale of its block. Nothing is copied.

    `scales` is [..., ceil(R/block[0]), ceil(K/block[1])], in float32 or as E8M0 bytes. A side may
    be longer than the matrix's, so (1, K) is a scale for each row and (R, K) one for all.
    """

    __match_args__ = ("_values", "scales", "block")
    format = "fp8"

    def __init__(self, values: Tensor, scales: Tensor, block: Sequence[int] = (128, 128)) -> None:
        self._values = self._take_values("values", values, "uint8", "float8_e4m3fn")
        self.block = checked_block("FP8", block)
        if self.block[1] % _FINEST_SIDE != 0 and self.block[1] < values.shape[-1]:
            expected = f"a width that is a multiple of 32, or at least K={values.shape[-1]}"
            raise bad_argument("FP8", "block", expected, self.block)
        self.scales = self._take("scales", scales, "float32", "uint8", "float8_e8m0fnu")
        self._expect("scales", scales, _blocks_of(values.shape, self.block))

    @property
    def values(self) -> Tensor:
        return self._values.view(torch.float8_e4m3fn)

    @property
    def shape(self) -> torch.Size:
        return self._values.shape

    @property
    def _scaling(self) -> Scaling:
        return (*self.block, SCALE_NAMES[self.scales.dtype], False)

    def _bind(self) -> object:
        return _C.bind_quantized(self.format)

    @classmethod
    def _empty(cls, beside: Tensor, shape: Sequence[int], scaling: Scaling) -> FP8:
        block, dtype = scaling[:2], _SCALE_TYPES[scaling[2]]
        scales = beside.new_empty(_blocks_of(shape, block), dtype=dtype)
        return cls(_bytes(beside, *shape), scales, block)

    def _narrow(self, dim: int, start: int, length: int) -> FP8:
        values, scales, block = self._values.narrow(dim, start, length), self.scales, [*self.block]
        side, size = block[dim], self.shape[dim]
        if side >= size:  # One block spans it all, and so any part of it.
            return FP8(values, scales.narrow(dim, 0, blocks_in(length, side)), block)
        # The end counts too, so that the two parts on either side of a cut get blocks of one size.
        cuts = [cut for cut in (start, start + length) if cut % _FINEST_SIDE == 0 and cut < size]
        finer = block[dim] = math.gcd(side, *cuts)
        self._expect_cut("start", start, finer)
        if finer < side:
            scales = scales.repeat_interleave(side // finer, dim)
        return FP8(values, scales.narrow(dim, start // finer, blocks_in(length, finer)), block)

    def _details(self) -> list[str]:
        return [f"block={self.block}"]


class NVFP4(Quantized):
    """Four-bit values, each times an E4M3 scale for every 16 and its matrix's `global_scale`.

    `codes` is [..., R, K/2], as in MXFP4, `scales` is [..., R, ceil(K/16)], and `global_scale` is
    float32 [...]. Nothing is copied.
    """

    __match_args__ = ("codes", "_scales", "global_scale")
    format = "nvfp4"

    def __init__(self, codes: Tensor, scales: Tensor, global_scale: Tensor) -> None:
        self.codes = self._take_values("codes", codes, "uint8", "int8", "float4_e2m1fn_x2")
        self._scales = self._take("scales", scales, "uint8", "float8_e4m3fn")
        self.global_scale = self._take("global_scale", global_scale, "float32")
        self._expect("scales", scales, _blocks_of(self.shape, self._scaling[:2]))
        self._expect("global_scale", global_scale, codes.shape[:-2])

    @property
    def scales(self) -> Tensor:
        return self._scales.view(torch.float8_e4m3fn)

    @property
    def _scaling(self) -> Scaling:
        return NVFP4_SCALING

    def _bind(self) -> object:
        return _C.bind_quantized(self.format)

    @classmethod
    def _empty(cls, beside: Tensor, shape: Sequence[int], scaling: Scaling) -> NVFP4:
        return cls(
            _bytes(beside, *shape[:-1], shape[-1] // 2),
            _bytes(beside, *_blocks_of(shape, scaling[:2])),
            beside.new_empty(shape[:-2], dtype=torch.float32),
        )

    def _narrow(self, dim: int, start: int, length: int) -> NVFP4:
        codes, scales = self._narrow_nibbles(dim, start, length, self._scales)
        return NVFP4(codes, scales, self.global_scale)


class INT4(Quantized):
    """(code − zero) · scale, rounded to the type of `scales`. Nothing is copied.

    `codes` is [..., R, K/2], low nibble first. `scales` is bfloat16 or float16 [..., R, K/group],
    where a group is a multiple of 32 or a row. `zeros` is uint8 of that shape, or None for 8.
    """

    __match_args__ = ("codes", "scales", "zeros")
    format = "int4"

    def __init__(self, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> None:
        self.codes = self._take_values("codes", codes, "uint8")
        self.scales = self._take("scales", scales, "bfloat16", "float16")
        self.zeros = None if zeros is None else self._take("zeros", zeros, "uint8")
        k, group = self.shape[-1], self.group
        if group != k and (group == 0 or group % _FINEST_SIDE != 0 or k % group != 0):
            expected = f"one for each row, or for equal groups of a multiple of 32 in K={k}"
            raise bad_argument("INT4", "scales", expected, f"shape {list(scales.shape)}")
        for name, tensor in (("scales", scales), ("zeros", zeros)):
            if tensor is not None:
                self._expect(name, tensor, [*codes.shape[:-1], k // group])

    @property
    def group(self) -> int:
        """The elements of a row that share a scale."""
        k, groups = self.shape[-1], self.scales.shape[-1] if self.scales.ndim > 0 else 0
        return k // groups if k > 0 and groups > 0 else _FINEST_SIDE

    @property
    def _scaling(self) -> Scaling:
        return (1, self.group, SCALE_NAMES[self.scales.dtype], self.zeros is not None)

    def _bind(self) -> object:
        return _C.bind_quantized(self.format)

    @classmethod
    def _empty(cls, beside: Tensor, shape: Sequence[int], scaling: Scaling) -> INT4:
        _, group, scale_type, has_zeros = scaling
        groups = _blocks_of(shape, (1, group))
        return cls(
            _bytes(beside, *shape[:-1], shape[-1] // 2),
            beside.new_empty(groups, dtype=_SCALE_TYPES[scale_type]),
            _bytes(beside, *groups) if has_zeros else None,
        )

    def _narrow(self, dim: int, start: int, length: int) -> INT4:
        per_group = self._tensors()[1:]
        if dim == -1 and self.group == self.shape[-1] and length > 0:
            self._expect_cut("start", start, 2)
            self._expect_cut("length", length, 2)
            return INT4(self.codes.narrow(-1, start // 2, length // 2), *per_group)
        if dim == -1:
            self._expect_cut("length", length, self.group)
        return INT4(*self._narrow_nibbles(dim, start, length, *per_group))

    def _details(self) -> list[str]:
        return [f"group={self.group}", *(["with zeros"] if self.zeros is not None else [])]
