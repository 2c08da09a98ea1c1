"""The products with FP8, NVFP4 and INT4 weights, against float64 on the CPU."""

import float64
import pytest
import torch
from checks import assert_identical, assert_rows_close, poisoned
from random_data import normal
from scaled import KINDS, decode, every_kind, random_matrix

import nybl
from nybl._layers import Experts

pytestmark = pytest.mark.once

E, D, H = 3, 160, 288


def assert_within(result, x, w, unit, bias=0):
    """Element by element, in units of Σ|x|·|w|."""
    error = (result.cpu().double() - (x @ w.T + bias)).abs()
    assert (error <= unit * (x.abs() @ w.abs().T + abs(bias))).all()


def random_layer(kind, *experts):
    return nybl.FeedForward(
        *(random_matrix(*experts, *s, **kind) for s in ((H, D), (H, D), (D, H)))
    )


def as_activations(x):
    return nybl.quantize(x, format="fp8", block=(1, 128))


@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 70])
def test_gemm(device, kind, dtype, tokens):
    x, w = normal(tokens, H, device="cpu", dtype=dtype), random_matrix(150, H, **kind)
    bias = normal(150, device="cpu", dtype=dtype)
    for form in (w.to(device), nybl.pack(w.to(device))):
        out = poisoned(tokens, 150, device=device)
        nybl.gemm(x.to(device), form, bias.to(device), out=out)
        assert_within(out, x.double(), decode(w), (H + 8) * 2**-23, bias.double())


@every_kind
def test_grouped_gemm(device, kind):
    x, w = normal(40, D, device="cpu"), random_matrix(E, 150, D, **kind)
    ends = torch.tensor([7, 7, 38], dtype=torch.int32, device=device)
    for form in (w.to(device), nybl.pack(w.to(device))):
        out = nybl.grouped_gemm(x.to(device), form, ends, out=poisoned(40, 150, device=device))
        for expert, rows in ((0, slice(7)), (2, slice(7, 38))):
            assert_within(out[rows], x[rows].double(), decode(w)[expert], (D + 8) * 2**-23)
        assert out[38:].eq(0).all()


@every_kind
@pytest.mark.parametrize("precision", ["full", "fast"])
def test_feed_forward(device, kind, precision):
    x, dense, layer = normal(20, D, device="cpu"), random_layer(kind), random_layer(kind, E)
    routing = nybl.route(torch.randn(20, E), 2)
    expected = float64.swiglu(x, dense.map(decode)), float64.moe(x, layer.map(decode), *routing)
    x, *routing = (tensor.to(device) for tensor in (x, *routing))
    limits = (4e-3, 6e-3) if precision == "full" else (8e-2, 8e-2)
    for prepare in (lambda ffn: ffn.to(device), lambda ffn: nybl.pack(ffn.to(device))):
        outs = [poisoned(20, D, device=device, dtype=x.dtype) for _ in range(2)]
        nybl.swiglu(x, prepare(dense), out=outs[0], precision=precision)
        nybl.moe(x, prepare(layer), *routing, out=outs[1], precision=precision)
        for out, right, limit in zip(outs, expected, limits, strict=True):
            assert_rows_close(out.cpu(), right, limit)


@pytest.mark.parametrize("name", ["fp8", "fp8-rows", "fp8-32x64-e8m0"])
def test_fp8_activations(device, name):
    x, w = as_activations(torch.randn(2, 35, H)), random_matrix(E, 150, H, **KINDS[name])
    rows = decode(x).flatten(0, 1)
    unit = (H + 8) * 2**-23 if device == "cpu" else 128 * 2**-13 + H * 2**-20  # FP8 tensor cores.
    one = w._map(lambda part: part[1])
    result = nybl.gemm(x.to(device), nybl.pack(one.to(device)), out_dtype=torch.float32)
    assert result.shape == (2, 35, 150)
    assert_within(result.flatten(0, 1), rows, decode(one), unit)
    assert nybl.gemm(x.to(device), one.to(device)).dtype == torch.bfloat16

    flat = x._map(lambda part: part.flatten(0, 1)).to(device)
    ends = torch.tensor([0, 70, 70], dtype=torch.int32, device=device)
    out = nybl.grouped_gemm(flat, w.to(device), ends, out=poisoned(70, 150, device=device))
    assert_within(out, rows, decode(one), unit)


def test_moe_rounds_fp8_activations_to_bfloat16(device):
    x, layer = as_activations(torch.randn(20, D)), random_layer(KINDS["fp8"], E)
    routing = nybl.route(torch.randn(20, E), 2)
    expected = float64.moe(decode(x), layer.map(decode), *routing)
    arguments = nybl.pack(layer.to(device)), *(part.to(device) for part in routing)
    result, rounded = nybl.moe(x.to(device), *arguments), decode(x).float().bfloat16().to(device)
    assert_identical(result, nybl.moe(rounded, *arguments))
    assert_rows_close(result.cpu(), expected, 1e-2)
    assert nybl.explain("moe", x.to(device), *arguments) == nybl.explain("moe", rounded, *arguments)


def test_activations_that_are_refused():
    x, w = torch.randn(2, 50, D), random_matrix(8, D, format="fp8")
    routing = nybl.route(torch.randn(50, E), 2)
    for call, message in (
        (lambda: nybl.gemm(as_activations(x), nybl.quantize(x[0])), "gemm: w: expected .*fp8"),
        (lambda: nybl.gemm(nybl.quantize(x[0], format="int4"), w), "gemm: x: "),
        (lambda: nybl.gemm(nybl.quantize(x, format="fp8", block=(64, 128)), w), "whole blocks"),
        (lambda: nybl.swiglu(as_activations(x), random_layer(KINDS["fp8"])), "swiglu: x: "),
        (
            lambda: nybl.moe(as_activations(x[0]), random_layer(KINDS["nvfp4"], E), *routing),
            "moe: x: expected floats, as the weights are not FP8",
        ),
    ):
        with pytest.raises(nybl.Error, match=message):
            call()


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "int4"])
def test_configs(device, format):
    x, w = normal(20, H, device="cpu"), random_matrix(150, H, format=format)
    arguments = x.to(device), nybl.pack(w.to(device))
    every = nybl.configs("gemm", *arguments)
    for config in (every[0], every[-1]):
        steps = nybl.explain("gemm", *arguments, config=config)
        assert config.tile_m in [step.config.tile_m for step in steps if step.kernel == "gemm"]
        result = nybl.gemm(*arguments, out=poisoned(20, 150, device=device), config=config)
        assert_within(result, x.double(), decode(w), (H + 8) * 2**-23)


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "int4"])
def test_a_layer_moves_and_keeps_its_format(device, format):
    ffn = random_layer(KINDS[format], E)
    layer = Experts(ffn, "full").to(device, torch.float16)
    assert_identical(nybl.unpack(layer.ffn.down).to("cpu"), ffn.down)
    x, routing = normal(5, D, device="cpu", dtype=torch.float16), nybl.route(torch.randn(5, E), 2)
    result = layer(*(part.to(device) for part in (x, *routing)))
    assert_rows_close(result.cpu(), float64.moe(x, ffn.map(decode), *routing), 6e-3)
