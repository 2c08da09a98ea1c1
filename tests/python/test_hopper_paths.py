"""Hopper's paths for very few and very many tiles, against those for the usual numbers."""

import dataclasses
import random

import float64
import pytest
import torch
from checks import WEIGHT_TYPES, assert_identical, assert_rows_close, poisoned
from random_data import feed_forward, normal, weights

import nybl

pytestmark = pytest.mark.gpu
EXPERTS, D, H = 5, 328, 200


def first_kernel(*arguments, **keywords):
    return nybl.explain("moe", *arguments, **keywords)[0].kernel


def random_call(draw, x_type, weight_type):
    """Few experts, so that ids repeat within a token and between tokens."""
    tokens = draw.randint(1, 8)
    top_k = draw.randint(1, 32 // tokens)
    ffn = feed_forward(EXPERTS, D, H, device="cuda", dtype=weight_type, gpt_oss=draw.random() < 0.5)
    wide = normal(tokens, 2 * D, device="cuda", dtype=x_type)
    x = draw.choice([wide[:, :D], wide[:, 1 : D + 1], wide[:, ::2]])
    id_type = draw.choice([torch.int32, torch.int64])
    ids = torch.randint(-1, EXPERTS + 1, (top_k, tokens), device="cuda", dtype=id_type).T
    routing = 0.5 + torch.rand(tokens, top_k, device="cuda")
    return x, ffn, ids, routing.to(draw.choice([torch.float32, x_type]))


TYPES = [(torch.bfloat16, torch.bfloat16), (torch.bfloat16, "mxfp4"), (torch.float16, "mxfp4")]


@pytest.mark.parametrize(("x_type", "weight_type"), TYPES)
def test_a_layer_of_few_tokens_matches_float64(x_type, weight_type):
    draw = random.Random(1)
    reached = set()
    for _ in range(25):
        x, ffn, ids, routing = random_call(draw, x_type, weight_type)
        call = (x, nybl.pack(ffn), ids, routing)
        config = draw.choice([None, draw.choice(nybl.configs("moe", *call[:2]))])
        reached.add(first_kernel(*call, config=config))
        out = nybl.moe(*call, out=poisoned(*x.shape, device="cuda"), config=config)
        assert_rows_close(out, float64.moe(x, ffn, ids, routing), 6e-3)
    assert reached == ({"sort", "fused_layer"} if x_type == torch.bfloat16 else {"sort"})


@pytest.mark.parametrize(("x_type", "weight_type"), TYPES)
def test_an_invariant_layer_of_few_tokens_has_the_bits_of_one_of_many(x_type, weight_type):
    draw = random.Random(2)
    for _ in range(25):
        x, ffn, ids, routing = random_call(draw, x_type, weight_type)
        if draw.random() < 0.3:
            ffn = dataclasses.replace(ffn, gate=None, gate_bias=None, up_offset=0.0)
        ffn = nybl.pack(ffn)
        expert_map = torch.randint(-1, EXPERTS, (EXPERTS,), device="cuda", dtype=torch.int32)
        options = {
            "batch_invariant": True,
            "weigh_input": draw.random() < 0.5,
            "expert_map": draw.choice([None, expert_map]),
        }
        many = (x.repeat(9, 1), ffn, ids.repeat(9, 1), routing.repeat(9, 1))
        expected = nybl.moe(*many, **options)[: len(x)]
        assert_identical(nybl.moe(x, ffn, ids, routing, **options, out=x), expected)


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
@pytest.mark.parametrize(("tile_m", "reduction"), [(16, "tagged"), (256, "flagged")])
@pytest.mark.parametrize("split_k", [2, 8])
def test_splits_in_one_block_have_the_bits_of_splits_in_many(
    weight_type, tile_m, reduction, split_k
):
    x, w = (
        normal(300, 2400, device="cuda"),
        weights(2, 20000, 2400, device="cuda", dtype=weight_type),
    )
    config = nybl.Config(tile_m=tile_m, split_k=split_k, cluster=(1, 1))

    def first_rows(w, rows):
        ends = torch.tensor([rows, rows], device="cuda", dtype=torch.int32)
        call = (x[:rows], nybl.pack(w), ends)
        (step,) = nybl.explain("grouped_gemm", *call, config=config)
        assert (step.reduction, step.config.split_k) == (reduction, split_k)
        tiles = -(-rows // tile_m) * -(-w.shape[1] // step.config.tile_n)
        out = nybl.grouped_gemm(*call, out=poisoned(rows, w.shape[1], device="cuda"), config=config)
        return out[:9], tiles * split_k <= step.blocks

    shared, has_a_block_each = first_rows(float64.select(w, (slice(None), slice(256))), 9)
    assert has_a_block_each
    serial, has_a_block_each = first_rows(w, 300)
    assert not has_a_block_each
    assert_identical(serial[:, :256], shared)
    assert_rows_close(serial, float64.gemm(x[:9], float64.select(w, 0)), 2e-5)
