"""The tensors of a save by name, whatever their container. An error names file and tensor."""

from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from nybl import MXFP4, Error
from nybl.checkpoints._folder import INDEX, find_files, read_index
from nybl.checkpoints._gguf import GgufFile
from nybl.checkpoints._safetensors import SafetensorsFile

# What the containers' libraries raise for a damaged file.
_DAMAGE = (OSError, ValueError, IndexError, KeyError)


class Store:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.folder = path if path.is_dir() else path.parent
        self._files = find_files(path)
        self._open_files: dict[Path, GgufFile | SafetensorsFile] = {}
        self._locations: dict[str, Path] | None = None
        self._sorted_names: list[str] | None = None

    def locations(self, wanted: str | None = None) -> dict[str, Path]:
        """Each tensor's file. `wanted` is named in the error if a file cannot be opened."""
        if self._locations is None:
            indexed = self._files[0].name.endswith(INDEX)
            self._locations = read_index(self._files[0]) if indexed else self._scan(wanted)
        return self._locations

    def endings(self, prefix: str) -> list[str]:
        """The rest of each name that starts with `prefix`. A model may have 100,000 names."""
        if self._sorted_names is None:
            self._sorted_names = sorted(self.locations(prefix))
        names = self._sorted_names
        first, last = bisect_left(names, prefix), bisect_left(names, prefix + "\U0010ffff")
        return [name.removeprefix(prefix) for name in names[first:last]]

    def read(self, name: str) -> Tensor | MXFP4:
        path = self.locations(name).get(name)
        if path is None:
            raise self.fault(name, "there is no such tensor")
        file = self._open(path, name)
        try:
            return file.read(name)
        except _DAMAGE as error:
            raise self.fault(name, str(error)) from error

    def tensor(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        tensor = self.read(name)
        if not isinstance(tensor, Tensor):
            raise self.fault(name, "expected a plain tensor, got MXFP4")
        self.check_shape(name, tensor.shape, shape)
        return tensor

    def gguf_metadata(self, key: str) -> Any:
        """None if no GGUF file has the key. Of a split one, only the first shard has them all."""
        self.locations()
        files = (file for file in self._open_files.values() if isinstance(file, GgufFile))
        return next((value for file in files if (value := file.metadata(key)) is not None), None)

    def check_shape(self, name: str, shape: Sequence[int], expected: Sequence[int] | None) -> None:
        if expected is not None and list(shape) != list(expected):
            raise self.fault(name, f"expected shape {list(expected)}, got {list(shape)}")

    def fault(self, name: str, problem: str) -> Error:
        return Error(f"{self.locations(name).get(name, self._path)}: {name}: {problem}")

    def _scan(self, wanted: str | None) -> dict[str, Path]:
        found: dict[str, Path] = {}
        shards = {shard for file in self._files for shard in self._open(file, wanted).shards()}
        for path in sorted(shards):
            for name in self._open(path, wanted).names():
                if found.setdefault(name, path) != path:
                    raise Error(f"{path}: {name}: it is also in {found[name]}; name one file")
        return found

    def _open(self, path: Path, wanted: str | None) -> GgufFile | SafetensorsFile:
        if path not in self._open_files:
            container = GgufFile if path.suffix == ".gguf" else SafetensorsFile
            try:
                self._open_files[path] = container(path)
            except _DAMAGE as error:
                place = f"{path}: {wanted}" if wanted else str(path)
                raise Error(
                    f"{place}: the file is missing, cut short or damaged ({error})"
                ) from error
        return self._open_files[path]
