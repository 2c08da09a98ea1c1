import float64
import pytest
import torch
from checks import WEIGHT_TYPES, assert_identical, assert_rows_close, poisoned
from random_data import feed_forward, normal, router_logits

import nybl

SWIGLU_ERROR, MOE_ERROR, FAST_ERROR = 4e-3, 6e-3, 8e-2


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
@pytest.mark.parametrize("gpt_oss", [False, True])
def test_swiglu(device, dtype, gpt_oss):
    ffn = feed_forward(512, 736, device=device, dtype=dtype, gpt_oss=gpt_oss)
    x = normal(2, 5, 512, device=device, std=4)
    for weights in (ffn, nybl.pack(ffn)):
        out = poisoned(2, 5, 512, device=device, dtype=torch.bfloat16)
        assert_rows_close(nybl.swiglu(x, weights, out=out), float64.swiglu(x, ffn), SWIGLU_ERROR)
        assert torch.equal(nybl.swiglu(x, weights), out)
        assert torch.equal(nybl.swiglu(x.transpose(0, 1), weights), out.transpose(0, 1))


@pytest.mark.parametrize(
    ("m", "d", "h", "config"),
    [
        (256, 2048, 2048, None),
        (256, 2048, 2048, nybl.Config(64, 64, 64)),
        (1, 2048, 2048, None),
        (64, 1024, 3584, nybl.Config(tile_m=16)),
        (64, 1024, 3584, nybl.Config(16, 64, 64)),
        *((m, 1024, 3584, None) for m in (1, 32, 128)),
    ],
)
def test_iron_shapes(device, m, d, h, config):
    x = normal(m, d, device=device, std=4)
    ffn = nybl.FeedForward(*(normal(*s, device=device, std=4) for s in ((h, d), (h, d), (d, h))))
    expected = float64.swiglu(x, ffn)
    for weights in (ffn, nybl.pack(ffn)):
        assert_rows_close(nybl.swiglu(x, weights, config=config), expected, SWIGLU_ERROR)


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
def test_moe_skips_foreign_ids(device, dtype, id_type):
    ffn = feed_forward(6, 256, 96, device=device, dtype=dtype, gpt_oss=True)
    x = normal(40, 256, device=device)
    ids = torch.randint(-1, 7, (40, 3), device=device, dtype=id_type)
    weights = torch.rand(40, 3, device=device).masked_fill((ids < 0) | (ids > 5), torch.nan)
    for layer in (ffn, nybl.pack(ffn)):
        out = nybl.moe(x, layer, ids, weights, out=poisoned(40, 256, device=device))
        assert_rows_close(out, float64.moe(x, ffn, ids, weights), MOE_ERROR)


def test_no_tokens(device):
    x = normal(0, 64, device=device)
    assert nybl.swiglu(x, feed_forward(64, 32, device=device)).shape == (0, 64)
    layer = feed_forward(4, 64, 32, device=device)
    assert nybl.moe(x, layer, *nybl.route(x[:, :4], 2)).shape == (0, 64)


@pytest.mark.parametrize(("op", "experts"), [("swiglu", ()), ("moe", (4,))])
def test_stable_configs_are_listed(device, op, experts):
    x, ffn = normal(8, 128, device=device), feed_forward(*experts, 128, 128, device=device)
    tiles = {(c.tile_m, c.tile_n, c.tile_k) for c in nybl.configs(op, x, ffn)}
    assert {(16, 64, 64), (64, 64, 64)} <= tiles


@pytest.mark.parametrize(
    ("scoring", "score"),
    [
        ("softmax", lambda logits: logits.softmax(-1)),
        ("sigmoid", torch.sigmoid),
        ("sqrt_softplus", lambda logits: torch.nn.functional.softplus(logits).sqrt()),
    ],
)
@pytest.mark.parametrize("normalize", [False, True])
def test_route(device, scoring, score, normalize):
    logits, bias = router_logits(9, 32, device), 0.1 * torch.randn(32, device=device)
    ids, weights = nybl.route(
        logits, 4, scoring, normalize, bias, scale=2.5, groups=8, top_groups=3
    )
    scores = score(logits.double())
    biased = (scores + bias).view(9, 8, 4)
    group_ranks = biased.topk(2).values.sum(-1).argsort(descending=True).argsort()
    best = biased.masked_fill(group_ranks[..., None] >= 3, -torch.inf).flatten(1).topk(4).indices
    chosen = scores.gather(1, best)
    expected = 2.5 * chosen / (chosen.sum(1, keepdim=True) if normalize else 1)
    assert_identical(ids, best.int())
    torch.testing.assert_close(weights, expected.float(), rtol=1e-5, atol=0)


@pytest.mark.gpu
def test_gpt_oss_20b_layer():
    ffn = feed_forward(32, 2880, 2880, device="cuda", dtype="mxfp4", gpt_oss=True)
    packed = nybl.pack(ffn)
    for tokens in (1, 16, 128, 1024, 8192):
        logits, x = router_logits(tokens, 32, "cuda"), normal(tokens, 2880, device="cuda", std=2)
        expected = float64.moe(x, ffn, *float64.route(logits, 4))
        routing = nybl.route(logits, 4)
        assert_rows_close(nybl.moe(x, packed, *routing), expected, MOE_ERROR)
        assert_rows_close(nybl.moe(x, ffn, *routing), expected, MOE_ERROR)
        assert_rows_close(nybl.moe(x, packed, *routing, precision="fast"), expected, FAST_ERROR)
