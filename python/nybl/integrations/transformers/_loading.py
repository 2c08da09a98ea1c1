"""Loads a model with its feed-forward layers swapped, and never widens their weights."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from nybl._C import Error
from nybl._config import Precision
from nybl._operands import Device
from nybl.checkpoints import check_config
from nybl.integrations.transformers._accelerate import Report, Swapper
from nybl.integrations.transformers._calibration import Batch
from nybl.integrations.transformers._misreading import drop_refusal
from nybl.integrations.transformers._saved_config import Origin
from nybl.integrations.transformers._schemes import Format
from nybl.integrations.transformers._tensors import Style

Name = str | os.PathLike[str]

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def _read_config(name: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With the options that are left for the model."""
    from transformers import AutoConfig, PreTrainedConfig

    if isinstance(config := options.pop("config", None), PreTrainedConfig):
        return copy.deepcopy(config), options
    name = os.fspath(config or name)
    is_local = os.path.isdir(name) or name.startswith(("/", "."))
    if is_local and not Path(name, options.get("subfolder", ""), "config.json").is_file():
        raise Error(f"{name}: expected a folder with a config.json")
    both = {key: options[key] for key in _HUB_OPTIONS if key in options}
    for_model = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
    config, rest = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **options)
    rest.pop("name_or_path", None)
    return config, rest | both | for_model


def _take_quantization(name: str, config: Any) -> dict[str, Any] | None:
    """Removes it from the configuration, or transformers would load the weights in its own way."""
    holders = (config, config.get_text_config(decoder=True))
    found = [vars(holder).pop("quantization_config", None) for holder in holders]
    if (stated := next(filter(None, found), None)) is None:
        return None
    quantization = dict(stated if isinstance(stated, dict) else stated.to_dict())
    if "quant_algo" in quantization:  # ModelOpt's older exports name no method.
        quantization.setdefault("quant_method", "modelopt")
    if quantization.get("quant_method") != "mxfp4":
        try:
            check_config(quantization)
        except Error as error:
            raise Error(f"{name}: {error}") from None
    return quantization


def _model_class(config: Any) -> Any:
    import transformers

    own = None if hasattr(config, "auto_map") else getattr(config, "architectures", None)
    return (own and getattr(transformers, own[0], None)) or transformers.AutoModelForCausalLM


def _load(name: str, config: Any, swapper: Swapper, options: dict[str, Any]) -> Any:
    """A model whose layers are yet to be swapped. `swapper` gets their quantised matrices."""
    from nybl.integrations.transformers._quantizer import NyblConfig

    drop_refusal(config)
    stored = _take_quantization(name, config)
    if stored and swapper.calibration is not None:
        raise Error(f"{name}: calibration needs a checkpoint of floats, and this is quantised")
    quantize = swapper.quantize if swapper.calibration is None else None
    model, faults = _model_class(config).from_pretrained(
        name,
        config=config,
        quantization_config=NyblConfig(quantize, swapper.skip, stored),
        output_loading_info=True,
        **(options | {"ignore_mismatched_sizes": True}),
    )
    quantizer = model.hf_quantizer
    # transformers would go on, with random numbers or with the wrong shape.
    for key, fault in quantizer.faults.items():
        raise Error(f"{name}: {key}: {fault}")
    for key in sorted(faults["missing_keys"]):
        raise Error(f"{name}: {key}: there is no such tensor")
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    shapes |= {key: got for key, got, _ in faults["mismatched_keys"]}
    for key, expected in quantizer.shapes.items():
        if shapes.get(key, expected) != expected:
            raise Error(f"{name}: {key}: expected shape {list(expected)}, got {list(shapes[key])}")
    conversions = model._weight_conversions  # For saving under the names that it came with.
    quantizer.remove_quantization_config(model)
    model._weight_conversions = conversions
    for module in model.modules():
        if hasattr(module, "config"):
            vars(module.config).pop("_is_quantized", None)
    if quantizer.stored.config.get("quant_method") == "fp8":
        style: Style = "deepseek-v4" if quantizer.stored.has("scale") else "block-fp8"
        model._nybl_origin = Origin(style, dict(quantizer.stored.config))
    swapper.quantized, swapper.refused = quantizer.swapper.quantized, quantizer.swapper.refused
    return model


def _swap(name: str, model: Any, swapper: Swapper, progress: bool) -> Report:
    report = swapper.swap(model, progress)
    for layer in swapper.quantized:  # The model has only placeholders.
        raise Error(
            f"{name}: {layer} cannot stay quantised, as {report.left_alone.get(layer)}; name it in "
            "`skip` to load it as floats"
        )
    return report


def from_pretrained(
    name: Name,
    quantize: Format | None = None,
    *,
    skip: Iterable[str] = (),
    calibration: Iterable[Batch] | None = None,
    precision: Precision = "full",
    progress: bool = True,
    **options: Any,
) -> Any:
    """An accelerated transformers model from a float or quantised checkpoint, by folder or name.

    `options` are those of transformers' `from_pretrained`, and the rest are `accelerate`'s. The
    model's `nybl_report` says what was left alone.
    """
    swapper = Swapper("from_pretrained", quantize, skip, precision, calibration)
    for option in options.keys() & {"quantization_config", "output_loading_info"}:
        raise Error(
            f"from_pretrained: {option} is nybl's to set; use transformers, then accelerate"
        )
    name = os.path.expanduser(name)
    config, options = _read_config(name, options)
    model = _load(name, config, swapper, options)
    model.nybl_report = _swap(name, model, swapper, progress)
    return model


def load_gpt_oss(
    name: Name,
    device: Device = "cpu",
    *,
    dtype: torch.dtype = torch.bfloat16,
    precision: Precision = "full",
    progress: bool = True,
) -> Any:
    """A transformers model from an MXFP4 gpt-oss checkpoint: a folder, or a name on the Hub."""
    swapper = Swapper("load_gpt_oss", None, (), precision)
    name = os.path.expanduser(name)
    config, _ = _read_config(name, {})
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if (config.model_type, method) != ("gpt_oss", "mxfp4"):
        raise Error(
            f"{name}: expected gpt_oss quantised as mxfp4, got {config.model_type} quantised as "
            f"{method}; nybl.from_pretrained takes other models"
        )
    model = _load(name, config, swapper, {"dtype": dtype})
    # Not `device_map`, which needs another package. The experts are packed where they will run.
    for matrices in swapper.quantized.values():
        matrices |= {role: matrix.to(device) for role, matrix in matrices.items()}
    for key, parameter in model.named_parameters():
        if parameter.ndim < 3 or key.rpartition(".")[0] not in swapper.quantized:
            parameter.data = parameter.data.to(device)
    _swap(name, model, swapper, progress)
    return model.to(device)
