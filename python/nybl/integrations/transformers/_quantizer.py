"""The quantizer through which transformers loads MXFP4. Importing this imports transformers.

transformers renames and merges a checkpoint's tensors, and hands each over on its device. A matrix
of a layer that will be swapped is put aside as MXFP4, and the model gets a placeholder with no
memory, so that it is as transformers expects until loading is over.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nybl._C import Error
from nybl._formats import dequantize, quantize
from nybl._operands import MXFP4
from nybl.checkpoints import Checkpoint
from nybl.integrations.transformers._accelerate import Swapper
from nybl.integrations.transformers._conversions import with_mxfp4
from nybl.integrations.transformers._layout import SCALES_OF, Layout, stored_mxfp4
from nybl.integrations.transformers._recognize import Recipe


@register_quantization_config("nybl")
class NyblConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, quantize: Any = None, skip: Any = (), precision: Any = "full") -> None:
        self.quant_method = "nybl"
        self.quantize, self.skip, self.precision = quantize, skip, precision


def _follow_config(model: Any) -> None:
    """transformers 5.17 gives gpt-oss's experts the released settings, whatever the file says."""
    for module in model.modules():
        if type(module).__name__ == "GptOssExperts":
            module.alpha = getattr(model.config, "swiglu_alpha", module.alpha)
            module.limit = getattr(model.config, "swiglu_limit", module.limit) or torch.inf


def _stored_as_mxfp4(model: Any, files: list[str]) -> dict[str, str]:
    """The model's parameters that the checkpoint has as codes, with the suffix of those."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    expected, found = model.state_dict(), {}
    for file in (file for file in files if str(file).endswith(".safetensors")):
        for key in Checkpoint(file).names():
            for suffix in (suffix for suffix in SCALES_OF if key.endswith(suffix)):
                name, _ = rename_source_key(
                    key.removesuffix(suffix),
                    renamings,
                    converters,
                    model.base_model_prefix,
                    expected,
                )
                if name in expected:
                    found[name] = suffix
    return found


class _Receive(ConversionOps):  # type: ignore[misc]
    def __init__(self, quantizer: "NyblQuantizer") -> None:
        self.quantizer = quantizer

    def convert(
        self, input_dict: dict[str, Any], model: Any, missing_keys: set[str], **_: Any
    ) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        for key, value in input_dict.items():
            missing_keys.discard(key)
            results |= self.quantizer.receive(
                model, key, value[0] if isinstance(value, list) else value
            )
        return results


@register_quantizer("nybl")
class NyblQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = False

    def __init__(self, config: NyblConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.swapper = Swapper("from_pretrained", config.quantize, config.skip, config.precision)
        self.shapes: dict[str, torch.Size] = {}
        self.faults: dict[str, str] = {}
        """By the tensor's name. transformers would turn an exception into a line of its log."""
        self._kept: dict[str, Layout] = {}  # The matrices that stay or become MXFP4.
        self._pairs: dict[str, tuple[str, str, str]] = {}  # A matrix, its codes and its scales.
        self._arrived: dict[str, Tensor] = {}

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        """transformers calls this again once it has worked out a map such as "auto"."""
        for module, device in device_map.items() if isinstance(device_map, dict) else ():
            prefix = module and f"{module}."
            for name in self._kept if device == "disk" else ():
                if f"{name}.".startswith(prefix):
                    raise Error(
                        f"from_pretrained: {name} is MXFP4 and cannot be offloaded to disk; give "
                        "the CPU more of `max_memory`"
                    )

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None, device_map: Any, **_: Any
    ) -> None:
        _follow_config(model)
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        stored = _stored_as_mxfp4(model, checkpoint_files or [])
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        plan = self.swapper.plan(model) if stored or self.swapper.quantize else {}
        for layer, recipe in plan.items():
            if isinstance(recipe, Recipe):
                names = {f"{layer}.{matrix}" for matrix in recipe.layout.matrices}
                if names & tied:  # transformers compares such weights before it ties them.
                    self.swapper.restore |= {layer} if names <= stored.keys() else set()
                elif self.swapper.quantize or names <= stored.keys():
                    self._kept |= dict.fromkeys(names, recipe.layout)
        self.validate_environment(device_map)
        for (
            name,
            suffix,
        ) in stored.items():  # transformers loads only what the model has a name for.
            pair = (name, name + suffix, name + SCALES_OF[suffix])
            for key in pair[1:]:
                owner, leaf = key.rsplit(".", 1)
                slot = nn.Parameter(torch.empty(0, dtype=torch.uint8), requires_grad=False)
                model.get_submodule(owner).register_parameter(leaf, slot)
                self._pairs[key] = pair

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return with_mxfp4(weight_conversions)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._kept or param_name in self._pairs

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 17 / 32 if param_name in self._kept else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Receive(self)

    def receive(self, model: Any, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """What the model is to have, now that this tensor has been read."""
        try:
            if key in self._kept:
                return self._place(model, key, quantize(self._kept[key].turn(tensor)))
            if key not in self._pairs:
                return {key: tensor}
            owner, leaf = key.rsplit(".", 1)
            delattr(model.get_submodule(owner), leaf)
            self._arrived[key] = tensor.to(torch.uint8)  # Some releases make floats of the bytes.
            name, codes, scales = self._pairs[key]
            if codes not in self._arrived or scales not in self._arrived:
                return {}
            matrix = stored_mxfp4(self._arrived.pop(codes), self._arrived.pop(scales), codes)
            return self._place(model, name, matrix)
        except Error as error:
            self.faults[key] = str(error)
            return {}

    def _place(self, model: Any, name: str, matrix: MXFP4) -> dict[str, Tensor]:
        parameter = model.get_parameter(name)
        owner = model.get_submodule(name.rpartition(".")[0])
        layout = self._kept.get(name)
        transposed = layout.transposed if layout else getattr(owner, "is_transposed", False)
        expected = (parameter.mT if transposed else parameter).shape
        if matrix.shape != expected:
            raise Error(f"expected shape {list(expected)}, got {list(matrix.shape)}")
        if layout is None:
            values = dequantize(matrix, parameter.dtype)
            return {name: values.mT.contiguous() if transposed else values}
        self.swapper.quantized[name] = matrix
        placeholder = matrix.codes.new_full((), torch.nan, dtype=parameter.dtype)
        return {name: placeholder.expand(parameter.shape)}
