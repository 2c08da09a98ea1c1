import pytest
import torch
from checks import poisoned
from random_data import feed_forward, mxfp4, normal

import nybl


def products(steps):
    return [step for step in steps if step.kernel == "gemm"]


def test_explain_takes_each_calls_own_arguments(device):
    x, w = normal(20, 128, device=device), normal(2, 64, 128, device=device)
    ends = torch.tensor([5, 20], dtype=torch.int32, device=device)
    routing, config = nybl.route(x[:, :2], 2), nybl.Config(16, 64, 64)
    for function, arguments, count in (
        (nybl.gemm, (x, w[0]), 1),
        (nybl.grouped_gemm, (x, w, ends), 1),
        (nybl.swiglu, (x, feed_forward(128, 64, device=device)), 2),
        (nybl.moe, (x, feed_forward(2, 128, 64, device=device), *routing), 2),
    ):
        steps = nybl.explain(function, *arguments, config=config)
        assert steps == nybl.explain(function.__name__, *arguments, config=config)
        tiles = [(step.config.tile_m, step.config.tile_n) for step in products(steps)]
        assert tiles == [(16, 64)] * count
        assert all(step.blocks > 0 for step in steps)
    assert products(nybl.explain("gemm_list", xs=[x], ws=[w[0]], alpha=2))


def test_explain_follows_the_options_and_writes_nothing(device):
    x, w = normal(16, 2048, device=device), nybl.pack(mxfp4(128, 2048, device=device))
    out = poisoned(16, 128, device=device)
    for splits in (1, 4):
        (step,) = products(nybl.explain("gemm", x, w, out=out, config=nybl.Config(split_k=splits)))
        assert (step.config.split_k, bool(step.reduction)) == (splits, splits > 1)
    assert out.isnan().all()


def test_explain_raises_what_the_call_would():
    x = normal(4, 64, device="cpu")
    with pytest.raises(nybl.Error, match=r"gemm: w: .*K=64"):
        nybl.explain("gemm", x, x[:, :32])
    with pytest.raises(nybl.Error, match=r"explain: op: .*'route'"):
        nybl.explain("route", x, 2)
