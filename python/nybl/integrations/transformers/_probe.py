"""Runs a module's own code beside nybl's, since names say nothing of activations or clamps.

Both get narrow stand-ins for the weights. That works before a model is loaded, and in FP32 on any
model, where BF16's rounding would hide the difference between two kinds of GELU.
"""

import copy
import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nybl._C import Error
from nybl._layers import Layer, StackedExperts, SwiGLU
from nybl._operands import FeedForward
from nybl.integrations.transformers._layout import Layout

_WIDTH = 64
# Typical sizes of a row's gates. Small ones tell activations apart, and large ones reach any clamp.
_SIZES = (0.0, 1.0, 1.0, 2.0, 2.0, *(4.0**power for power in range(-1, 11)))
# FP32 sums give about 1e-6, and one GELU in place of the other gives 2e-4.
_TOLERANCE = 3e-5


def _integers(*shape: int) -> Tensor:
    """Their sums are exact, so a large input that cancels to a small gate is the same for both."""
    return torch.randint(-4, 5, shape, dtype=torch.float32)


def _stand_ins(module: nn.Module, layout: Layout, width: int) -> list[dict[str, Tensor]]:
    """The same weights in FP32 and in float64."""
    ours, theirs = {}, {}
    for matrix, bias in zip(layout.matrices, layout.biases, strict=True):
        *experts, n, k = layout.turn(module.get_parameter(matrix)).shape
        n, k = (n, width) if matrix == layout.matrices[-1] else (width * (1 + layout.fused), k)
        # Experts overlap, so that hundreds of them take the memory of one.
        values = _integers(n * k + 16 * sum(experts)) / 2 ** round(math.log2(7 * k**0.5))
        shape, strides = (*experts, n, k), (*[16] * len(experts), k, 1)
        ours[matrix] = layout.turn(values.as_strided(shape, strides))
        theirs[matrix] = layout.turn(values.double().as_strided(shape, strides))
        if bias is not None:
            ours[bias] = _integers(*experts, n) / 4
            theirs[bias] = ours[bias].double()
    return [ours, theirs]


def _arguments(layer: type[Layer], experts: int, hidden: int) -> tuple[Tensor, ...]:
    sizes = torch.tensor(_SIZES, dtype=torch.float32)[:, None]
    if layer is SwiGLU:
        return (_integers(1, len(sizes), hidden) * sizes,)
    if layer is StackedExperts:
        return ((_integers(experts, len(sizes), hidden) * sizes).flatten(0, 1),)
    ids = (torch.arange(len(sizes))[:, None] * experts // len(sizes) - torch.arange(2)) % experts
    weights = 0.1 + torch.rand(ids.shape, dtype=torch.float32)
    return _integers(len(sizes), hidden) * sizes, ids, weights


def _twin(module: nn.Module, weights: dict[str, Tensor], idle: set[str], prefix: str = "") -> Any:
    """A copy with other weights and no hooks. Each part leaves `idle` when it is run."""
    twin: Any = copy.copy(module)
    twin.training = False
    vars(twin).pop("forward", None)
    twin._forward_hooks, twin._forward_pre_hooks = OrderedDict(), OrderedDict()
    twin._parameters = {name: weights.get(prefix + name) for name in module._parameters}
    twin._modules = {
        name: None if child is None else _twin(child, weights, idle, f"{prefix}{name}.")
        for name, child in module._modules.items()
    }
    if not any(name.startswith(prefix) for name in weights):
        idle.add(prefix[:-1])
        twin.register_forward_hook(lambda *_: idle.discard(prefix[:-1]))
    return twin


def _run(module: nn.Module, weights: dict[str, Tensor], arguments: tuple[Tensor, ...]) -> Any:
    idle: set[str] = set()
    twin = _twin(module, weights, idle)
    if hasattr(twin, "has_gate") and hasattr(twin, "config"):  # It may be set to call nybl.
        twin.config = copy.deepcopy(twin.config)
        twin.config._experts_implementation = "eager"
    result = twin(*(a.double() if a.is_floating_point() else a for a in arguments))
    for name in sorted(idle):
        raise Error(f"it has a child {name} whose use nybl cannot tell")
    return result


def _settings(module: nn.Module, word: str) -> list[float]:
    """The positive numbers that the module and its parts keep under a name with this word."""
    named = (item for part in module.modules() for item in vars(part).items())
    numbers = (v for name, v in named if word in name and type(v) in (int, float))
    return list(dict.fromkeys(float(number) for number in numbers if 0 < number < math.inf))


def _activations(module: nn.Module, gated: bool) -> Iterator[dict[str, Any]]:
    """Guesses at FeedForward's keywords, which the comparison decides among."""
    for limit in (*_settings(module, "limit"), None):
        for alpha in (*_settings(module, "alpha"), 1.0):
            for up_offset in (0.0, 1.0) if gated else (0.0,):
                yield {"alpha": alpha, "limit": limit, "up_offset": up_offset}
        for kind in ("swiglustep", "gelu_tanh", "gelu", "relu2"):
            yield {"activation": kind, "limit": limit}
    for gate_cap in _settings(module, "cap"):
        for up_cap in _settings(module, "cap"):
            yield {"activation": "situ", "gate_cap": gate_cap, "up_cap": up_cap}


def _compare(module: nn.Module, layout: Layout, layer: type[Layer]) -> dict[str, Any]:
    *experts, _, hidden = layout.turn(module.get_parameter(layout.matrices[0])).shape
    full_width = layout.turn(module.get_parameter(layout.matrices[-1])).shape[-1]
    arguments = _arguments(layer, sum(experts), hidden)
    for width in (min(_WIDTH, full_width), full_width):  # Its code may insist on its own width.
        ours, theirs = _stand_ins(module, layout, width)
        try:
            expected = _run(module, theirs, arguments)
            break
        except Error:
            raise
        except Exception as error:
            if width == full_width:
                raise Error(
                    f"it cannot be run by itself on the CPU to be compared: {error!r}"
                ) from error
    if not isinstance(expected, Tensor) or expected.shape != arguments[0].shape:
        raise Error("it returns something other than one tensor of its input's shape")

    operands = layout.operands(ours)
    bound = _TOLERANCE * expected.double().norm(dim=-1) + 1e-7
    for activation in _activations(module, layout.gated):
        result = layer.compute(FeedForward(**operands, **activation), "full", *arguments)
        if ((result.double() - expected).norm(dim=-1) <= bound).all():
            return activation
    raise Error(
        "it does not compute what nybl's layer would: look for another activation, a multiplier, "
        "a norm, or a clamp whose bound is in no attribute named like `limit`"
    )


def find_activation(module: nn.Module, layout: Layout, layer: type[Layer]) -> dict[str, Any]:
    """FeedForward's keywords with which `layer` computes what `module` does."""
    with (
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        return _compare(module, layout, layer)
