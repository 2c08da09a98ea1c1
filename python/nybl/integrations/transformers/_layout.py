"""Translates between a FeedForward and the named tensors of the module that it stands for."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nybl._C import Error
from nybl._operands import FeedForward, Quantized
from nybl.integrations.transformers._rows import Rows, move_rows
from nybl.integrations.transformers._schemes import Scheme, round_matrices
from nybl.integrations.transformers._tensors import Style, as_tensors, take_matrix

Weight = Tensor | Rows
"""A tensor lies as its module has it. Quantised rows are always [..., N, K]."""

MATRICES = ("gate", "up", "down")
BIASES = ("gate_bias", "up_bias", "down_bias")


def no_place_for(name: str) -> str:
    return (
        f"nybl's layer has no place for {name}; merge an adapter of this layer before the model is "
        "accelerated, or name the layer in `skip`"
    )


def _apply(function: Callable[..., Tensor], *weights: Any) -> Any:
    """For functions that only move whole rows."""
    if isinstance(weights[0], Rows):
        return move_rows(lambda parts: {"": function(*parts)}, weights)[""]
    return None if weights[0] is None else function(*weights)


def _halves_of(name: str) -> list[str]:
    """A state dict has these where gate and up have scales that no one matrix can have."""
    halves = [name.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj")]
    return [half for half in halves if half != name]


@dataclass(frozen=True)
class Layout:
    """Pickles of accelerated models hold one."""

    matrices: tuple[str, ...]
    """The parameters for gate, up and down. Gate and up may share one, and gate may be absent."""
    biases: tuple[str | None, ...]
    """One for each matrix."""
    gated: bool
    transposed: bool = False
    interleaved: bool = False
    """Whether the rows of gate and up alternate."""
    spare: int = 0
    """Experts at the end of the first matrix that are never used."""
    style: Style = "compressed-tensors"

    @property
    def names(self) -> list[str]:
        return [*self.matrices, *[name for name in self.biases if name is not None]]

    @property
    def fused(self) -> bool:
        return self.gated and len(self.matrices) == 2

    def turn(self, matrix: Any) -> Any:
        """From the module's order to [..., N, K], or back."""
        return matrix.mT if self.transposed and isinstance(matrix, Tensor) else matrix

    def split_matrices(self, weights: Mapping[str, Weight]) -> dict[str, Any]:
        """Those of FeedForward's matrices that the layer has."""
        matrices = [self.turn(weights[name]) for name in self.matrices]
        if self.spare:
            matrices[0] = _apply(lambda matrix: matrix[: -self.spare], matrices[0])
        parts = zip(MATRICES, self._split(matrices, -2), strict=True)
        return {
            role: part.matrix() if isinstance(part, Rows) else part
            for role, part in parts
            if part is not None
        }

    def operands(self, weights: Mapping[str, Weight]) -> dict[str, Any]:
        """FeedForward's matrices and biases, as views."""
        biases = self._split([None if name is None else weights[name] for name in self.biases], -1)
        others = {name: biases[index] for index, name in enumerate(BIASES)}
        return {"gate": None, **self.split_matrices(weights), **others}

    def weights(self, ffn: FeedForward) -> dict[str, Weight]:
        """The reverse of `operands`, for an `ffn` that is not packed."""
        matrices = [getattr(ffn, name) for name in MATRICES]
        matrices = self._join([Rows.of(m) if isinstance(m, Quantized) else m for m in matrices], -2)
        if self.spare:
            padding = (0, 0, 0, 0, 0, self.spare)
            matrices[0] = _apply(lambda m: torch.nn.functional.pad(m, padding), matrices[0])
        biases = self._join([getattr(ffn, name) for name in BIASES], -1)
        values = [*map(self.turn, matrices), *(bias for bias in biases if bias is not None)]
        return dict(zip(self.names, values, strict=True))

    def state_dict(self, ffn: FeedForward) -> dict[str, Tensor]:
        tensors = {}
        for name, weight in self.weights(ffn).items():
            if isinstance(weight, Tensor):
                tensors[name] = weight.contiguous()
                continue
            try:
                matrices = {name: weight.matrix()}
            except Error:
                halves = (half.matrix() for half in self._split([weight, None], -2)[:2])
                matrices = dict(zip(_halves_of(name), halves, strict=True))
            for key, matrix in matrices.items():
                tensors |= as_tensors(key, matrix, self.style)
        return tensors

    def missing(self, keys: Collection[str]) -> list[str]:
        stems = {key.removesuffix("_packed").removesuffix("_blocks") for key in keys}
        return [name for name in self.names if not stems & {name, *_halves_of(name)}]

    def take(self, tensors: dict[str, Tensor], first: Scheme, down: Scheme) -> dict[str, Weight]:
        """The reverse of `state_dict`, for whatever `tensors` has. It removes what it reads."""

        def take_one(name: str, scheme: Scheme) -> Weight | None:
            matrix = take_matrix(name, tensors, scheme)
            return Rows.of(matrix) if isinstance(matrix, Quantized) else matrix

        found: dict[str, Weight] = {n: tensors.pop(n) for n in self.biases if n and n in tensors}
        for name in self.matrices:
            weight = take_one(name, down if name == self.matrices[-1] else first)
            if weight is None and (halves := [take_one(half, first) for half in _halves_of(name)]):
                if all(isinstance(half, Rows) for half in halves):
                    weight = self._join([*halves, None], -2)[0]
                elif any(half is not None for half in halves):
                    raise Error(f"expected {name}, or both of its halves quantised")
            if weight is not None:
                found[name] = weight
        return found

    def update(self, ffn: FeedForward, state_dict: Mapping[str, Tensor]) -> FeedForward:
        """`ffn` with the tensors of `state_dict`, each converted to the format that it replaces."""
        olds = {role: q for role in MATRICES if isinstance(q := getattr(ffn, role), Quantized)}
        schemes = {role: Scheme.of(q) for role, q in olds.items()}
        weights, rest = self.weights(ffn), dict(state_dict)
        given = self.take(rest, *(schemes.get(role, Scheme("mxfp4")) for role in ("up", "down")))
        for name in rest:  # Even without `strict`, which is how peft loads an adapter.
            raise Error(no_place_for(name))
        for name, new in given.items():
            weights[name] = self._like(name, weights[name], new.to(ffn.down.device))
        operands = self.operands(weights)
        floats = {role: operands[role] for role in olds if isinstance(operands[role], Tensor)}
        return replace(ffn, **operands | round_matrices(floats, schemes))

    def _like(self, name: str, old: Weight, new: Weight) -> Weight:
        """Floats for a quantised matrix are left for the caller to round."""
        expected, got = (
            self.turn(w).shape if name in self.matrices else w.shape for w in (old, new)
        )
        if got != expected:
            raise Error(f"{name}: expected shape {list(expected)}, got {list(got)}")
        if isinstance(old, Tensor):
            values = new if isinstance(new, Tensor) else self.turn(new.values(old.dtype))
            return values.to(old.dtype)
        if isinstance(new, Rows) and new.scheme != old.scheme:
            raise Error(
                f"{name}: expected floats or {old.scheme}, got {new.scheme}, which would be "
                "quantised twice"
            )
        return new

    def _split(self, parts: list[Any], dim: int) -> list[Any]:
        if not self.fused:
            return parts if self.gated else [None, *parts]
        both, down = parts

        def half(index: int) -> Any:
            if self.interleaved:
                return _apply(lambda t: torch.unflatten(t, dim, (-1, 2)).select(dim, index), both)
            return _apply(lambda t: t.chunk(2, dim)[index], both)

        return [half(0), half(1), down]

    def _join(self, parts: list[Any], dim: int) -> list[Any]:
        if not self.fused:
            return parts if self.gated else parts[1:]
        gate, up, down = parts
        if self.interleaved:
            return [_apply(lambda *t: torch.stack(t, dim).flatten(dim - 1, dim), gate, up), down]
        return [_apply(lambda *t: torch.cat(t, dim), gate, up), down]
