"""From one matrix's tensors to an operand, by the `quant_method` that wrote them."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from nybl._operands import Quantized
from nybl.checkpoints import _awq, _compressed_tensors, _deepseek, _gptq, _modelopt
from nybl.checkpoints._stored import FLOATS, Settings, Stored, expect_setting, refuse


class _Layout(Protocol):
    def check(self, settings: Settings) -> None: ...
    def read(self, stored: Stored, settings: Settings) -> Quantized: ...


_LAYOUTS: dict[str, _Layout] = {
    "fp8": _deepseek,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
}


def _layout_of(config: Settings | None) -> _Layout:
    if not isinstance(config, Mapping):
        raise refuse("quantization_config", "a dict that says how it was quantised", config)
    layout = _LAYOUTS[expect_setting(config, "quant_method", list(_LAYOUTS), None)]
    layout.check(config)
    return layout


def check_config(config: Settings) -> None:
    """Raises `nybl.Error` if a `quantization_config` alone shows that nybl cannot compute it."""
    _layout_of(config)


def from_tensors(tensors: Mapping[str, Tensor], config: Settings | None) -> Tensor | Quantized:
    """One matrix [N, K], or a stack [E, N, K], from tensors as a checkpoint stores them.

    Their keys are the last parts of their names, such as "weight" and "weight_scale_inv", and
    `config` is config.json's `quantization_config`. A bias and the activations' scales are passed
    over. Any other tensor or setting that nybl does not compute is an error.
    """
    stored = Stored(tensors)
    if stored.has_only("weight"):
        return stored.take("weight", *FLOATS)
    matrix = _layout_of(config).read(stored, config or {})
    stored.finish()
    return matrix
