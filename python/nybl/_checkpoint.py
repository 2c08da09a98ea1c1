"""Reads MXFP4 weights as checkpoints store them, a tensor at a time."""

import json
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from nybl._C import Error
from nybl._checkpoint_files import GgufFile, SafetensorsFile
from nybl._operands import MXFP4, FeedForward

# What each writer appends to a matrix's name for its codes and for its scales.
_SUFFIXES = (
    (".blocks", ".scales"),  # gpt-oss, original
    ("_blocks", "_scales"),  # gpt-oss, Hugging Face
    ("_packed", "_scale"),  # compressed-tensors
    ("", "_scale"),  # Quark
)
_GPT_OSS_NAMES = (
    ("block.{}.mlp.", ("mlp1_weight", "mlp2_weight"), ("mlp1_bias", "mlp2_bias")),
    (
        "model.layers.{}.mlp.experts.",
        ("gate_up_proj", "down_proj"),
        ("gate_up_proj_bias", "down_proj_bias"),
    ),
)
_READERS: dict[str, type[GgufFile | SafetensorsFile]] = {
    ".safetensors": SafetensorsFile,
    ".gguf": GgufFile,
}
# What the readers raise for a damaged file.
_DAMAGE = (OSError, ValueError, IndexError, KeyError)


class Checkpoint:
    """A .safetensors or .gguf file, or a folder of shards, read to the CPU on demand."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._open_files: dict[Path, GgufFile | SafetensorsFile] = {}
        found = sorted(self.path.iterdir()) if self.path.is_dir() else [self.path]
        self._files = [file for file in found if file.suffix in _READERS and file.is_file()]
        if not self._files:
            raise Error(f"{self.path}: expected a .safetensors or .gguf file, or a folder of them")

    def names(self) -> list[str]:
        """Every stored tensor."""
        return list(self._locations(None))

    def tensor(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        """One tensor that is not MXFP4, such as a bias. A given `shape` is checked."""
        tensor = self._read(name)
        if not isinstance(tensor, Tensor):
            raise self._fault(name, "expected a plain tensor, got MXFP4")
        self._check_shape(name, tensor.shape, shape)
        return tensor

    def mxfp4(self, name: str, shape: Sequence[int] | None = None) -> MXFP4:
        """One matrix, by its name without the suffix that marks codes or scales.

        A given `shape`, which counts elements, is checked.
        """
        stored = self._locations(name)
        pairs = [(name + codes, name + scales) for codes, scales in _SUFFIXES]
        codes_name, scales_name = next((pair for pair in pairs if pair[0] in stored), pairs[-1])
        q = self._read(codes_name)
        if isinstance(q, Tensor):
            q = self._join(codes_name, q, scales_name)
        self._check_shape(codes_name, q.shape, shape)
        return q

    def gpt_oss_experts(self, layer: int) -> FeedForward:
        """One layer's experts, under the original, Hugging Face or GGUF names."""
        stored = self._locations(f"the experts of layer {layer}")
        if any(name.startswith("blk.") for name in stored):
            return self._gguf_experts(f"blk.{layer}.ffn_")
        original = any(name.startswith("block.") for name in stored)
        prefix, matrices, biases = _GPT_OSS_NAMES[0 if original else 1]
        prefix = prefix.format(layer)
        down, (experts, d, h) = self._down_projection(prefix + matrices[1])
        both = self.mxfp4(prefix + matrices[0], (experts, 2 * h, d))
        both_bias = self.tensor(prefix + biases[0], (experts, 2 * h))
        gate, up = (MXFP4(both.codes[:, row::2], both.scales[:, row::2]) for row in (0, 1))
        down_bias = self.tensor(prefix + biases[1], (experts, d))
        return _gpt_oss(gate, up, down, both_bias[:, 0::2], both_bias[:, 1::2], down_bias)

    def _gguf_experts(self, prefix: str) -> FeedForward:
        down, (experts, d, h) = self._down_projection(f"{prefix}down_exps.weight")
        gate, up = (self.mxfp4(f"{prefix}{p}_exps.weight", (experts, h, d)) for p in ("gate", "up"))
        sizes = {"gate": h, "up": h, "down": d}
        biases = (self.tensor(f"{prefix}{p}_exps.bias", (experts, n)) for p, n in sizes.items())
        return _gpt_oss(gate, up, down, *biases)

    def _down_projection(self, name: str) -> tuple[MXFP4, torch.Size]:
        down = self.mxfp4(name)
        if len(down.shape) != 3:
            raise self._fault(name, f"expected shape [E, D, H], got {list(down.shape)}")
        return down, down.shape

    def _join(self, codes_name: str, codes: Tensor, scales_name: str) -> MXFP4:
        if codes.element_size() != 1:
            raise self._fault(codes_name, f"expected MXFP4 codes, got {codes.dtype}")
        scales = self.tensor(scales_name)
        if codes_name.endswith("blocks"):
            self._check_shape(codes_name, codes.shape, (*scales.shape, 16))
            codes = codes.flatten(-2)
        try:
            return MXFP4(codes, scales)
        except Error as error:
            raise self._fault(codes_name, f"with {scales_name}: {error}") from None

    def _check_shape(self, name: str, shape: torch.Size, expected: Sequence[int] | None) -> None:
        if expected is not None and list(shape) != list(expected):
            raise self._fault(name, f"expected shape {list(expected)}, got {list(shape)}")

    def _fault(self, name: str, problem: str) -> Error:
        return Error(f"{self._locations(name).get(name, self.path)}: {name}: {problem}")

    def _read(self, name: str) -> Tensor | MXFP4:
        path = self._locations(name).get(name)
        if path is None:
            raise self._fault(name, "there is no such tensor")
        file = self._open(path, name)
        try:
            return file.read(name)
        except _DAMAGE as error:
            raise self._fault(name, str(error)) from error

    def _open(self, path: Path, wanted: str | None) -> GgufFile | SafetensorsFile:
        if path not in self._open_files:
            try:
                self._open_files[path] = _READERS[path.suffix](path)
            except _DAMAGE as error:
                place = f"{path}: {wanted}" if wanted else str(path)
                raise Error(
                    f"{place}: the file is missing, cut short or damaged ({error})"
                ) from error
        return self._open_files[path]

    def _locations(self, wanted: str | None) -> dict[str, Path]:
        """Each tensor's file. `wanted` is named in the error if a file cannot be opened."""
        if not self._index:
            found: dict[str, Path] = {}
            for path in self._files:
                for name in self._open(path, wanted).names():
                    if found.setdefault(name, path) != path:
                        raise Error(f"{path}: {name}: it is also in {found[name]}; name one file")
            self._index.update(found)
        return self._index

    @cached_property
    def _index(self) -> dict[str, Path]:
        path = self.path / "model.safetensors.index.json"
        if not path.is_file():
            return {}
        try:
            files = json.loads(path.read_text(encoding="utf-8"))["weight_map"]
            return {name: self.path / file for name, file in files.items()}
        except (*_DAMAGE, TypeError, AttributeError) as error:
            raise Error(f"{path}: expected a weight_map in JSON ({error!r})") from error


def _gpt_oss(gate: MXFP4, up: MXFP4, down: MXFP4, *biases: Tensor) -> FeedForward:
    gate_bias, up_bias, down_bias = biases
    return FeedForward(gate, up, down, gate_bias, up_bias, down_bias, 1.702, 7.0, 1.0)
