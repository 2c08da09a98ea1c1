import os
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from nybl import MXFP4, FeedForward
from nybl._errors import bad_argument
from nybl.checkpoints._gpt_oss import read_gpt_oss_experts
from nybl.checkpoints._mxfp4 import read_mxfp4
from nybl.checkpoints._store import Store


class Checkpoint:
    """A .safetensors or .gguf file, or a folder of shards, read to the CPU on demand."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise bad_argument("Checkpoint", "path", "a path", type(path))
        self.path = Path(os.path.expanduser(path))
        self._store = Store(self.path)

    def names(self) -> list[str]:
        """Every stored tensor."""
        return list(self._store.locations())

    def tensor(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        """One tensor that is not MXFP4, such as a bias. A given `shape` is checked."""
        return self._store.tensor(name, shape)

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
