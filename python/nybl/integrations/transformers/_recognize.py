"""Finds a model's feed-forward layers, and the recipe by which nybl computes each.

Whatever is not recognised raises Error with a reason that completes "it was left alone, as ...".
"""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import nn

from nybl._C import Error
from nybl._layers import Experts, ExpertsAndIdentity, Layer, StackedExperts, SwiGLU
from nybl._operands import FeedForward
from nybl.integrations.transformers._layout import Layout, Weight
from nybl.integrations.transformers._probe import find_activation
from nybl.integrations.transformers._tensors import Style

# A dense block's Linears, down last, and whether it has a gate.
_PROJECTIONS = {
    ("gate_proj", "up_proj", "down_proj"): True,
    ("gate_up_proj", "down_proj"): True,
    ("w1", "w3", "w2"): True,
    ("input_linear", "output_linear"): True,
    ("up_proj", "down_proj"): False,
}
_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
# What models call their feed-forward layers, so that those of other kinds can be reported.
_LAYER_NAME = re.compile(r"(^|_)(mlp|expert|ffn|feed_forward|intermediate)(s|_\d+)?$")
_LAYER_CLASS = re.compile(r"(MLP|Mlp|FFN?|FeedForward|FeedForwardNetwork|Experts?|Mo[Ee])\d*$")


@dataclass(frozen=True)
class Recipe:
    layer: type[Layer]
    layout: Layout
    argument_names: tuple[str, ...]
    activation: dict[str, Any]
    """FeedForward's keywords."""

    def feed_forward(self, weights: Mapping[str, Weight]) -> FeedForward:
        return FeedForward(**self.layout.operands(weights), **self.activation)


def _projections(module: nn.Module) -> tuple[str, ...]:
    children = {name for name, child in module._modules.items() if child is not None}
    return next((names for names in _PROJECTIONS if children >= set(names)), ())


def is_experts(module: nn.Module) -> bool:
    ranks = {name: p.ndim for name, p in module._parameters.items() if p is not None}
    return ranks.get("down_proj") == ranks.get("gate_up_proj", ranks.get("up_proj")) == 3


def is_known(module: nn.Module) -> bool:
    return isinstance(module, Layer) or bool(_projections(module)) or is_experts(module)


def find_layers(module: nn.Module, name: str = "") -> list[str]:
    """The innermost feed-forward layers, of any kind, under each name that they have."""
    prefix = name and f"{name}."
    children = {key: child for key, child in module._modules.items() if child is not None}
    found = [layer for key, child in children.items() for layer in find_layers(child, prefix + key)]
    if name and is_known(module):
        return [name, *found]
    if found:
        return found
    if _LAYER_NAME.search(name.rpartition(".")[2]) or _LAYER_CLASS.search(type(module).__name__):
        has_matrix = any(t.ndim > 1 for t in chain(module.parameters(), module.buffers()))
        return [name] if has_matrix and name else []
    return [prefix + key for key in ("fc1", "fc2") if key in children]  # Inline, as in OPT.


def _dense_layout(module: nn.Module, names: tuple[str, ...]) -> Layout:
    for name in names:
        if (kind := type(getattr(module, name))) is not nn.Linear:
            raise Error(
                f"its {name} is a {kind.__module__}.{kind.__name__} and not a plain Linear; "
                "merge an adapter, or dequantise the model, first"
            )
    biases = [None if getattr(module, name).bias is None else f"{name}.bias" for name in names]
    return Layout(tuple(f"{name}.weight" for name in names), tuple(biases), _PROJECTIONS[names])


def experts_layout(module: Any) -> Layout:
    gated = hasattr(module, "gate_up_proj")
    names = ("gate_up_proj" if gated else "up_proj", "down_proj")
    first, down = (getattr(module, name).shape for name in names)
    transposed = getattr(module, "is_transposed", gated and first[1:] == (down[2], 2 * down[1]))
    interleaved = not getattr(module, "is_concatenated", True)
    biases = [f"{name}_bias" if hasattr(module, f"{name}_bias") else None for name in names]
    is_gpt_oss = type(module).__name__ == "GptOssExperts" and down[1] % 32 == down[2] % 32 == 0
    style: Style = "gpt-oss" if is_gpt_oss else "compressed-tensors"
    return Layout(names, tuple(biases), gated, transposed, interleaved, first[0] - down[0], style)


def _check_nothing_else(module: nn.Module, layout: Layout) -> None:
    tensors = chain(module.named_parameters(remove_duplicate=False), module.named_buffers())
    for name, _ in tensors:
        if name not in layout.names:
            raise Error(f"it has a tensor {name} besides its projections, which nybl would ignore")
    for name, value in vars(module).items():
        if name.startswith(("has_", "is_")) and name not in _FLAGS and value is True:
            raise Error(f"it sets {name}, which nybl would ignore")


def recognize(module: nn.Module) -> Recipe:
    """Reads only the shapes of the weights, so they need not be loaded."""
    if isinstance(module, Layer):
        raise Error("it is already nybl's")
    layers: dict[int, type[Layer]]  # By the number of their arguments.
    if projections := _projections(module):
        layout, layers = _dense_layout(module, projections), {1: SwiGLU}
    elif is_experts(module):
        layout = experts_layout(module)
        layers = {1: StackedExperts, 3: ExpertsAndIdentity if layout.spare else Experts}
    else:
        raise Error(
            f"{type(module).__name__} is neither a dense block nor experts in a form that nybl "
            "knows; docs/models.md lists the forms"
        )
    _check_nothing_else(module, layout)
    _, *arguments = inspect.signature(type(module).forward).parameters.values()
    if len(arguments) not in layers or any(a.kind != a.POSITIONAL_OR_KEYWORD for a in arguments):
        raise Error(
            f"it takes arguments that nybl's layer does not: {', '.join(map(str, arguments))}"
        )
    layer = layers[len(arguments)]
    activation = find_activation(module, layout, layer)
    return Recipe(layer, layout, tuple(argument.name for argument in arguments), activation)
