import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from nybl import MXFP4, Error, FeedForward
from nybl._errors import bad_argument
from nybl.checkpoints._experts import Matrix, read_experts
from nybl.checkpoints._folder import read_quantization_config
from nybl.checkpoints._gpt_oss import read_gpt_oss_experts
from nybl.checkpoints._layouts import from_tensors
from nybl.checkpoints._mxfp4 import read_mxfp4
from nybl.checkpoints._store import Store
from nybl.checkpoints._stored import Settings


class Checkpoint:
    """A .safetensors or .gguf file, or a folder of shards, read to the CPU on demand.

    `quantization_config` takes the place of the one in the config.json beside the weights.
    """

    def __init__(
        self, path: str | os.PathLike[str], quantization_config: Settings | None = None
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise bad_argument("Checkpoint", "path", "a path", type(path))
        self.path = Path(os.path.expanduser(path))
        self._store = Store(self.path)
        self._given_config = quantization_config

    @cached_property
    def quantization_config(self) -> Settings | None:
        """How the weights were quantised, or None if nothing says."""
        return self._given_config or read_quantization_config(self._store.folder)

    def names(self) -> list[str]:
        """Every stored tensor."""
        return list(self._store.locations())

    def tensor(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        """One tensor that is not MXFP4, such as a bias. A given `shape` is checked."""
        return self._store.tensor(name, shape)

    def matrix(self, name: str, shape: Sequence[int] | None = None) -> Matrix:
        """One matrix in the format that it is stored in, by its name in the unquantised model.

        A given `shape`, which counts elements, is checked.
        """
        tensors = {key: self._store.tensor(full) for key, full in self._parts_of(name).items()}
        if not tensors:
            raise self._store.fault(name, "there is no such tensor")
        try:
            matrix = from_tensors(tensors, self.quantization_config)
        except Error as error:
            raise self._store.fault(name, str(error)) from None
        self._store.check_shape(name, matrix.shape, shape)
        return matrix

    def _parts_of(self, name: str) -> dict[str, str]:
        if name == "weight" or name.endswith(".weight"):
            module = name.removesuffix("weight")
            return {ending: module + ending for ending in self._store.endings(module)}
        # Stacked experts are one of several parameters of their module, such as "down_proj".
        parts = {"weight": name} if name in self._store.locations(name) else {}
        for ending in self._store.endings(f"{name}_"):
            parts[f"weight_{ending}" if ending.startswith("scale") else ending] = f"{name}_{ending}"
        return parts

    def experts(self, name: str, ids: Iterable[int] | None = None, **settings: Any) -> FeedForward:
        """The experts `name`.0, `name`.1 and so on, or those in `ids`, stacked into a layer.

        `settings` are FeedForward's, such as `activation`. They are not read from the checkpoint.
        """
        return read_experts(self._store, self.matrix, name, ids, settings)

    def mxfp4(self, name: str, shape: Sequence[int] | None = None) -> MXFP4:
        """One matrix, by its name without the suffix that marks codes or scales.

        A given `shape`, which counts elements, is checked.
        """
        return read_mxfp4(self._store, name, shape)

    def gpt_oss_experts(self, layer: int) -> FeedForward:
        """One layer's experts, under the original, Hugging Face or GGUF names.

        `limit` and `alpha` are those of the GGUF's metadata or of the config.json, if they say.
        """
        return read_gpt_oss_experts(self._store, layer)
