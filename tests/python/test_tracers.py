"""A tracer other than torch.compile either records a call or gets an error."""

import pytest
import torch
from checks import assert_identical
from operations import D, every_operation, make_call
from random_data import normal
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import nybl


@every_operation
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx(name, pre_dispatch):
    function = make_call(name, "cpu").function
    graph = make_fx(function, pre_dispatch=pre_dispatch)(normal(5, D, device="cpu"))
    x = normal(5, D, device="cpu")
    assert_identical(graph(x), function(x))


def test_packing_is_recorded():
    x, old, new = (normal(8, 64, device="cpu") for _ in range(3))
    graph = make_fx(lambda w: nybl.gemm(x, nybl.pack(w)))(old)
    assert_identical(graph(new), nybl.gemm(x, nybl.pack(new)))


@every_operation
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_an_error(name):
    function = make_call(name, "cpu").function
    with pytest.raises(nybl.Error, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda x: function(x)[0], normal(5, D, device="cpu"))


@every_operation
def test_fake_tensors_give_the_shapes(name):
    function, x = make_call(name, "cpu").function, normal(5, D, device="cpu")
    expected = [(result.shape, result.dtype) for result in function(x)]
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert [(r.shape, r.dtype) for r in function(mode.from_tensor(x))] == expected


@every_operation
def test_function_modes(name):
    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    call, x, seen = make_call(name, "cpu"), normal(5, D, device="cpu"), []
    expected = call.function(x)
    with Spy():
        results = call.function(x)
    assert getattr(torch.ops.nybl, call.operator).default in seen
    assert_identical(results, expected)
    with torch.device("meta"):  # A default device is no tracer, and is not the operands' device.
        results = call.function(x)
    assert_identical(results, expected)
