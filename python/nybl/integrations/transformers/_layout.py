"""Translates between a FeedForward and the named tensors of the module that it stands for."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nybl._C import Error
from nybl._formats import dequantize, quantize
from nybl._operands import MXFP4, FeedForward

Weight = Tensor | MXFP4
"""A tensor lies as its module has it. MXFP4 is always [..., N, K]."""

MATRICES = ("gate", "up", "down")
BIASES = ("gate_bias", "up_bias", "down_bias")
SCALES_OF = {"_packed": "_scale", "_blocks": "_scales"}
"""What compressed-tensors and gpt-oss append to a matrix's name, for its codes and its scales."""


def stored_mxfp4(codes: Tensor, scales: Tensor, codes_name: str) -> MXFP4:
    if codes_name.endswith("_blocks"):  # Each block's codes have a dimension of their own.
        codes = codes.flatten(-2)
    # transformers drops a dimension of size 1 when it saves experts one by one.
    return MXFP4(codes, scales[..., None] if scales.ndim < codes.ndim else scales)


def no_place_for(name: str) -> str:
    return (
        f"nybl's layer has no place for {name}; merge an adapter of this layer before the model is "
        "accelerated, or name the layer in `skip`"
    )


def _apply(function: Callable[..., Tensor], *weights: Any) -> Any:
    """For functions that only move whole rows."""
    if isinstance(weights[0], MXFP4):
        codes, scales = [w.codes for w in weights], [w.scales for w in weights]
        return MXFP4(function(*codes), function(*scales))
    return None if weights[0] is None else function(*weights)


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
    codes_suffix: str = "_packed"

    @property
    def names(self) -> list[str]:
        return [*self.matrices, *[name for name in self.biases if name is not None]]

    @property
    def fused(self) -> bool:
        return self.gated and len(self.matrices) == 2

    def turn(self, matrix: Any) -> Any:
        """From the module's order to [..., N, K], or back."""
        return matrix.mT if self.transposed and isinstance(matrix, Tensor) else matrix

    def operands(self, weights: Mapping[str, Weight]) -> dict[str, Any]:
        """FeedForward's matrices and biases, as views."""
        matrices = [self.turn(weights[name]) for name in self.matrices]
        if self.spare:
            matrices[0] = _apply(lambda matrix: matrix[: -self.spare], matrices[0])
        biases = [None if name is None else weights[name] for name in self.biases]
        parts = self._split(matrices, -2) + self._split(biases, -1)
        return {name: parts[index] for index, name in enumerate(MATRICES + BIASES)}

    def weights(self, ffn: FeedForward) -> dict[str, Weight]:
        """The reverse of `operands`, for an `ffn` that is not packed."""
        matrices = self._join([getattr(ffn, name) for name in MATRICES], -2)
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
            codes = weight.codes
            if self.codes_suffix == "_blocks":
                codes = codes.unflatten(-1, (-1, 16))
            tensors[name + self.codes_suffix] = codes
            tensors[name + SCALES_OF[self.codes_suffix]] = weight.scales
        return tensors

    def missing(self, keys: Collection[str]) -> list[str]:
        return [n for n in self.names if n not in keys and n + self.codes_suffix not in keys]

    def update(self, ffn: FeedForward, state_dict: Mapping[str, Tensor]) -> FeedForward:
        """`ffn` with the tensors of `state_dict`, each converted to the format that it replaces."""
        weights, rest = self.weights(ffn), dict(state_dict)
        for name, old in weights.items():
            codes, scales = name + self.codes_suffix, name + SCALES_OF[self.codes_suffix]
            if codes in rest and scales in rest:
                new = stored_mxfp4(rest.pop(codes), rest.pop(scales), codes)
                weights[name] = self._like(name, old, new.to(old.device))
            elif name in rest:
                weights[name] = self._like(name, old, rest.pop(name).to(old.device))
        for name in rest:  # Even without `strict`, which is how peft loads an adapter.
            raise Error(no_place_for(name))
        return replace(ffn, **self.operands(weights))

    def _like(self, name: str, old: Weight, new: Any) -> Weight:
        if isinstance(old, Tensor):
            new = new if isinstance(new, Tensor) else self.turn(dequantize(new))
            new = new.to(old.dtype)
        elif isinstance(new, Tensor):
            new = quantize(self.turn(new))
        if new.shape != old.shape:
            raise Error(f"{name}: expected shape {list(old.shape)}, got {list(new.shape)}")
        return new  # type: ignore[no-any-return]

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
