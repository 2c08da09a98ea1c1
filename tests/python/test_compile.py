import pytest
import torch
from checks import assert_identical
from operations import D, every_operation, make_call
from random_data import feed_forward, normal
from torch.utils._python_dispatch import TorchDispatchMode

import nybl


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls[operator] = args
        return operator(*args, **(kwargs or {}))


@every_operation
def test_opcheck(name):
    call = make_call(name, "cpu")
    with Recorder() as recorder:
        call.function(normal(5, D, device="cpu"))
    operator = getattr(torch.ops.nybl, call.operator).default
    torch.library.opcheck(operator, recorder.calls[operator])


@every_operation
def test_fullgraph_with_changing_batch(name):
    function = make_call(name, "cpu").function
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for tokens in (5, 9, 17):
        x = normal(tokens, D, device="cpu")
        assert_identical(compiled(x), function(x))


@every_operation
def test_no_call_makes_a_size(name, monkeypatch):
    """torch 2.6 cannot trace that once a size varies. Later versions can, and so would hide it."""
    function, x = make_call(name, "cpu").function, normal(5, D, device="cpu")
    expected = function(x)
    with monkeypatch.context() as patch, Recorder():
        patch.setattr(torch, "Size", type("Size", (), {}))  # It takes no arguments.
        results = function(x)
    assert_identical(results, expected)


def test_a_block_made_while_compiling():
    def block(x, both, down):
        return nybl.swiglu(x, nybl.FeedForward(*both.chunk(2), down, limit=3.0, up_offset=1))

    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for tokens, hidden in ((5, 32), (9, 48)):
        shapes = ((tokens, 64), (2 * hidden, 64), (64, hidden))
        arguments = [normal(*shape, device="cpu") for shape in shapes]
        assert_identical(compiled(*arguments), block(*arguments))


def test_inductor_with_weights_as_arguments(device):
    def block(x, router, experts, shared):
        ids, weights = nybl.route(nybl.gemm(x, router), 2)
        return nybl.swiglu(nybl.moe(x, experts, ids, weights), shared)

    mode = "reduce-overhead" if device == "cuda" else None
    compiled = torch.compile(block, fullgraph=True, mode=mode)
    # New weights on every call: nothing of the first may be baked in.
    for _ in range(4):
        arguments = (
            normal(7, 64, device=device),
            nybl.quantize(normal(4, 64, device=device)),
            nybl.pack(feed_forward(4, 64, 96, device=device, dtype="mxfp4", gpt_oss=True)),
            nybl.pack(feed_forward(64, 32, device=device)),
        )
        assert_identical(compiled(*arguments), block(*arguments))
