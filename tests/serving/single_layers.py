"""One expert layer in float64, as checkpoints define it, for the tests of both engines."""

from dataclasses import dataclass, replace

import float64
import torch
import torch.nn.functional as F
from small_models import random_mxfp4

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 6, 2, 128, 64, 19
PROJECTIONS = {"w1": (WIDTH, HIDDEN), "w3": (WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}
"""Gate, up and down, by the names that both engines' loaders give them."""
LARGE_HIDDEN, LARGE_WIDTH = 256, 384
"""For the formats with blocks of 128. The second of two ranks starts inside a block."""

_GROUPS = {"type": "float", "strategy": "group"}
MXFP4 = _GROUPS | {"num_bits": 4, "group_size": 32, "scale_dtype": "torch.uint8"}
FP8_INPUTS = _GROUPS | {"num_bits": 8, "group_size": 128}


def compressed_tensors(inputs=None):
    """The `quantization_config` of a checkpoint with MXFP4 weights."""
    group = {"targets": ["Linear"], "weights": MXFP4}
    if inputs:
        group["input_activations"] = inputs | {"dynamic": True}
    return {"format": "mxfp4-pack-quantized", "config_groups": {"group_0": group}, "ignore": []}


def silu(g, u):
    return F.silu(g) * u


def clamped(limit, alpha=1.0, offset=0.0):
    def activate(g, u):
        g = g.clamp(max=limit)
        return g * torch.sigmoid(alpha * g) * (u.clamp(-limit, limit) + offset)

    return activate


def clamped_after(limit):
    return lambda g, u: F.silu(g).clamp(max=limit) * u.clamp(-limit, limit)


def situ(b, c):
    return lambda g, u: b * torch.tanh(g / b) * torch.sigmoid(g) * c * torch.tanh(u / c)


def gelu(approximate):
    return lambda g, u: F.gelu(g, approximate=approximate) * u


def relu2_alone(first, _):
    """Without a gate, the one projection goes by the gate's name."""
    return F.relu(first).square()


def _inputs(hidden):
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(TOP_K)
    ids[3] = -1  # As engines mark padding.
    return torch.randn(TOKENS, hidden).bfloat16(), ids.int(), weights


@dataclass
class Layer:
    matrices: dict
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    stored: tuple = ()
    """A checkpoint's tensors, as (projection, expert, name, tensor)."""

    @classmethod
    def random(cls, mxfp4=False, seed=0):
        torch.manual_seed(seed)
        make = random_mxfp4 if mxfp4 else lambda *shape: (torch.randn(shape) / 10).bfloat16()
        matrices = {name: make(EXPERTS, *shape) for name, shape in PROJECTIONS.items()}
        return cls(matrices, *_inputs(HIDDEN))

    @classmethod
    def stored_as(cls, format, seed=0, hidden=LARGE_HIDDEN, width=LARGE_WIDTH):
        torch.manual_seed(seed)
        matrices, stored = {}, []
        for projection in PROJECTIONS:
            shape = (hidden, width) if projection == "w2" else (width, hidden)
            tensors, values = zip(*(format.random(*shape) for _ in range(EXPERTS)), strict=True)
            matrices[projection] = torch.stack(values)
            stored += [(projection, e, *item) for e, t in enumerate(tensors) for item in t.items()]
        return cls(matrices, *_inputs(hidden), tuple(stored))

    def second_half(self):
        """What the second of two tensor-parallel ranks computes."""
        halves = {n: m.chunk(2, 2 if n == "w2" else 1)[1] for n, m in self.matrices.items()}
        return replace(self, matrices=halves)

    def last_experts(self):
        """What the second of two expert-parallel ranks computes."""
        return replace(self, ids=torch.where(self.ids < EXPERTS // 2, -1, self.ids))

    def assert_result(self, result, activate, weigh_input=False, factor=1.0, rounding=2**-8):
        """Within one rounding of h, one of each expert's output and one of the sum."""
        gate, up, down = (float64.decode(self.matrices[name]).mT for name in PROJECTIONS)
        chosen = self.ids == torch.arange(EXPERTS)[:, None, None]
        weights = (self.weights.double() * chosen).sum(-1, keepdim=True)  # [experts, tokens, 1]
        x = self.x.double() * (weights if weigh_input else 1)
        h = activate(x @ gate, x @ up) * (weights != 0 if weigh_input else weights) * factor
        expected, size = (h @ down).sum(0), (h.abs() @ down.abs()).sum(0)
        assert result.shape == expected.shape
        assert ((result.double() - expected).abs() <= 3 * rounding * size).all()
        assert (result.double() - expected).norm() <= 2 * rounding * expected.norm()
