"""torch modules that hold packed weights. Stored pickles name them here."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nybl._C import Error
from nybl._config import Precision
from nybl._errors import bad_argument
from nybl._feed_forward import moe, swiglu
from nybl._formats import Packed, pack, unpack
from nybl._operands import FeedForward

if TYPE_CHECKING:
    from nybl.integrations.transformers._layout import Layout

# What weights became while another layer still has them, so that tied weights stay tied.
_converted: WeakKeyDictionary[Packed, Packed] = WeakKeyDictionary()


def check_precision(operation: str, precision: Precision) -> None:
    if precision not in ("full", "fast"):
        raise bad_argument(operation, "precision", "one of 'full', 'fast'", repr(precision))


def _convert(packed: Packed, fn: Callable[[Tensor], Tensor]) -> Packed:
    sample = fn(torch.empty(0, dtype=packed.dtype or torch.uint8, device=packed.device))
    wanted = (sample.device, packed.dtype and sample.dtype)
    for candidate in (packed, _converted.get(packed, packed)):
        if (candidate.device, candidate.dtype) == wanted:
            return candidate
    plain = unpack(packed)
    moved = plain.to(sample) if isinstance(plain, Tensor) else plain.to(sample.device)
    _converted[packed] = pack(moved)
    return _converted[packed]


class Layer(torch.nn.Module):
    # A layer that replaces a module answers to that module's names for its arguments and weights.
    argument_names: tuple[str, ...] = ()
    layout: Layout | None = None

    def __init__(self, ffn: FeedForward, precision: Precision) -> None:
        super().__init__()
        check_precision(type(self).__name__, precision)
        self.precision = precision
        with torch.no_grad():
            # A bias may be a view that would keep a larger tensor or a mapped file alive.
            self._hold(pack(ffn).map(biases=torch.clone))

    @staticmethod
    def compute(ffn: FeedForward, precision: Precision, /, *arguments: Any) -> Tensor:
        """The forward pass, with any weights."""
        raise NotImplementedError

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        if keywords:
            arguments += tuple([keywords.pop(n) for n in self.argument_names[len(arguments) :]])
        return self.compute(self.ffn, self.precision, *arguments, **keywords)

    def _hold(self, ffn: FeedForward) -> None:
        self.ffn = ffn
        for name in ("gate", "up", "down"):  # For whatever adds up a model's memory.
            if (packed := getattr(ffn, name)) is not None:
                self.register_buffer(name, packed.storage, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Layer:
        """Serves `to`, `cuda`, `half` and their kin. Each device and type has its own layout."""
        self._hold(self.ffn.map(matrices=lambda packed: _convert(packed, fn), biases=fn))
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_buffers": {}}  # `ffn` has the same weights.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self.ffn)

    def _named_layout(self, operation: str, prefix: str) -> Layout:
        if self.layout is None:
            raise Error(
                f"{operation}: layer '{prefix[:-1]}' holds packed weights and does not know their "
                "names; load the original checkpoint and accelerate it again"
            )
        return self.layout

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        layout = self._named_layout("state_dict", prefix)
        for name, tensor in layout.state_dict(unpack(self.ffn)).items():
            destination[prefix + name] = tensor.cpu()  # A GPU may not have room for every copy.

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *faults: list[str],
    ) -> None:
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if self.layout is None and not given:
            return
        layout = self._named_layout("load_state_dict", prefix)
        missing_keys += [prefix + name for name in layout.missing(given)]
        if given:
            try:
                with torch.no_grad():
                    pack(layout.update(unpack(self.ffn), given), out=self.ffn)
            except Error as error:
                raise Error(f"load_state_dict: layer '{prefix[:-1]}': {error}") from None

    def extra_repr(self) -> str:
        return f"down={self.ffn.down}, precision={self.precision}"


class SwiGLU(Layer):
    """A dense block, with any of FeedForward's activations."""

    argument_names = ("x",)

    @staticmethod
    def compute(ffn: FeedForward, precision: Precision, /, *arguments: Any) -> Tensor:
        (x,) = arguments
        return swiglu(x, ffn, precision=precision)


class Experts(Layer):
    """Called as transformers calls its own experts, which return x's type and take any."""

    argument_names = ("hidden_states", "top_k_index", "top_k_weights")

    @staticmethod
    def compute(ffn: FeedForward, precision: Precision, /, *arguments: Any) -> Tensor:
        x, ids, weights = arguments
        dtype = getattr(ffn.down, "dtype", None) or x.dtype
        return moe(x.to(dtype), ffn, ids, weights, out_dtype=x.dtype, precision=precision)


class ExpertsAndIdentity(Layer):
    """LongCat's: an id past the last expert passes the token on as it is."""

    @staticmethod
    def compute(ffn: FeedForward, precision: Precision, /, *arguments: Any) -> Tensor:
        x, ids, weights = arguments
        share: Tensor = (weights * (ids >= ffn.down.shape[0])).sum(-1, keepdim=True)
        return Experts.compute(ffn, precision, x, ids, weights).add_(share * x)


class StackedExperts(Layer):
    """Llama 4's: x has a row for each expert and token, which is zero unless they were paired."""

    @staticmethod
    def compute(ffn: FeedForward, precision: Precision, /, *arguments: Any) -> Tensor:
        (x,) = arguments
        experts = ffn.down.shape[0]
        paired = x.view(experts, -1, x.shape[-1]).any(-1)
        ids = torch.where(paired, torch.arange(experts, device=x.device)[:, None], -1).view(-1, 1)
        return moe(x, ffn, ids, x.new_ones(ids.shape), precision=precision)
