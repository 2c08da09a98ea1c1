"""torch modules that hold packed weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nybl._C import Error
from nybl._config import Precision
from nybl._errors import bad_argument
from nybl._feed_forward import moe, swiglu
from nybl._formats import Packed, pack, unpack
from nybl._operands import FeedForward


def check_precision(operation: str, precision: Precision) -> None:
    if precision not in ("full", "fast"):
        raise bad_argument(operation, "precision", "one of 'full', 'fast'", repr(precision))


class Layer(torch.nn.Module):
    def __init__(self, ffn: FeedForward, precision: Precision) -> None:
        super().__init__()
        check_precision(type(self).__name__, precision)
        self.precision = precision
        with torch.no_grad():
            # A bias may be a view that would keep a larger tensor or a mapped file alive.
            self._hold(pack(ffn).map(biases=torch.clone))

    def _hold(self, ffn: FeedForward) -> None:
        self.ffn = ffn
        for name in ("gate", "up", "down"):  # For whatever adds up a model's memory.
            self.register_buffer(name, getattr(ffn, name).storage, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Layer":
        """Serves `to`, `cuda`, `half` and their kin. Each device and type has its own layout."""

        def convert(packed: Packed) -> Packed:
            sample = fn(torch.empty(0, dtype=packed.dtype or torch.uint8, device=packed.device))
            if packed.dtype in (None, sample.dtype):
                return packed.to(sample.device)
            return pack(unpack(packed).to(sample))  # type: ignore[arg-type]

        self._hold(self.ffn.map(convert, fn))
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_buffers": {}}  # `ffn` has the same weights.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self.ffn)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        raise Error(
            f"state_dict: layer '{prefix[:-1]}' holds packed weights, which a checkpoint would "
            "lose; save the model before it is accelerated"
        )

    def extra_repr(self) -> str:
        return f"down={self.ffn.down}, precision={self.precision}"


class SwiGLU(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return swiglu(x, self.ffn, precision=self.precision)


class Experts(Layer):
    """Called as transformers calls its own experts."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return moe(hidden_states, self.ffn, top_k_index, top_k_weights, precision=self.precision)
