"""What operations take besides tensors. A new format is a class here, and a row of `QUANTIZED`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from nybl import _C
from nybl._errors import bad_argument
from nybl._record import Record

BLOCK = 32
"""The elements that share one MXFP4 scale."""

FLOAT_FORMATS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}

Device = torch.device | str | int
AnyQuantized = TypeVar("AnyQuantized", bound="Quantized")


class Encoded(Record):
    """Matrices that are not a plain tensor: quantised ones, and packed ones."""

    format: str
    """How the values are stored: "bf16", "f16", "f32" or "mxfp4"."""

    # Set by conversions, so that a gradient through the result is an error and not a silent zero.
    _from_differentiable = False

    def _tensors(self) -> list[Tensor]:
        fields = [getattr(self, name) for name in self.__match_args__]
        return [field for field in fields if isinstance(field, Tensor)]

    @property
    def shape(self) -> torch.Size:
        """Counts elements: not bytes, and not padding."""
        raise NotImplementedError

    def to(self, device: Device) -> Encoded:
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype | None:
        """The type of packed floats, and None for a quantised format."""
        return FLOAT_FORMATS.get(self.format)

    @property
    def device(self) -> torch.device:
        return self._tensors()[0].device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())


class Quantized(Encoded):
    """Its first field has the values, and each of its tensors has their leading dimensions."""

    @classmethod
    def _empty(cls: type[AnyQuantized], beside: Tensor, shape: Sequence[int]) -> AnyQuantized:
        raise NotImplementedError

    def _map(self: AnyQuantized, change: Callable[[Tensor], Tensor]) -> AnyQuantized:
        fields = [getattr(self, name) for name in self.__match_args__]
        changed = type(self)(*[change(f) if isinstance(f, Tensor) else f for f in fields])
        changed._from_differentiable = self._from_differentiable
        return changed

    def to(self: AnyQuantized, device: Device) -> AnyQuantized:
        return self._map(lambda tensor: tensor.to(device=device))


def blocks_in(elements: int) -> int:
    return (elements + BLOCK - 1) // BLOCK


def _as_bytes(name: str, tensor: Tensor, *other_types: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise bad_argument("MXFP4", name, "a tensor", type(tensor))
    if tensor.dtype == torch.uint8:
        return tensor
    if tensor.dtype not in [getattr(torch, other, None) for other in other_types]:
        raise bad_argument("MXFP4", name, " or ".join(("uint8", *other_types)), tensor.dtype)
    return tensor.view(torch.uint8)


class MXFP4(Quantized):
    """Four-bit values with one power-of-two scale for every 32. Nothing is copied.

    `codes` is [..., R, K/2], low nibble first, and `scales` is [..., R, ceil(K/32)], with any
    strides. If `preshuffled`, both are dense and in aiter's order, and `scales` may keep the
    shuffle's padding.
    """

    __match_args__ = ("codes", "scales", "preshuffled")
    format = "mxfp4"

    def __init__(self, codes: Tensor, scales: Tensor, preshuffled: bool = False) -> None:
        self.codes = _as_bytes("codes", codes, "int8", "float4_e2m1fn_x2")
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

    def _bind(self) -> object:
        return _C.bind_quantized(self.format)

    @classmethod
    def _empty(cls, beside: Tensor, shape: Sequence[int]) -> MXFP4:
        *rows, k = shape
        return cls(
            beside.new_empty((*rows, k // 2), dtype=torch.uint8),
            beside.new_empty((*rows, blocks_in(k)), dtype=torch.uint8),
        )

    @property
    def shape(self) -> torch.Size:
        # A sum, as torch 2.6 cannot trace the making of a Size from sizes that vary.
        return self.codes.shape[:-1] + (2 * self.codes.shape[-1],)  # noqa: RUF005

    def __repr__(self) -> str:
        order = ", preshuffled" if self.preshuffled else ""
        return f"MXFP4(shape={list(self.shape)}, device={self.device}{order})"


QUANTIZED: dict[str, type[Quantized]] = {"mxfp4": MXFP4}

Operand = Tensor | Encoded
Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "situ", "swiglustep"]


def values_of(operand: Operand) -> Tensor:
    """A tensor on the operand's device, which has its rows unless it is packed."""
    return operand if isinstance(operand, Tensor) else operand._tensors()[0]


@dataclass(frozen=True, eq=False)
class FeedForward(Record):
    """The weights of y = (f(g)·(u + up_offset))·downᵀ + down_bias, where `activation` names f.

    Here g = min(x·gateᵀ + gate_bias, limit) and u = clamp(x·upᵀ + up_bias, ±limit). If `gate` is
    None, `up` takes its place and there is no u. `gate` and `up` are [H, D] and `down` is [D, H].
    For `moe`, weights and biases have a leading E. Nothing is copied.
    """

    gate: Operand | None
    up: Operand
    down: Operand
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    activation: Activation = "silu"
    gate_cap: float = 4.0
    up_cap: float = 25.0

    def __post_init__(self) -> None:
        if not torch.compiler.is_dynamo_compiling():
            object.__setattr__(self, "_bound", self._bind())  # Now, so that a bad setting shows.

    def _bind(self) -> object:
        return _C.bind_activation(self)

    def map(
        self,
        matrices: Callable[[Any], Operand] | None = None,
        biases: Callable[[Tensor], Tensor] | None = None,
    ) -> FeedForward:
        """The same block, with one function applied to each matrix and another to each bias."""
        fields = [getattr(self, name) for name in self.__match_args__]
        for index, change in enumerate([matrices] * 3 + [biases] * 3):
            if change is not None and fields[index] is not None:
                fields[index] = change(fields[index])
        return type(self)(*fields)

    def to(self, device: Device) -> FeedForward:
        def move(part: Any) -> Any:
            return part.to(device=device)

        return self.map(move, move)
