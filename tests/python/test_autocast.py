import pytest
import torch
from checks import assert_identical
from random_data import feed_forward, normal, weights

import nybl

every_product = pytest.mark.parametrize(
    "name", ["gemm", "grouped_gemm", "gemm_list", "swiglu", "moe"]
)


def product(name, device, dtype):
    """A function of x, and of what to do to the matrices and to the biases."""
    ffn = feed_forward(2, 64, 32, device=device, dtype=dtype, gpt_oss=True)
    ffn = ffn.map(biases=lambda bias: normal(*bias.shape, device=device, dtype=torch.float32))
    dense = feed_forward(64, 32, device=device, dtype=dtype)
    routing = nybl.route(normal(5, 2, device=device), 2)
    ends = torch.tensor([2, 5], dtype=torch.int32, device=device)
    return {
        "gemm": lambda x, w, b, **k: nybl.gemm(x, w(dense.up), b(ffn.up_bias[0]), **k),
        "grouped_gemm": lambda x, w, b, **k: nybl.grouped_gemm(
            x, w(ffn.up), ends, b(ffn.up_bias), **k
        ),
        "gemm_list": lambda x, w, b, **k: nybl.gemm_list([x], [w(dense.up)], **k)[0],
        "swiglu": lambda x, w, b, **k: nybl.swiglu(x, dense.map(w), **k),
        "moe": lambda x, w, b, **k: nybl.moe(x, ffn.map(w, b), *routing, **k),
    }[name]


def same(value):
    return value


@every_product
@pytest.mark.parametrize("x_type", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("w_type", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_operands_are_cast(device, name, x_type, w_type, low):
    def cast(tensor):
        return tensor.to(low)

    function, x = product(name, device, w_type), normal(5, 64, device=device, dtype=x_type)
    with torch.autocast(device, low):
        result, wide = function(x, same, same), function(x, same, same, out_dtype=torch.float32)
        assert result.dtype == torch.nn.functional.linear(x, x).dtype
    assert_identical(result, function(cast(x), cast, cast))
    assert_identical(wide, function(cast(x), cast, cast, out_dtype=torch.float32))


@pytest.mark.parametrize("name", ["gemm", "grouped_gemm", "swiglu", "moe"])
@pytest.mark.parametrize("w_type", [torch.float16, torch.float32, "mxfp4"])
def test_packed_weights_keep_their_type(name, w_type):
    def cast(tensor):
        return tensor.to(torch.bfloat16 if w_type == "mxfp4" else w_type)

    function, x = product(name, "cpu", w_type), torch.randn(5, 64)
    with torch.autocast("cpu", torch.bfloat16):
        result = function(x, nybl.pack, same)
    assert_identical(result, function(cast(x), nybl.pack, cast, out_dtype=torch.bfloat16))


def test_routing_and_conversions_are_not_cast():
    def results():
        return [*nybl.route(x, 2), nybl.dequantize(nybl.quantize(x)), nybl.unpack(nybl.pack(x))]

    x = torch.randn(64, 64)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = results()
    assert_identical(under_autocast, results())


def test_compiled_calls_are_cast_too():
    ffn = feed_forward(64, 32, device="cpu", dtype=torch.float32, gpt_oss=True)
    w, x = nybl.pack(weights(8, 64, device="cpu", dtype="mxfp4")), torch.randn(5, 64)

    def block(x):
        return nybl.gemm(nybl.swiglu(x, ffn), w)

    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for enabled in (True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            assert_identical(compiled(x), block(x))
            assert block(x).dtype == (torch.bfloat16 if enabled else torch.float32)
