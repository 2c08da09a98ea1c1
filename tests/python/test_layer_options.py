"""Activations, `moe`'s keywords, and the values at which a fault must show."""

import dataclasses
import math

import float64
import pytest
import torch
import torch.nn.functional as F
from checks import WEIGHT_TYPES, assert_identical, assert_rows_close, poisoned
from random_data import feed_forward, normal

import nybl

SWIGLU_ERROR, MOE_ERROR = 4e-3, 6e-3

# The settings, what becomes of the gate, and what becomes of up.
ACTIVATIONS = {
    "silu": ({}, F.silu, None),
    "gelu": ({}, F.gelu, None),
    "gelu_tanh": ({}, lambda g: F.gelu(g, approximate="tanh"), None),
    "relu2": ({}, lambda g: g.relu() ** 2, None),
    "situ": (
        {"gate_cap": 2, "up_cap": 3},
        lambda g: 2 * torch.tanh(g / 2) * g.sigmoid(),
        lambda u: 3 * torch.tanh(u / 3),
    ),
    "swiglustep": (
        {"limit": 1.5},
        lambda g: F.silu(g).clamp(max=1.5),
        lambda u: u.clamp(-1.5, 1.5),
    ),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("gated", [True, False])
def test_activations(device, name, gated):
    settings, of_gate, of_up = ACTIVATIONS[name]
    plain, x = feed_forward(256, 320, device=device), normal(9, 256, device=device, std=2)
    gate = plain.gate if gated else None
    ffn = nybl.FeedForward(gate, plain.up, plain.down, activation=name, **settings)
    g, u = float64.gemm(x, plain.gate), float64.gemm(x, plain.up)
    hidden = of_gate(g) * (of_up(u) if of_up else u) if gated else of_gate(u)
    for block in (ffn, nybl.pack(ffn)):
        out = nybl.swiglu(x, block, out=poisoned(9, 256, device=device))
        assert_rows_close(out, float64.gemm(hidden, plain.down), SWIGLU_ERROR)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"limit": 0}, "limit.*None"),
        ({"limit": -7.0}, "limit.*None"),
        ({"limit": math.nan}, "limit.*None"),
        ({"activation": "tanh"}, "activation.*'gelu'.*'tanh'"),
        ({"alpha": "1"}, "alpha.*a number"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(nybl.Error, match=f"FeedForward: {message}"):
        dataclasses.replace(feed_forward(32, 32, device="cpu"), **settings)


def layer(device, dtype, highest_id):
    ffn = feed_forward(3, 256, 96, device=device, dtype=dtype, gpt_oss=True)
    ids = torch.randint(-1, highest_id + 1, (20, 3), device=device)
    return normal(20, 256, device=device), ffn, ids, 0.5 + torch.rand(20, 3, device=device)


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_expert_map(device, dtype):
    x, ffn, ids, weights = layer(device, dtype, 6)
    places = torch.tensor([-1, 2, 0, -1, 1, -1], dtype=torch.int32, device=device)
    local = torch.where((ids >= 0) & (ids < 6), places[ids.clamp(0, 5)], -1)
    out = poisoned(20, 256, device=device)
    nybl.moe(x, nybl.pack(ffn), ids, weights, expert_map=places, out=out)
    assert_rows_close(out, float64.moe(x, ffn, local, weights), MOE_ERROR)


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_weigh_input(device, dtype):
    x, ffn, ids, weights = layer(device, dtype, 3)
    expected = sum(
        float64.moe(x.double() * weights[:, [j]], ffn, ids[:, [j]], torch.ones_like(weights))
        for j in range(3)
    )
    out = poisoned(20, 256, device=device)
    nybl.moe(x, ffn, ids, weights, weigh_input=True, out=out)
    assert_rows_close(out, expected, MOE_ERROR)


@pytest.mark.parametrize("compiled", [False, True])
def test_out_may_be_x(device, compiled):
    def in_place(x):
        return nybl.moe(x, *rest, out=x)

    x, *rest = layer(device, "mxfp4", 3)
    expected = nybl.moe(x, *rest)
    function = (
        torch.compile(in_place, fullgraph=True, backend="aot_eager") if compiled else in_place
    )
    assert function(x).data_ptr() == x.data_ptr()
    assert_identical(x, expected)


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_routers_fault_reaches_its_row(device, fault):
    logits = torch.tensor([[0, fault, 1, 2], [0, 3, 1, 2]], device=device)
    ids, weights = nybl.route(logits, 2)
    y = nybl.moe(normal(2, 64, device=device), feed_forward(4, 64, 32, device=device), ids, weights)
    assert ((ids >= 0) & (ids < 4)).all()
    assert y[0].isnan().all() and y[1].isfinite().all()


@pytest.mark.parametrize("low", [-60, -800, -math.inf])
def test_scores_that_underflow(device, low):
    logits = torch.tensor([[low, low, 0.0, 0.0]], device=device)
    bias = torch.tensor([5.0, 4, 0, 0], device=device)
    ids, weights = nybl.route(logits, 2, "sigmoid", bias=bias)
    scores = logits[:, :2].double().sigmoid()
    assert ids.tolist() == [[0, 1]]
    torch.testing.assert_close(weights.double(), scores / (scores.sum() + 1e-20), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("group_score", "best"), [("max", [0, 1]), ("top2", [2, 3])])
def test_group_score(device, group_score, best):
    logits = torch.tensor([[0.4, 0.02, 0.3, 0.28]], device=device).log()
    ids, _ = nybl.route(logits, 2, groups=2, top_groups=1, group_score=group_score)
    assert ids.tolist() == [best]


@pytest.mark.gpu
def test_group_sizes_passed_as_ends():
    x, w = normal(9, 64, device="cuda"), normal(3, 64, 64, device="cuda")
    sizes = torch.tensor([4, 2, 3], dtype=torch.int32, device="cuda")
    assert nybl.grouped_gemm(x, w, sizes).isnan().all()


def test_fp16_overflows_only_where_the_weighted_value_does(device):
    def full(*shape, value):
        return torch.full(shape, value, dtype=torch.float16, device=device)

    ffn = nybl.FeedForward(*(full(1, 64, 64, value=value) for value in (0.5, 0.5, 2)))
    ids = torch.zeros(1, 1, dtype=torch.int32, device=device)
    y = nybl.moe(full(1, 64, value=1), ffn, ids, full(1, 1, value=0.25))
    assert_identical(y, full(1, 64, value=32768))
