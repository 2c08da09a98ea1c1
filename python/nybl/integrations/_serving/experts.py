"""An engine's expert parameters as a `FeedForward`, held once and at fixed addresses."""

from itertools import accumulate, chain, repeat
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import nybl
from nybl.integrations._serving.choice import Activation, chosen_precision
from nybl.integrations._serving.shard import Shard

_ALIGNMENT = 512  # As torch's CUDA allocator aligns a tensor.
_BIASES = ("w13_bias", "w2_bias"), ("w13_weight_bias", "w2_weight_bias")  # vLLM's and SGLang's.


class Experts:
    """16-bit experts, read where the engine loaded them: Hopper gains nothing from packing them."""

    ffn: nybl.FeedForward

    def __init__(self, shard: Shard, activation: Activation, batch_invariant: bool) -> None:
        self.shard = shard
        self.names = tuple(shard.parameters)
        self.activation = activation
        self.precision = chosen_precision(shard.layout.asks_for_fp8)
        self.batch_invariant = batch_invariant

    def adopt(self, layer: Module) -> None:
        """Follows the creation of the layer's parameters."""

    def start_loading(self, layer: Module) -> None:
        """Makes the parameters hold the present weights as a checkpoint has them."""

    def finish_loading(self, layer: Module) -> None:
        """Follows the first load and every reload."""
        # A reload may stage its weights elsewhere, but ends with them in the first load's memory.
        if not hasattr(self, "ffn"):
            self.ffn = self._feed_forward(layer, self.shard.operands(_data(layer, self.names)))

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, **keywords: Any) -> Tensor:
        return nybl.moe(
            x,
            self.ffn,
            ids,
            weights,
            precision=self.precision,
            batch_invariant=self.batch_invariant,
            **keywords,
        )

    def _feed_forward(self, layer: Module, matrices: dict[str, Any]) -> nybl.FeedForward:
        parts: dict[str, Any] = {"gate": None, **matrices, "activation": self.activation.kind}
        for names in _BIASES:
            if hasattr(layer, names[0]):
                gate_up, down = _data(layer, names)
                biases = self.shard.split(gate_up) | {"down": down}
                parts |= {f"{name}_bias": bias for name, bias in biases.items()}
        return nybl.FeedForward(**parts, **self.activation.constants)


class PackedExperts(Experts):
    """Quantised experts, packed over the bytes that they were loaded into.

    Codes and scales are views of one buffer, which takes either their plain or their packed form.
    So an engine can write new weights in place, and CUDA graphs stay valid. While the weights are
    packed, the first parameters are the packed matrices, as [experts, bytes], and the others are
    empty. The engines' load balancers then move whole experts as they move any others.
    """

    def adopt(self, layer: Module) -> None:
        plain = _data(layer, self.names)
        matrices = self.shard.operands(plain)
        experts = len(plain[0])
        packed_sizes = [nybl.packed_size(matrix) for matrix in matrices.values()]
        plain_sizes = [tensor.nbytes for tensor in plain]
        size = max(sum(map(_aligned, sizes)) for sizes in (packed_sizes, plain_sizes))
        self._buffer = plain[0].new_empty(size, dtype=torch.uint8)
        self._packed = {
            name: part.view(experts, len(part) // experts)
            for name, part in zip(matrices, self._parts(packed_sizes), strict=True)
        }
        self._plain = [
            part.view(tensor.dtype).view(tensor.shape).copy_(tensor)
            for part, tensor in zip(self._parts(plain_sizes), plain, strict=True)
        ]
        self._show(layer, self._plain)

    def start_loading(self, layer: Module) -> None:
        if not self._is_packed(layer):
            return
        # An update may bring only some of the weights. All are read before any is overwritten.
        unpacked = {name: nybl.unpack(getattr(self.ffn, name)) for name in self._packed}
        self.shard.write(unpacked, self._plain)
        self._show(layer, self._plain)

    def finish_loading(self, layer: Module) -> None:
        if self._is_packed(layer):
            return
        plain = _data(layer, self.names)
        if plain[0].data_ptr() == self._plain[0].data_ptr():
            plain = [tensor.clone() for tensor in plain]
        packed = {
            name: nybl.pack(matrix, out=self._packed[name])
            for name, matrix in self.shard.operands(plain).items()
        }
        if not hasattr(self, "ffn"):
            self.ffn = self._feed_forward(layer, packed)
        self._show(layer, list(self._packed.values()))

    def _is_packed(self, layer: Module) -> bool:
        return layer.get_parameter(self.names[0]).ndim == 2

    def _parts(self, sizes: list[int]) -> list[Tensor]:
        starts = accumulate(map(_aligned, sizes), initial=0)
        return [self._buffer.narrow(0, *place) for place in zip(starts, sizes, strict=False)]

    def _show(self, layer: Module, tensors: list[Tensor]) -> None:
        for name, tensor in zip(self.names, chain(tensors, repeat(self._buffer[:0])), strict=False):
            layer.get_parameter(name).data = tensor


def experts_for(shard: Shard, activation: Activation, batch_invariant: bool) -> Experts:
    return (PackedExperts if shard.layout.operand else Experts)(shard, activation, batch_invariant)


def _data(layer: Module, names: tuple[str, ...]) -> list[Tensor]:
    return [layer.get_parameter(name).data for name in names]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
