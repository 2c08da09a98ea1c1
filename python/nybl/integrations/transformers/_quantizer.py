"""The quantizer through which transformers loads a model. Importing this imports transformers.

The matrices of a layer that will be swapped are put aside, quantised, and the model gets
placeholders with no memory, so that it is as transformers expects until loading is over.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nybl._C import Error
from nybl._quantize import dequantize
from nybl.integrations.transformers._accelerate import Swapper
from nybl.integrations.transformers._layout import Layout, Weight
from nybl.integrations.transformers._reading import StoredMatrices
from nybl.integrations.transformers._recognize import Recipe, experts_layout, is_experts
from nybl.integrations.transformers._rows import Rows, move_rows
from nybl.integrations.transformers._schemes import BITS, round_to


@register_quantization_config("nybl")
class NyblConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, quantize: Any = None, skip: Any = (), stored: Any = None) -> None:
        """`stored` is the checkpoint's own `quantization_config`."""
        self.quant_method = "nybl"
        self.quantize, self.skip, self.stored = quantize, skip, stored


def _follow_config(model: Any) -> None:
    """transformers 5.17 gives gpt-oss's experts the released settings, whatever the file says."""
    for module in model.modules():
        if type(module).__name__ == "GptOssExperts":
            module.alpha = getattr(model.config, "swiglu_alpha", module.alpha)
            module.limit = getattr(model.config, "swiglu_limit", module.limit) or torch.inf


class _Receive(ConversionOps):  # type: ignore[misc]
    """The last step for floats that are to be quantised."""

    def __init__(self, receive: Callable[[str, Tensor], dict[str, Tensor]]) -> None:
        self.receive = receive

    def convert(self, input_dict: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        for key, value in input_dict.items():
            results |= self.receive(key, value[0] if isinstance(value, list) else value)
        return results


class ReadQuantized(WeightConverter):  # type: ignore[misc]
    """The rule for every tensor of a quantised matrix, which transformers then never reads."""

    def __init__(self, claimed: dict[str, str], read: Callable[[str], dict[str, Tensor]]) -> None:
        super().__init__("nybl", "nybl", [_Receive(lambda *_: {})])
        self.claimed, self.read = claimed, read

    def __deepcopy__(self, memo: Any) -> "ReadQuantized":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (
            (self.claimed[source_key], "nybl") if source_key in self.claimed else (source_key, None)
        )

    def add_tensor(self, *_: Any) -> None:
        pass

    def convert(self, layer_name: str, **_: Any) -> dict[str, Tensor]:
        return self.read(layer_name)


@register_quantizer("nybl")
class NyblQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = False

    def __init__(self, config: NyblConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.swapper = Swapper("from_pretrained", config.quantize, config.skip, "full")
        self.shapes: dict[str, torch.Size] = {}
        self.faults: dict[str, str] = {}
        """By the tensor's name. transformers would turn an exception into a line of its log."""
        self._device_map: Any = None
        self._layouts: dict[str, Layout] = {}
        self._kept: dict[str, str] = {}  # The matrices that stay or become quantised, to layers.
        self._tied: set[str] = set()
        self._arrived: dict[str, Weight] = {}

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        """transformers calls this again once it has worked out a map such as "auto"."""
        self._device_map = device_map if isinstance(device_map, dict) else None
        for name in self._kept.keys() - self._tied if self._device_map else ():
            if get_device(device_map, name) == "disk":
                raise Error(
                    f"from_pretrained: {name} is quantised and cannot be offloaded to disk; give "
                    "the CPU more of `max_memory`"
                )

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None, **_: Any
    ) -> None:
        _follow_config(model)
        self._model = model
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self.stored = StoredMatrices(checkpoint_files or [], self.quantization_config.stored)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        self.stored.place(self._model, weight_conversions)
        self._choose({name for source in self.stored.sources.values() for name in source.targets})
        self.validate_environment(self._device_map)
        return [ReadQuantized(self.stored.claimed, self._read), *weight_conversions]

    def _choose(self, stored: set[str]) -> None:
        """Decides which layers are put aside."""
        ties = self._model.all_tied_weights_keys
        self._tied = {*ties, *ties.values()}
        plan = self.swapper.plan(self._model) if stored or self.swapper.quantize else {}
        for layer, recipe in plan.items():
            if not isinstance(recipe, Recipe):
                continue
            names = {f"{layer}.{matrix}" for matrix in recipe.layout.matrices}
            if names <= stored or (self.swapper.quantize and not names & (stored | self._tied)):
                self._layouts[layer] = recipe.layout
                self._kept |= dict.fromkeys(names, layer)
            elif names & stored:
                self.swapper.refused[layer] = "only some of its matrices were quantised"

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._kept

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if param_name not in self._kept:
            return param.element_size()
        nbytes = self.stored.nbytes(param_name)
        return nbytes / param.numel() if nbytes else BITS[self.quantization_config.quantize] / 8

    def get_quantize_ops(self) -> ConversionOps:
        return _Receive(self._receive)

    def _receive(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        try:
            return {name: self._put_aside(name, tensor) if name in self._kept else tensor}
        except Error as error:
            self.faults[name] = str(error)
            return {}

    def _read(self, first: str) -> dict[str, Tensor]:
        """What the model is to have of one source."""
        source = self.stored.sources[first]
        device = get_device(self._device_map or {"": "cpu"}, first, valid_torch_device=True)
        convert = partial(source.convert, self._model)
        try:
            matrices = [self.stored.read(name, device) for name, _ in source.matrices]
            results = {}
            if self._kept.keys() & source.targets:
                for name, rows in move_rows(convert, [Rows.of(q) for q in matrices]).items():
                    if name in self._kept:
                        results[name] = self._put_aside(name, rows)
            # transformers compares tied weights before it ties them.
            if wanted := set(source.targets) - (results.keys() - self._tied):
                dtype = self._model.get_parameter(first).dtype
                values = convert([dequantize(q, dtype) for q in matrices])
                results |= {name: self._turned(name, values[name]) for name in wanted}
            return results
        except Error as error:
            self.faults[first] = str(error)
            return {}

    def _turned(self, name: str, values: Tensor) -> Tensor:
        owner = self._model.get_submodule(name.rpartition(".")[0])
        is_transposed = is_experts(owner) and experts_layout(owner).transposed
        return values.mT.contiguous() if is_transposed else values

    def _put_aside(self, name: str, weight: Weight) -> Tensor:
        """Returns the placeholder."""
        layer, parameter = self._kept[name], self._model.get_parameter(name)
        layout = self._layouts[layer]
        expected, got = layout.turn(parameter).shape, layout.turn(weight).shape
        if got != expected:
            raise Error(f"expected shape {list(expected)}, got {list(got)}")
        self._arrived[name] = weight
        if all(f"{layer}.{key}" in self._arrived for key in layout.matrices):
            weights = {key: self._arrived.pop(f"{layer}.{key}") for key in layout.matrices}
            matrices = layout.split_matrices(weights)
            if isinstance(weight, Tensor):
                matrices = round_to(self.quantization_config.quantize, matrices)
            self.swapper.quantized[layer] = matrices
        beside = weight if isinstance(weight, Tensor) else weight.parts[0]
        return beside.new_full((), torch.nan, dtype=parameter.dtype).expand(parameter.shape)
