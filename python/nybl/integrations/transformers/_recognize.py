"""Finds the FeedForward that a torch module computes. The results are views of its weights."""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nybl._C import Error
from nybl._feed_forward import swiglu
from nybl._operands import FeedForward

_PROJECTIONS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("w1", "w3", "w2"),
)
# torch rounds five times in BF16, which gives about 0.006; GELU in place of SiLU gives over 0.1.
_PROBE_TOLERANCE = 0.02


_SILU_CLASSES = ("SiLU", "SiLUActivation")

_Gating = tuple[Any, bool, float, float | None]
"""A class of experts, whether its gate and up rows alternate, alpha, and limit."""


def _random(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)  # The caller's random numbers must not change.
    return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)


def _halves(both: Tensor, dim: int, interleaved: bool = False) -> tuple[Tensor, ...]:
    if interleaved:
        return torch.unflatten(both, dim, (-1, 2)).unbind(dim)
    return both.chunk(2, dim)


def _projection_names(module: nn.Module) -> tuple[str, ...]:
    children = module._modules.keys()
    return next((names for names in _PROJECTIONS if children >= set(names)), ())


def is_dense(module: nn.Module) -> bool:
    return bool(_projection_names(module))


def is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate"))


def dense_weights(module: nn.Module) -> FeedForward:
    linears: list[Any] = [getattr(module, name) for name in _projection_names(module)]
    for linear in linears:
        if type(linear) is not nn.Linear:
            raise Error(f"it has a {type(linear).__name__} in place of a plain Linear")
    if len(list(module.parameters())) != sum(len(list(part.parameters())) for part in linears):
        raise Error("it has parameters besides its projections")
    *inputs, down = linears
    weights, biases = [part.weight for part in inputs], [part.bias for part in inputs]
    if len(inputs) == 1:
        weights = list(_halves(weights[0], -2))
        biases = [None, None] if biases[0] is None else list(_halves(biases[0], -1))
    ffn = FeedForward(weights[0], weights[1], down.weight, biases[0], biases[1], down.bias)
    _compare_outputs(module, ffn, weights[0])
    return ffn


def _compare_outputs(module: nn.Module, ffn: FeedForward, gate: Tensor) -> None:
    """Names say nothing of activations, multipliers or clamps, so the module is run."""
    typical_norm = float(gate[:64].float().norm(dim=-1).mean()) or 1.0
    # Gates near 1 tell activations apart, and large ones show a clamp.
    gate_sizes = torch.tensor([1.0, 1.0, 4.0, 16.0], device="cpu")[:, None]
    x = (_random(1, 4, gate.shape[-1]) * gate_sizes / typical_norm).to(gate)
    ours = swiglu(x, ffn).float()
    try:
        theirs = module(x)
    except TypeError as error:
        raise Error(f"it takes more than the activations ({error})") from error
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape:
        raise Error("it returns something other than the activations")
    if not ((ours - theirs).norm(dim=-1) <= _PROBE_TOLERANCE * ours.norm(dim=-1)).all():
        raise Error("it does not compute down(silu(gate(x)) · up(x))")


@cache
def _probe_gating(gating: _Gating) -> float | None:
    kind, interleaved, alpha, limit = gating
    stand_in = SimpleNamespace(
        act_fn=F.silu, alpha=alpha, swiglu_alpha=alpha, limit=limit, swiglu_limit=limit
    )
    both = _random(16, 64) * torch.logspace(0, 2, 16, device="cpu")[:, None]
    try:
        expected = kind._apply_gate(stand_in, both)
    except AttributeError:  # It has a setting that FeedForward lacks.
        return None
    gate, up = _halves(both, -1, interleaved)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    for up_offset in (0.0, 1.0):
        hidden = gate * torch.sigmoid(alpha * gate) * (up + up_offset)
        if torch.allclose(hidden, expected, rtol=1e-4, atol=1e-5):
            return up_offset
    return None


def up_offset_of(gating: _Gating) -> float | None:
    """The one that reproduces the class's own gating, if any does.

    It takes constants and no module, so that torch.compile can call it while tracing.
    """
    return _probe_gating(gating)


def _activation(experts: Any) -> tuple[float, float | None, float]:
    def setting(name: str) -> float | None:
        value = getattr(experts, name, None) or getattr(experts, f"swiglu_{name}", None)
        return float(value) if value else None

    alpha, limit = setting("alpha") or 1.0, setting("limit")
    function = getattr(experts, "act_fn", F.silu)
    if experts.has_gate and (function is F.silu or type(function).__name__ in _SILU_CLASSES):
        up_offset = up_offset_of((type(experts), not experts.is_concatenated, alpha, limit))
        if up_offset is not None:
            return alpha, limit, up_offset
    raise Error(f"the activation of {type(experts).__name__} is not SwiGLU")


def expert_weights(experts: Any) -> FeedForward:
    activation = _activation(experts)
    both, down = experts.gate_up_proj, experts.down_proj
    if experts.is_transposed:
        both, down = both.mT, down.mT
    interleaved = not experts.is_concatenated
    gate, up = _halves(both, -2, interleaved)
    gate_bias = up_bias = down_bias = None
    if experts.has_bias:
        gate_bias, up_bias = _halves(experts.gate_up_proj_bias, -1, interleaved)
        down_bias = experts.down_proj_bias
    return FeedForward(gate, up, down, gate_bias, up_bias, down_bias, *activation)
