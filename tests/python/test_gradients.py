import pytest
import torch
from checks import assert_identical
from operations import D, every_operation, make_call
from random_data import normal

import nybl


def loss(results, x):
    """With a second path to `x`, a missing gradient would go unnoticed."""
    return sum(result.float().sum() for result in results) + x.sum()


@every_operation
def test_backward_is_an_error(name):
    function = make_call(name, "cpu").function
    x = normal(5, D, device="cpu").requires_grad_()
    results = function(x)
    assert_identical([result.detach() for result in results], function(x.detach()))
    with pytest.raises(nybl.Error, match="no gradients"):
        loss(results, x).backward()


def through_every_conversion(w):
    return nybl.unpack(nybl.pack(nybl.quantize(w, format="nvfp4").narrow(0, 0, 4)))


def as_scales(w):
    return nybl.INT4(torch.zeros(8, 16, dtype=torch.uint8), w[:, :1])


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda w: w, nybl.pack, nybl.quantize, through_every_conversion),
        *(as_scales, lambda w: nybl.pack(as_scales(w))),
    ],
)
def test_backward_to_weights_is_an_error(convert):
    w = torch.nn.Parameter(normal(8, 32, device="cpu"))
    result = nybl.gemm(normal(2, 32, device="cpu"), convert(w))
    with pytest.raises(nybl.Error, match=r"gemm.*no gradients"):
        loss([result], w).backward()


@pytest.mark.parametrize("name", ["gemm", "gemm/mxfp4", "moe/packed", "moe/fp8"])
def test_compiled_backward_is_an_error(name):
    function = make_call(name, "cpu").function
    x = normal(5, D, device="cpu").requires_grad_()
    results = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    assert_identical(results, function(x))
    with pytest.raises(nybl.Error, match="no gradients"):
        loss(results, x).backward()


def test_scales_keep_no_history():
    q = nybl.quantize(torch.nn.Parameter(normal(8, 32, device="cpu")), format="fp8")
    assert not q.scales.requires_grad
    assert not nybl.unpack(nybl.pack(q)).scales.requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_records_nothing(mode):
    w = torch.nn.Parameter(normal(8, 32, device="cpu"))
    with mode():
        packed = nybl.pack(w)
        assert not nybl.gemm(w, w, out=torch.empty(8, 8)).requires_grad
    assert not nybl.gemm(w.detach(), packed).requires_grad


def test_overwriting_a_saved_tensor_is_noticed():
    scale, saved = torch.ones(8, requires_grad=True), torch.ones(8, 8)
    product = (scale * saved).sum()
    nybl.gemm(torch.ones(8, 32), torch.ones(8, 32), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
