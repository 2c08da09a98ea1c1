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
from nybl.integrations.transformers._accelerate import Format, Report, Swapper
from nybl.integrations.transformers._saving import MXFP4_WEIGHTS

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


def _is_mxfp4(quantization: dict[str, Any]) -> bool:
    method = quantization.get("quant_method", "compressed-tensors")
    if method != "compressed-tensors":
        return bool(method == "mxfp4")
    groups = (quantization.get("config_groups") or {}).values()
    extras = ("transform_config", "sparsity_config", "kv_cache_scheme")
    return (
        bool(groups)
        and all((group.get("weights") or {}).items() >= MXFP4_WEIGHTS.items() for group in groups)
        and not any(map(quantization.get, extras))
    )


def _take_quantization(name: str, config: Any) -> None:
    """Removes it from the configuration, or transformers would load the weights in its own way."""
    for holder in (config, config.get_text_config(decoder=True)):
        if quantization := vars(holder).pop("quantization_config", None):
            quantization = (
                quantization if isinstance(quantization, dict) else quantization.to_dict()
            )
            if not _is_mxfp4(quantization):
                kind = quantization.get("format") or quantization.get("quant_method")
                raise Error(
                    f"{name}: expected floats or plain MXFP4, got a model quantised as {kind}"
                )


def _model_class(config: Any) -> Any:
    import transformers

    own = None if hasattr(config, "auto_map") else getattr(config, "architectures", None)
    return (own and getattr(transformers, own[0], None)) or transformers.AutoModelForCausalLM


def _load(name: str, config: Any, swapper: Swapper, options: dict[str, Any]) -> tuple[Any, Swapper]:
    """A model whose layers are yet to be swapped, and the swapper that has their MXFP4."""
    from nybl.integrations.transformers._quantizer import NyblConfig

    _take_quantization(name, config)
    model, faults = _model_class(config).from_pretrained(
        name,
        config=config,
        quantization_config=NyblConfig(swapper.quantize, swapper.skip, swapper.precision),
        output_loading_info=True,
        **(options | {"ignore_mismatched_sizes": True}),
    )
    quantizer = model.hf_quantizer
    # transformers would go on, with random numbers or with the wrong shape.
    for key, fault in quantizer.faults.items():
        raise Error(f"{name}: {key}: {fault}")
    for key in sorted(faults["missing_keys"], reverse=True):  # Scales come before their matrix.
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
    return model, quantizer.swapper


def _swap(name: str, model: Any, swapper: Swapper, progress: bool) -> Report:
    report = swapper.swap(model, progress)
    for key in swapper.quantized:  # The model has only a placeholder.
        raise Error(f"{name}: {key} cannot be kept in MXFP4: {report}")
    return report


def from_pretrained(
    name: Name,
    quantize: Format = None,
    *,
    skip: Iterable[str] = (),
    precision: Precision = "full",
    progress: bool = True,
    **options: Any,
) -> Any:
    """An accelerated transformers model from a float or MXFP4 checkpoint: a folder or a Hub name.

    `options` are those of transformers' `from_pretrained`, and the rest are `accelerate`'s. The
    model's `nybl_report` says what was left alone.
    """
    swapper = Swapper("from_pretrained", quantize, skip, precision)
    for option in options.keys() & {"quantization_config", "output_loading_info"}:
        raise Error(
            f"from_pretrained: {option} is nybl's to set; use transformers, then accelerate"
        )
    name = os.path.expanduser(name)
    config, options = _read_config(name, options)
    model, swapper = _load(name, config, swapper, options)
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
    model, swapper = _load(name, config, swapper, {"dtype": dtype})
    # Not `device_map`, which needs another package. The experts are packed where they will run.
    for key, parameter in model.named_parameters():
        if key in swapper.quantized:
            swapper.quantized[key] = swapper.quantized[key].to(device)
        else:
            parameter.data = parameter.data.to(device)
    _swap(name, model, swapper, progress)
    return model.to(device)
