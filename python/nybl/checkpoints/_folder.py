"""Which of a folder's files make up a save, and the JSON files that describe it."""

import json
from pathlib import Path
from typing import Any

from nybl import Error

INDEX = ".safetensors.index.json"
WEIGHTS_ENTRY = "transformers_weights"
"""In config.json. transformers takes it for a file's name, and quotes a bad one in its error."""
REFUSAL = "Load this with nybl.from_pretrained. transformers would misread it, as "
"""Starts that entry in such a save. The engines pass over it."""
_SUFFIXES = (".safetensors", ".gguf")


def find_files(path: Path) -> list[Path]:
    """One index, or else the files of tensors."""
    if not path.is_dir():
        files = [path] if path.name.endswith((*_SUFFIXES, INDEX)) and path.is_file() else []
    elif chosen := _chosen_by_transformers(path):
        return find_files(chosen)
    else:
        # macOS keeps a file's attributes in "._" and its name, on disks and in archives of others.
        found = (file for file in path.iterdir() if not file.name.startswith("._"))
        files = sorted(file for file in found if file.suffix in _SUFFIXES and not file.is_dir())
    if not files:
        raise Error(f"{path}: expected a .safetensors or .gguf file, or a folder of them")
    return files


def is_refusal(entry: object) -> bool:
    return str(entry).startswith(REFUSAL)


def _chosen_by_transformers(folder: Path) -> Path | None:
    """Saving over an older save can leave both, so the order decides which weights are read."""
    named = read_config(folder).get(WEIGHTS_ENTRY)
    if named and not is_refusal(named):
        if not str(named).endswith((".safetensors", INDEX)):
            raise Error(f"{folder / 'config.json'}: expected safetensors weights, got {named}")
        return folder / str(named)
    usual = (folder / "model.safetensors", folder / f"model{INDEX}")
    return next((file for file in usual if file.is_file()), None)


def read_index(path: Path) -> dict[str, Path]:
    """Each tensor's file."""
    files = _read_json(path).get("weight_map")
    if not isinstance(files, dict):
        raise Error(f"{path}: expected a weight_map, got {files}")
    return {name: path.parent / str(file) for name, file in files.items()}


def read_config(folder: Path) -> dict[str, Any]:
    """Empty if there is no config.json."""
    path = folder / "config.json"
    return _read_json(path) if path.is_file() else {}


def read_quantization_config(folder: Path) -> dict[str, Any] | None:
    """From config.json, or else from the file that an early release of its writer kept it in."""
    config = read_config(folder)
    for model in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            found = model.get(key) if isinstance(model, dict) else None
            if isinstance(found, dict) and "quant_method" in found:
                return found
    if (path := folder / "hf_quant_config.json").is_file():
        return {"quant_method": "modelopt", **_read_json(path).get("quantization", {})}
    if (path := folder / "quantize_config.json").is_file():
        return {"quant_method": "gptq", **_read_json(path)}
    if (path := folder / "quant_config.json").is_file():
        found = _read_json(path)
        renamed = {"bits": found.get("w_bit"), "group_size": found.get("q_group_size")}
        return {"quant_method": "awq", **renamed, **found}
    return None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Error(f"{path}: expected JSON ({error})") from error
    if not isinstance(content, dict):
        raise Error(f"{path}: expected a JSON object, got {type(content).__name__}")
    return content
