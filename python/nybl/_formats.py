"""Packed weights, and the conversions to and from them. Stored pickles name `pack` here."""

from __future__ import annotations

import copy
from typing import Any, overload

import torch
from torch import Tensor

from nybl import _C
from nybl._config import Config
from nybl._dispatch import call
from nybl._errors import bad_argument
from nybl._operands import (
    FLOAT_FORMATS,
    Device,
    Encoded,
    FeedForward,
    Operand,
    Quantized,
    Scaling,
    kind_of,
    scaling_of,
    values_of,
)
from nybl._outputs import require_operand, require_tensor
from nybl._quantize import QUANTIZED, convert, made_from

# Raise it when a back end changes how it packs: builds of one version may differ in that.
_LAYOUT = 3
_RELEASE = f"nybl-{_C.version()}-layout{_LAYOUT}" + ("-rocm" if torch.version.hip else "")
_MATRICES = ("gate", "up", "down")
_BIASES = ("gate_bias", "up_bias", "down_bias")


class Packed(Encoded):
    """Weights in their device's fastest layout, which is private. Made by `nybl.pack`."""

    __match_args__ = ("storage", "format", "_shape", "_layout", "_given_scaling")

    def __init__(
        self, storage: Tensor, format: str, shape: torch.Size, layout: str, scaling: Scaling
    ) -> None:
        self.storage = storage
        """uint8 [E, bytes], or [1, bytes] for one matrix. A row may be copied to any Packed of this
        format, kind of scales, matrix shape and type of device, but must not reach a file."""
        self.format = format
        self._shape = shape
        self._layout = layout  # It goes wherever a tracer takes the bytes, such as to a file.
        self._given_scaling = scaling

    def _bind(self) -> object:
        release, _, device_type = self._layout.partition("/")
        if release != _RELEASE:
            raise _C.Error(
                f"packed weights: their layout is {self._layout}, which {_RELEASE} cannot read; "
                "export the model again"
            )
        return _C.bind_packed(self.format, self._shape, self._scaling, device_type)

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def _scaling(self) -> Scaling:
        return self._given_scaling

    def to(self, device: Device) -> Packed:
        """Packs again for the new device, unless it is the present one."""
        if torch.empty(0, device=device).device == self.device:
            return self
        return pack(unpack(self).to(device))

    def __reduce__(self) -> tuple[Any, ...]:
        # The layout changes between releases and devices, so a pickle has plain weights.
        with torch.no_grad():
            return pack, (unpack(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Packed:
        twin = object.__new__(Packed)
        vars(twin).update(vars(self), storage=copy.deepcopy(self.storage, memo))
        return twin

    def __repr__(self) -> str:
        return f"Packed({kind_of(self)}, shape={list(self.shape)}, device={self.device})"


def _format_of(w: Operand) -> str:
    require_operand("pack", "w", w)
    if isinstance(w, Encoded):
        return w.format
    for format, dtype in FLOAT_FORMATS.items():
        if w.dtype == dtype:
            return format
    raise bad_argument("pack", "w", "bfloat16, float16, float32 or a quantised format", w.dtype)


def packed_size(w: Operand) -> int:
    """The bytes that `w` takes when it is packed. Its values do not matter."""
    return _C.bind_packed(_format_of(w), w.shape, scaling_of(w), w.device.type).nbytes


def _room_for(w: Operand, out: object, name: str = "out") -> Packed:
    """Where `w` is to be packed: `out`, a view of it if it is a tensor, or new memory."""
    format = _format_of(w)
    if isinstance(out, Packed):
        if (kind_of(out), out.shape, out.device) != (kind_of(w), w.shape, w.device):
            expected = f"packed {kind_of(w)} of shape {list(w.shape)} on {w.device}"
            raise bad_argument("pack", name, expected, out)
        return out
    size, runs = packed_size(w), w.shape[0] if len(w.shape) == 3 else 1
    shape = (runs, size // max(runs, 1))
    if out is None:
        storage = values_of(w).new_empty(shape, dtype=torch.uint8)
    elif not isinstance(out, Tensor):
        raise bad_argument("pack", name, "packed weights or a tensor", type(out))
    elif out.dtype == torch.uint8 and out.numel() == size and out.is_contiguous():
        storage = out.view(shape)
    else:
        got = f"{out.dtype} {list(out.shape)} with strides {list(out.stride())}"
        raise bad_argument("pack", name, f"{size} contiguous bytes of uint8", got)
    # As torch._dynamo.mark_static_address does, which would take a second to import. Without it,
    # torch.compile's CUDA graphs would copy the weights before every replay.
    storage._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return Packed(storage, format, w.shape, f"{_RELEASE}/{w.device.type}", scaling_of(w))


def _fill(outs: list[Packed], ws: list[Operand]) -> None:
    pairs = list(zip(outs, ws, strict=True))
    plain = [(out, w) for out, w in pairs if not isinstance(w, Packed)]
    call("pack", ([out for out, _ in plain], [w for _, w in plain]))
    for out, w in pairs:
        if isinstance(w, Packed):
            out.storage.copy_(w.storage)
        made_from(out, w)


def _copy_of(bias: Tensor) -> Tensor:
    """`pack(out=)` overwrites a block's biases, which must then be nobody else's."""
    require_tensor("pack", "bias", bias)
    twin = bias.detach().clone(memory_format=torch.contiguous_format)
    return twin.requires_grad_(bias.requires_grad and torch.is_grad_enabled())


def _outline(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    return repr(value)


def _refill(out: FeedForward, w: FeedForward) -> None:
    outs, ws = [], []
    for name in FeedForward.__match_args__:
        old, new = getattr(out, name), getattr(w, name)
        if name in _MATRICES and new is not None:
            if not isinstance(old, Packed):
                raise bad_argument("pack", f"out.{name}", "packed weights", type(old))
            outs.append(_room_for(new, old, f"out.{name}"))
            ws.append(new)
        elif (_outline(old) != _outline(new)) if name in _BIASES else (old != new):
            raise bad_argument("pack", f"out.{name}", f"{_outline(new)}, as in w", _outline(old))
    _fill(outs, ws)
    with torch.no_grad():
        for bias in _BIASES:
            if getattr(w, bias) is not None:
                getattr(out, bias).copy_(getattr(w, bias))


@overload
def pack(w: Operand, out: Packed | Tensor | None = None) -> Packed: ...
@overload
def pack(w: FeedForward, out: FeedForward | None = None) -> FeedForward: ...
def pack(w: Operand | FeedForward, out: Any = None) -> Packed | FeedForward:
    """A copy of weights [N, K] or [E, N, K] in their device's fastest layout. Packing is optional.

    With `out` the copy goes to memory that graphs may already hold: that of packed weights like the
    new ones, or for a matrix a uint8 tensor of `packed_size(w)` bytes.
    """
    if not isinstance(w, FeedForward):
        if out is None and isinstance(w, Packed):
            return w
        packed = _room_for(w, out)
        _fill([packed], [w])
        return packed
    if out is None:
        is_packed = all(isinstance(getattr(w, name), Packed | None) for name in _MATRICES)
        return w if is_packed else w.map(pack, _copy_of)
    if not isinstance(out, FeedForward):
        raise bad_argument("pack", "out", "a packed FeedForward", type(out))
    _refill(out, w)
    return out


@overload
def unpack(p: Packed) -> Tensor | Quantized: ...
@overload
def unpack(p: FeedForward) -> FeedForward: ...
def unpack(p: Packed | FeedForward) -> Tensor | Quantized | FeedForward:
    """A copy of the bytes that were packed. Preshuffled weights come back in plain order."""
    if isinstance(p, FeedForward):
        return p.map(lambda w: unpack(w) if isinstance(w, Packed) else w, _copy_of)
    if not isinstance(p, Packed):
        raise bad_argument("unpack", "p", "a result of nybl.pack", type(p))
    if p.dtype is not None:
        values = p.storage.new_empty(p.shape, dtype=p.dtype)
        call("unpack", (values, p))
        return values
    return convert("unpack", QUANTIZED[p.format]._empty(p.storage, p.shape, p._scaling), p)


# What pickled weights name. None runs code of the file's choosing, so `torch.load` may trust them.
torch.serialization.add_safe_globals([pack, Config, FeedForward, *QUANTIZED.values()])
