"""Finds a checkpoint's quantised matrices, and reads them as the model's parameters.

transformers' rules say which stored matrices make up a parameter. They are made for one tensor of
floats, so nybl applies them itself: to decoded values, or to each part of the quantised rows.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key, rename_source_key

from nybl._C import Error
from nybl._operands import Quantized
from nybl._scaled import FP8
from nybl.checkpoints import Checkpoint
from nybl.integrations.transformers._conversions import (
    for_quantized,
    rules_for_linear_experts,
    steps_of,
)
from nybl.integrations.transformers._tensors import SUFFIXES, as_matrix

_SUFFIXES = (*SUFFIXES, "_scale_inv", "_scale_2", "_g_idx")
# What lies beside a Linear's `weight`, or in its place. Activations are never quantised.
_NEIGHBOURS = (
    *("scale", "scales", "qweight", "qzeros", "g_idx", "pre_quant_scale"),
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale"),
)


def _matrix_name(key: str, tensor: Tensor) -> str | None:
    """If the tensor has a matrix's codes. Scales in one byte pass for codes, and find no place."""
    if key.endswith(("_packed", "_blocks")):
        return key[:-7]
    if key.endswith(".qweight"):
        return key.removesuffix("qweight") + "weight"
    is_bytes = tensor.ndim > 1 and tensor.element_size() == 1 and tensor.dtype != torch.bool
    return key if is_bytes and "scale" not in key.rpartition(".")[2] else None


def _by_rows(q: FP8) -> FP8:
    """One scale for all becomes one for each row, so that matrices can be joined."""
    if q.scales.shape[-2:] != (1, 1) or q.block == (128, 128):
        return q
    return FP8(q.values, q.scales.expand(*q.shape[:-1], 1), (1, q.shape[-1]))


@dataclass
class Source:
    """The stored matrices that one rule, or none, turns into parameters."""

    rule: Any
    targets: list[str]
    matrices: list[tuple[str, str]] = field(default_factory=list)
    """The name of each, and the rule's pattern for it."""

    def convert(self, model: Any, tensors: list[Tensor]) -> dict[str, Tensor]:
        """`tensors` stand for the matrices."""
        if self.rule is None:
            return {self.targets[0]: tensors[0]}
        rule = copy.deepcopy(self.rule)
        for (name, pattern), tensor in zip(self.matrices, tensors, strict=True):
            rule.add_tensor(self.targets[0], name, pattern, tensor)
        try:
            results = rule.convert(self.targets[0], model=model, config=model.config)
        except RuntimeError as error:
            raise Error(f"its stored matrices do not fit together: {error}") from error
        return {name: t[0] if isinstance(t, list) else t for name, t in results.items()}


class StoredMatrices:
    def __init__(self, files: list[str], config: Mapping[str, Any] | None) -> None:
        opened = [Checkpoint(file) for file in files if str(file).endswith(".safetensors")]
        if config and not opened:
            raise Error("from_pretrained: expected a quantised model in .safetensors files")
        self._files = {key: file for file in opened for key in file.names()}
        names = (_matrix_name(key, file.tensor(key)) for key, file in self._files.items())
        self._keys = {name: self._keys_of(name) for name in names if name is not None}
        self.config = config or (opened[0].quantization_config if self._keys else None) or {}
        self.sources: dict[str, Source] = {}
        """By the name of their first parameter."""
        self.claimed: dict[str, str] = {}
        """For each tensor of those, as transformers has renamed it, the same name."""

    def _keys_of(self, name: str) -> dict[str, str]:
        """A matrix's tensors, by what they would be called in a Linear."""
        keys = {f"weight{suffix}": name + suffix for suffix in _SUFFIXES}
        if name.endswith(".weight"):
            keys |= {part: name.removesuffix("weight") + part for part in _NEIGHBOURS}
        return {part: key for part, key in keys.items() if key in self._files}

    def has(self, part: str) -> bool:
        return any(part in keys for keys in self._keys.values())

    def nbytes(self, target: str) -> float | None:
        """None if the parameter is stored as floats."""
        source = next((each for each in self.sources.values() if target in each.targets), None)
        if source is None:
            return None
        keys = (key for name, _ in source.matrices for key in self._keys[name].values())
        return sum(self._files[key].tensor(key).nbytes for key in keys) / len(source.targets)

    def place(self, model: Any, rules: list[Any]) -> None:
        """Fills `sources` and `claimed`."""
        if not self._keys:
            return
        expected, prefix = model.state_dict(), model.base_model_prefix
        renamings = [rule for rule in rules if not steps_of(rule)]
        own = [rule for rule in for_quantized(rules) if steps_of(rule)]
        linear = rules_for_linear_experts()

        def find(name: str) -> tuple[str, str, Any]:
            renamed, _ = rename_source_key(name, renamings, [])
            for rule in (*own, *linear, None):
                converters = [rule] if rule else []
                target, pattern = rename_source_key(renamed, [], converters, prefix, expected)
                if target in expected and (pattern or rule is None):
                    owner = model.get_submodule(target.rpartition(".")[0])
                    if rule not in linear or getattr(owner, "is_concatenated", True):
                        return target, pattern or "", rule
            return rename_source_key(name, [], [], prefix, expected)[0], "", None

        quantized = {key for keys in self._keys.values() for key in keys.values()}
        for name in sorted(self._keys, key=dot_natural_key):
            target, pattern, rule = find(name)
            if target in expected and not expected[target].is_floating_point():
                continue  # A table of the model's own.
            if target in expected:
                source = self.sources.setdefault(target, Source(rule, _targets(target, rule)))
                if source.matrices and (rule is None or rule is not source.rule):
                    raise Error(f"from_pretrained: {name}: {target} is stored twice")
                source.matrices.append((name, pattern))
            # Also one that has no place, or another rule might take its codes for values.
            for key in self._keys[name].values():
                self.claimed[rename_source_key(key, renamings, [])[0]] = target
        for key in self._files.keys() - quantized:
            if (target := find(key)[0]) in self.sources:
                raise Error(f"from_pretrained: {key} has floats, and the rest of {target} has not")

    def read(self, name: str, device: Any) -> Quantized:
        tensors = {part: self._files[key].tensor(key) for part, key in self._keys[name].items()}
        q = as_matrix(name, tensors, self.config)
        assert isinstance(q, Quantized)
        return (_by_rows(q) if isinstance(q, FP8) else q).to(device)


def _targets(first: str, rule: Any) -> list[str]:
    patterns = rule.target_patterns if rule else [first]
    return [first.replace(patterns[0], pattern) for pattern in patterns]
