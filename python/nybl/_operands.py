"""What operations take besides tensors, and how it is flattened for the binding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nybl._errors import bad_argument

BLOCK = 32
"""The elements that share one MXFP4 scale."""

Device = torch.device | str | int


def blocks_in(elements: int) -> int:
    return (elements + BLOCK - 1) // BLOCK


def _as_bytes(name: str, tensor: Tensor, native_dtype: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise bad_argument("MXFP4", name, "a tensor", type(tensor))
    if tensor.dtype == torch.uint8:
        return tensor
    if tensor.dtype != getattr(torch, native_dtype, None):
        raise bad_argument("MXFP4", name, f"uint8 or {native_dtype}", tensor.dtype)
    return tensor.view(torch.uint8)


class MXFP4:
    """Four-bit values with one power-of-two scale for every 32. Nothing is copied.

    `codes` is [..., R, K/2], low nibble first, and `scales` is [..., R, ceil(K/32)], with any
    strides. If `preshuffled`, both are dense and in aiter's order, and `scales` may keep the
    shuffle's padding.
    """

    # Set by `quantize`, so that a gradient through the result is an error and not a silent zero.
    _from_differentiable = False

    def __init__(self, codes: Tensor, scales: Tensor, preshuffled: bool = False) -> None:
        self.codes = _as_bytes("codes", codes, "float4_e2m1fn_x2")
        self.scales = _as_bytes("scales", scales, "float8_e8m0fnu")
        self.preshuffled = preshuffled
        if codes.ndim == 0:
            raise bad_argument("MXFP4", "codes", "at least one dimension", "none")
        *rows, row_bytes = codes.shape
        expected = [*rows, blocks_in(2 * row_bytes)]
        if not preshuffled and list(scales.shape) != expected:
            raise bad_argument("MXFP4", "scales", f"shape {expected}", list(scales.shape))
        if scales.device != codes.device:
            raise bad_argument("MXFP4", "scales", f"device {codes.device}", scales.device)

    @property
    def shape(self) -> torch.Size:
        """Counts elements, not bytes."""
        *rows, row_bytes = self.codes.shape
        return torch.Size((*rows, 2 * row_bytes))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def to(self, device: Device) -> MXFP4:
        moved = MXFP4(self.codes.to(device=device), self.scales.to(device=device), self.preshuffled)
        moved._from_differentiable = self._from_differentiable
        return moved

    def __repr__(self) -> str:
        order = ", preshuffled" if self.preshuffled else ""
        return f"MXFP4(shape={list(self.shape)}, device={self.device}{order})"


class Packed:
    """Weights in their device's fastest layout, which is private. Made by `nybl.pack`."""

    _from_differentiable = False

    def __init__(self, storage: Tensor, shape: torch.Size, dtype: torch.dtype | None) -> None:
        self._storage = storage
        self._shape = shape
        self._dtype = dtype  # None for MXFP4.
        self._layout = f"packed {dtype or 'mxfp4'}"

    @property
    def shape(self) -> torch.Size:
        """Counts elements, without padding."""
        return self._shape

    @property
    def device(self) -> torch.device:
        return self._storage.device

    @property
    def nbytes(self) -> int:
        return self._storage.nbytes

    def to(self, device: Device) -> Packed:
        """Packs again for the new device, unless it is the present one."""
        from nybl._formats import pack, unpack

        if torch.empty(0, device=device).device == self.device:
            return self
        return pack(unpack(self).to(device))

    def __reduce__(self) -> tuple[Any, ...]:
        # The layout changes between releases and devices, so it must never reach a file.
        from nybl._formats import pack, unpack

        return pack, (unpack(self),)

    def __repr__(self) -> str:
        return f"Packed({self._dtype or 'MXFP4'}, shape={list(self.shape)}, device={self.device})"


Operand = Tensor | MXFP4 | Packed


@dataclass(frozen=True, eq=False)
class FeedForward:
    """The weights of y = (g·sigmoid(alpha·g)·(u + up_offset))·downᵀ + down_bias.

    Here g = min(x·gateᵀ + gate_bias, limit) and u = clamp(x·upᵀ + up_bias, ±limit). `gate` and `up`
    are [H, D] and `down` is [D, H]. For `moe`, weights and biases have a leading E.
    """

    gate: Operand
    up: Operand
    down: Operand
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def to(self, device: Device) -> FeedForward:
        def move(part: Any) -> Any:
            return part.to(device=device)

        return map_biases(map_matrices(self, move), move)


def map_matrices(ffn: FeedForward, change: Callable[[Any], Operand]) -> FeedForward:
    return replace(ffn, gate=change(ffn.gate), up=change(ffn.up), down=change(ffn.down))


def map_biases(ffn: FeedForward, change: Callable[[Tensor], Tensor]) -> FeedForward:
    biases = {name: getattr(ffn, name) for name in ("gate_bias", "up_bias", "down_bias")}
    changed: dict[str, Any] = {name: change(b) for name, b in biases.items() if b is not None}
    return replace(ffn, **changed)


FlatOperand = tuple[Tensor, Tensor | None, str, tuple[int, ...]]
"""Values, scales, layout, and the shape if it is packed."""


def flatten(operation: str, name: str, operand: Operand) -> FlatOperand:
    if isinstance(operand, Packed):
        return operand._storage, None, operand._layout, operand._shape
    if isinstance(operand, Tensor):
        return operand, None, "strided", ()
    if isinstance(operand, MXFP4):
        layout = "preshuffled" if operand.preshuffled else "strided"
        return operand.codes, operand.scales, layout, ()
    raise bad_argument(operation, name, "a tensor, MXFP4 or packed weights", type(operand))


def flatten_feed_forward(operation: str, ffn: FeedForward) -> tuple[object, ...]:
    if not isinstance(ffn, FeedForward):
        raise bad_argument(operation, "ffn", "a nybl.FeedForward", type(ffn))
    return (
        *flatten(operation, "gate", ffn.gate),
        *flatten(operation, "up", ffn.up),
        *flatten(operation, "down", ffn.down),
        ffn.gate_bias,
        ffn.up_bias,
        ffn.down_bias,
        ffn.alpha,
        ffn.limit,
        ffn.up_offset,
    )
