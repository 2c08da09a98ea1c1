"""`save_pretrained` for a model with nybl's layers, whose state dict has their weights."""

import inspect
import os
import re
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from nybl._C import Error
from nybl._layers import Layer
from nybl.integrations.transformers._conversions import rules_for_saving, rules_for_saving_quantized
from nybl.integrations.transformers._misreading import add_refusal, misreading
from nybl.integrations.transformers._saved_config import (
    choose_style,
    in_floats,
    quantization_config,
)
from nybl.integrations.transformers._writing import (
    having,
    quantized_layers,
    stored_tensors,
    take_matrices,
)

_WEIGHTS_FILE = re.compile(
    r"model(?P<variant>\.[^.]+?)?(-\d{5}-of-\d{5})?\.safetensors"
    r"|model\.safetensors\.index(?P<index_variant>\.[^.]+)?\.json"
)


def _weights_files(folder: Path) -> dict[str, str | None]:
    """With the variant of each."""
    matches = filter(None, map(_WEIGHTS_FILE.fullmatch, os.listdir(folder)))
    return {match[0]: match["variant"] or match["index_variant"] for match in matches}


def _move_in(staged: Path, folder: Path) -> None:
    old, new = _weights_files(folder), _weights_files(staged)
    for file in list(staged.iterdir()):
        file.replace(folder / file.name)
    for name, variant in old.items():  # An earlier save's single file would hide these shards.
        if name not in new and variant in new.values():
            (folder / name).unlink()


def _restoring(names: list[str]) -> Any:
    """Names that are final get past transformers' rules as numbers. This rule puts them back."""
    from transformers.core_model_loading import WeightRenaming

    class Restore(WeightRenaming):  # type: ignore[misc]
        def reverse_transform(self) -> Any:
            return self

        def rename_source_key(self, key: str) -> tuple[str, None]:
            number = re.search(r"nybl#(\d+)", key)
            return (names[int(number[1])] if number else key), None

    return Restore("nybl", "nybl")


def _widen(model: Any, state_dict: dict[str, Tensor]) -> None:
    matrices = take_matrices(model, state_dict)
    for name, layer in quantized_layers(model).items():
        for key in (f"{name}.{matrix}" for matrix in layer.layout.matrices):
            if key in matrices:
                values = matrices.pop(key).values(model.dtype)
                state_dict[key] = layer.layout.turn(values).contiguous()


def _encode(
    model: Any, options: dict[str, Any], rules: list[Any]
) -> tuple[dict[str, Any] | None, str | None]:
    """Changes `options`' state dict and `rules` to suit.

    It returns the `quantization_config`, and why transformers would misread the save, if it would.
    """
    if getattr(model.config, "quantization_config", None):
        raise Error("save_pretrained: the model has both nybl's and another library's quantisation")
    state_dict, is_original = options["state_dict"], options.get("save_original_format", True)
    matrices = take_matrices(model, state_dict)
    if not matrices:
        return None, None
    own_rules = rules_for_saving_quantized(model) if is_original else None
    style = choose_style(model, matrices)
    floats = in_floats(model, state_dict, rules if is_original else [])
    config = quantization_config(model, matrices, floats, style)
    if reason := misreading(model, matrices, own_rules, style):
        if options.get("push_to_hub"):  # It would upload config.json without the refusal.
            raise Error("save_pretrained: to upload this model, call model.push_to_hub instead")
        warnings.warn(
            f"save_pretrained: transformers would misread these files, as {reason}, so config.json "
            "makes it refuse them. nybl.from_pretrained loads them; pass dequantize=True to save "
            "floats for transformers.",
            stacklevel=3,
        )
    tensors = stored_tensors(model, matrices, own_rules, style)
    if is_original:
        rules.insert(0, _restoring(list(tensors)))
        tensors = {f"nybl#{index}": tensor for index, tensor in enumerate(tensors.values())}
    state_dict |= tensors
    return config, reason


def saving_layers(save: Callable[..., None]) -> Callable[..., None]:
    names = list(inspect.signature(save).parameters)[2:]

    @wraps(save)
    def save_pretrained(model: Any, save_directory: Any, *arguments: Any, **options: Any) -> None:
        if not any(isinstance(module, Layer) for module in model.modules()):
            return save(model, save_directory, *arguments, **options)
        options |= zip(names, arguments, strict=False)
        rules, quantization, reason = rules_for_saving(model), None, None
        as_floats = options.pop("dequantize", False)
        # With an adapter, transformers saves nothing else.
        if quantized_layers(model) and not getattr(model, "_hf_peft_config_loaded", False):
            given = options.get("state_dict")
            options["state_dict"] = model.state_dict() if given is None else dict(given)
            if as_floats:
                _widen(model, options["state_dict"])
            else:
                quantization, reason = _encode(model, options, rules)

        folder = Path(save_directory).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with (
            having(model, "_weight_conversions", rules),
            having(model.config, "quantization_config", quantization),
            # Written aside first, so that a failure leaves the old files whole.
            TemporaryDirectory(prefix=".saving-", dir=folder) as temporary,
        ):
            staged = Path(temporary) / folder.name  # `push_to_hub` takes the name.
            save(model, staged, **options)
            if reason and (staged / "config.json").exists():  # Only one rank writes it.
                add_refusal(staged / "config.json", reason)
            return _move_in(staged, folder)

    return save_pretrained
