"""What operations take besides tensors. A new format is a `Quantized`, and in `QUANTIZED`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from nybl import _C
from nybl._errors import bad_argument
from nybl._record import Record

FLOAT_FORMATS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}

Device = torch.device | str | int
AnyQuantized = TypeVar("AnyQuantized", bound="Quantized")

Scaling = tuple[int, int, str, bool]
"""The rows and columns that share a scale, the scales' type, and whether there are zeros."""

NO_SCALING: Scaling = (0, 0, "u8", False)
"""That of floats, which have no scales, and of MXFP4, which leaves nothing to choose."""


class Encoded(Record):
    """Matrices that are not a plain tensor: quantised ones, and packed ones."""

    format: str
    """How the values are stored: "bf16", "f16", "f32", "mxfp4", "fp8", "nvfp4" or "int4"."""

    # Set by conversions, so that a gradient through the result is an error and not a silent zero.
    _from_differentiable = False

    def _tensors(self) -> list[Tensor]:
        fields = [getattr(self, name) for name in self.__match_args__]
        return [field for field in fields if isinstance(field, Tensor)]

    @property
    def shape(self) -> torch.Size:
        """Counts elements: not bytes, and not padding."""
        raise NotImplementedError

    @property
    def _scaling(self) -> Scaling:
        return NO_SCALING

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


def scaling_of(operand: Operand) -> Scaling:
    return operand._scaling if isinstance(operand, Encoded) else NO_SCALING


def kind_of(operand: Operand) -> str:
    """How the values are stored, in words. Matrices of one kind and shape can change places."""
    if isinstance(operand, Tensor):
        return str(operand.dtype)
    if operand._scaling == NO_SCALING:
        return str(operand.dtype or operand.format.upper())
    rows, cols, scale_type, has_zeros = operand._scaling
    scales = f"{scale_type} scales{' and zeros' if has_zeros else ''}"
    return f"{operand.format.upper()} with {scales} for {rows} x {cols}"


def blocks_in(elements: int, block: int = 32) -> int:
    return (elements + block - 1) // block


class Quantized(Encoded):
    """Its first field has the values, and each of its tensors has their leading dimensions."""

    @classmethod
    def _empty(
        cls: type[AnyQuantized], beside: Tensor, shape: Sequence[int], scaling: Scaling
    ) -> AnyQuantized:
        raise NotImplementedError

    def _take(self, name: str, tensor: Tensor, *types: str) -> Tensor:
        """A constructor's argument, as uint8 if it has bytes. torch may lack some of `types`."""
        if not isinstance(tensor, Tensor):
            raise bad_argument(self._kind, name, "a tensor", type(tensor))
        dtype = tensor.dtype
        for known in types:
            if dtype == getattr(torch, known, None):
                is_other_byte = known != "uint8" and tensor.element_size() == 1
                return tensor.view(torch.uint8) if is_other_byte else tensor
        raise bad_argument(self._kind, name, " or ".join(types), dtype)

    def _take_values(self, name: str, tensor: Tensor, *types: str) -> Tensor:
        is_usual = isinstance(tensor, Tensor) and tensor.dtype == torch.uint8
        values = tensor if is_usual else self._take(name, tensor, *types)
        if values.ndim == 0:
            raise bad_argument(self._kind, name, "at least one dimension", "none")
        return values

    def _expect(self, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
        if tensor.shape != tuple(shape):
            raise bad_argument(self._kind, name, f"shape {list(shape)}", list(tensor.shape))
        if tensor.device != self._first().device:
            raise bad_argument(self._kind, name, f"device {self.device}", tensor.device)

    def _first(self) -> Tensor:
        first: Tensor = getattr(self, self.__match_args__[0])
        return first

    @property
    def shape(self) -> torch.Size:
        codes = self._first().shape
        # A sum, as torch 2.6 cannot trace the making of a Size from sizes that vary.
        return codes[:-1] + (2 * codes[-1],)  # noqa: RUF005

    @property
    def device(self) -> torch.device:
        return self._first().device

    def _map(self: AnyQuantized, change: Callable[[Tensor], Tensor]) -> AnyQuantized:
        fields = [getattr(self, name) for name in self.__match_args__]
        changed = type(self)(*[change(f) if isinstance(f, Tensor) else f for f in fields])
        changed._from_differentiable = self._from_differentiable
        return changed

    def to(self: AnyQuantized, device: Device) -> AnyQuantized:
        return self._map(lambda tensor: tensor.to(device=device))

    def narrow(self: AnyQuantized, dim: int, start: int, length: int) -> AnyQuantized:
        """A view of some experts, rows or columns, counted in elements, as `Tensor.narrow` gives.

        It must start at the edge of a block. For FP8 any multiple of 32 will do, and the scales
        are then repeated for smaller blocks.
        """
        rank = len(self.shape)
        if not -rank <= dim < rank:
            raise bad_argument("narrow", "dim", f"one from {-rank} to {rank - 1}", dim)
        dim %= rank
        if not 0 <= start <= start + length <= self.shape[dim]:
            expected = f"a part of {self.shape[dim]} elements"
            raise bad_argument("narrow", "start and length", expected, f"{start} and {length}")
        if dim < rank - 2:
            return self._map(lambda tensor: tensor.narrow(dim, start, length))
        part = self._narrow(dim - rank, start, length)
        part._from_differentiable = self._from_differentiable
        return part

    def _narrow(self: AnyQuantized, dim: int, start: int, length: int) -> AnyQuantized:
        """`dim` is −2 or −1."""
        raise NotImplementedError

    def _expect_cut(self, name: str, value: int, multiple: int) -> None:
        if value % multiple != 0:
            raise bad_argument("narrow", name, f"a multiple of {multiple} for {self}", value)

    def _narrow_nibbles(self, dim: int, start: int, length: int, *scales: Tensor) -> list[Tensor]:
        """Those of the codes, and of tensors with an element for each block of a row."""
        per_byte, block = (2, self._scaling[1] or 32) if dim == -1 else (1, 1)
        self._expect_cut("start", start, block)
        self._expect_cut("length", length, per_byte)
        blocks = [part.narrow(dim, start // block, blocks_in(length, block)) for part in scales]
        return [self._first().narrow(dim, start // per_byte, length // per_byte), *blocks]

    def _details(self) -> list[str]:
        return []

    def __repr__(self) -> str:
        parts = [f"shape={list(self.shape)}", f"device={self.device}", *self._details()]
        return f"{self._kind}({', '.join(parts)})"


class MXFP4(Quantized):
    """Four-bit values with one power-of-two scale for every 32. Nothing is copied.

    `codes` is [..., R, K/2], low nibble first, and `scales` is [..., R, ceil(K/32)], with any
    strides. If `preshuffled`, both are dense and in aiter's order, and `scales` may keep the
    shuffle's padding.
    """

    __match_args__ = ("codes", "scales", "preshuffled")
    format = "mxfp4"

    def __init__(self, codes: Tensor, scales: Tensor, preshuffled: bool = False) -> None:
        self.codes = self._take_values("codes", codes, "uint8", "int8", "float4_e2m1fn_x2")
        self.scales = self._take("scales", scales, "uint8", "float8_e8m0fnu")
        self.preshuffled = preshuffled
        *rows, row_bytes = codes.shape
        plain = (*rows, blocks_in(2 * row_bytes))
        self._expect("scales", scales, scales.shape if preshuffled else plain)

    def _bind(self) -> object:
        return _C.bind_quantized(self.format)

    @classmethod
    def _empty(cls, beside: Tensor, shape: Sequence[int], scaling: Scaling) -> MXFP4:
        *rows, k = shape
        return cls(
            beside.new_empty(*rows, k // 2, dtype=torch.uint8),
            beside.new_empty(*rows, blocks_in(k), dtype=torch.uint8),
        )

    def _narrow(self, dim: int, start: int, length: int) -> MXFP4:
        if self.preshuffled:
            raise bad_argument("narrow", "dim", "that of the experts, in preshuffled weights", dim)
        codes, scales = self._narrow_nibbles(dim, start, length, self.scales)
        return MXFP4(codes, scales)

    def _details(self) -> list[str]:
        return ["preshuffled"] if self.preshuffled else []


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
