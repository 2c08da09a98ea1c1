"""The safetensors container. The file is mapped, and damage is a ValueError."""

from pathlib import Path

from torch import Tensor


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        from safetensors import SafetensorError, safe_open

        try:
            self._file = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise ValueError(error) from error
        self._path = path
        self._names: dict[str, None] = dict.fromkeys(self._file.keys())

    def names(self) -> list[str]:
        return list(self._names)

    def shards(self) -> list[Path]:
        """Only an index knows of others."""
        return [self._path]

    def read(self, name: str) -> Tensor:
        from safetensors import SafetensorError

        if name not in self._names:
            raise ValueError("the index names this file, but there is no such tensor in it")
        try:
            tensor: Tensor = self._file.get_tensor(name)
        except SafetensorError as error:  # A type that torch lacks.
            raise ValueError(error) from error
        return tensor
