"""Streams, CUDA graphs and the order of launches."""

import float64
import pytest
import torch
from checks import assert_identical, integers
from operations import D, every_operation, make_call
from random_data import feed_forward, mxfp4, normal

import nybl

pytestmark = pytest.mark.gpu


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def check_replays(function, refresh):
    graph, results = capture(function)
    for _ in range(12):
        refresh()
        for result in results:
            result.fill_(torch.nan if result.is_floating_point() else -7)
        graph.replay()
        assert_identical(results, function())


@every_operation
def test_replay_with_new_activations(name):
    function, x = make_call(name, "cuda").function, normal(9, D, device="cuda")
    check_replays(lambda: function(x), x.normal_)


@pytest.mark.parametrize("tokens", [1, 50, 700])
def test_replay_with_new_ids(tokens):
    ffn = nybl.pack(feed_forward(8, 512, 736, device="cuda", dtype="mxfp4", gpt_oss=True))
    x, weights = normal(tokens, 512, device="cuda"), torch.rand(tokens, 3, device="cuda")
    ids = torch.zeros(tokens, 3, dtype=torch.int32, device="cuda")
    check_replays(
        lambda: [nybl.moe(x, ffn, ids, weights)], lambda: (x.normal_(), ids.random_(-1, 9))
    )


def test_replay_with_new_ends():
    x, w = normal(300, 256, device="cuda"), normal(6, 192, 256, device="cuda")
    ends = torch.zeros(6, dtype=torch.int32, device="cuda")
    check_replays(
        lambda: [nybl.grouped_gemm(x, w, ends)],
        lambda: ends.copy_(torch.randint(301, (6,)).sort().values),
    )


def test_replay_chooses_the_tier_again():
    x, w = mxfp4(512, 1024, device="cuda"), mxfp4(512, 1024, device="cuda")
    lowest_scales = iter([124, 100, 117] * 4)
    check_replays(lambda: [nybl.gemm(x, w)], lambda: w.scales.random_(next(lowest_scales), 128))


def test_calls_run_on_the_current_stream():
    x, w = integers(16, 4096, device="cuda"), mxfp4(256, 4096, device="cuda")
    expected, late_x = float64.gemm(x, w).float(), torch.zeros_like(x)
    nybl.gemm(late_x, w, out_dtype=torch.float32)  # Loading a kernel may synchronise.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late_x.copy_(x)
        result = nybl.gemm(late_x, w, out_dtype=torch.float32)
    torch.cuda.synchronize()
    assert_identical(result, expected)


def test_workspace_returns_to_torch():
    x, w = mxfp4(1024, 1024, device="cuda"), mxfp4(1024, 1024, device="cuda")
    out = nybl.gemm(x, w)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    nybl.gemm(x, w, out=out)
    assert torch.cuda.memory_allocated() == before < torch.cuda.max_memory_allocated()


def check_sees_each_write(write, compute, replays):
    """`write(0)` and `write(1)` take turns to change an operand, each just before `compute`."""
    expected = []
    for version in range(2):
        write(version)
        torch.cuda.synchronize()
        expected.append(compute(out=None))
        torch.cuda.synchronize()
    assert not torch.equal(*expected)
    expected = torch.stack(expected * 50)
    outs = torch.empty_like(expected)

    def alternate():
        for step, out in enumerate(outs):
            write(step % 2)
            compute(out=out)

    graph, _ = capture(alternate)  # Without one, the host is too slow for kernels to overlap.
    for _ in range(replays):
        graph.replay()
        assert torch.equal(outs, expected)


def memory_of(operand):
    if isinstance(operand, nybl.Packed):
        return operand.storage
    return operand.codes if isinstance(operand, nybl.MXFP4) else operand


@pytest.mark.parametrize("written", ["x", "w"])
@pytest.mark.parametrize("kind", ["bf16", "mxfp4", "packed", "both mxfp4"])
def test_launching_too_early(kind, written):
    """A kernel writes an operand and the GEMM follows at once, 10,000 times."""
    makers = {
        "x": lambda: (mxfp4 if kind == "both mxfp4" else integers)(16, 2048, device="cuda"),
        "w": lambda: (integers if kind == "bf16" else mxfp4)(1024, 2048, device="cuda"),
    }
    if kind == "packed":
        makers["w"] = lambda: nybl.pack(mxfp4(1024, 2048, device="cuda"))
    operands = {name: make() for name, make in makers.items()}
    target = memory_of(operands[written])
    versions = [memory_of(makers[written]()) for _ in range(2)]

    def write(version):
        torch.mul(versions[version], 1, out=target)  # A kernel, which `copy_` is not.

    check_sees_each_write(write, lambda out: nybl.gemm(**operands, out=out), replays=100)


@pytest.mark.parametrize("written", ["gate", "down"])
@pytest.mark.parametrize("experts", [(), (2,)])
def test_a_layer_launching_too_early(experts, written):
    """The second product loads weights early. Their writer here lets its successors start early."""
    ffn = feed_forward(*experts, 1024, 1024, device="cuda")
    x = normal(16, 1024, device="cuda")
    routing = nybl.route(normal(16, 2, device="cuda"), 2)
    target = getattr(ffn, written)[0] if experts else getattr(ffn, written)
    factors = [normal(len(target), 2048, device="cuda", std=0.03) for _ in range(2)]
    basis = normal(1024, 2048, device="cuda", std=0.03)

    def write(version):
        nybl.gemm(factors[version], basis, out=target)

    def layer(out):
        return nybl.moe(x, ffn, *routing, out=out) if experts else nybl.swiglu(x, ffn, out=out)

    check_sees_each_write(write, layer, replays=20)
