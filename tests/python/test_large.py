"""Offsets past 32 bits."""

import float64
import pytest
import torch
from checks import assert_identical, poisoned
from random_data import mxfp4

import nybl

pytestmark = pytest.mark.gpu


def operand(kind, *shape):
    if kind == "mxfp4":
        return mxfp4(*shape, device="cuda")
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).random_(-2, 2)


def spread(count):
    return torch.cat([torch.arange(0, count, 4099), torch.arange(count - 130, count)]).cuda()


@pytest.fixture(autouse=True)
def release_memory():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("kinds", [("bf16", "bf16"), ("bf16", "mxfp4"), ("mxfp4", "mxfp4")])
def test_large_output(kinds):
    m, n = 65_600, 32_832
    x, w = operand(kinds[0], m, 128), operand(kinds[1], n, 128)
    out = nybl.gemm(x, w, out=poisoned(m, n, device="cuda", dtype=torch.bfloat16))
    rows = spread(m)
    assert_identical(out[rows], float64.gemm(float64.select(x, rows), w).bfloat16())


@pytest.mark.parametrize(
    ("kinds", "n"),
    [(("bf16", "bf16"), 262_272), (("bf16", "mxfp4"), 524_416), (("mxfp4", "mxfp4"), 524_416)],
)
@pytest.mark.parametrize("m", [4, 600])
def test_large_weights(kinds, n, m):
    x, w = operand(kinds[0], m, 8256), operand(kinds[1], n, 8256)
    features = spread(n)
    expected = float64.gemm(x, float64.select(w, features)).float()
    for weights in (w, nybl.pack(w)):
        out = nybl.gemm(x, weights, out=poisoned(m, n, device="cuda"))
        assert_identical(out[:, features], expected)


@pytest.mark.parametrize(("kind", "experts"), [("bf16", 130), ("mxfp4", 260)])
def test_large_experts(kind, experts):
    x, w = operand("bf16", 8, 2880), operand(kind, experts, 5760, 2880)
    ends = torch.zeros(experts, dtype=torch.int32, device="cuda")
    ends[-1] = 8
    expected = float64.gemm(x, float64.select(w, -1)).float()
    for weights in (w, nybl.pack(w)):
        assert_identical(nybl.grouped_gemm(x, weights, ends, out_dtype=torch.float32), expected)
