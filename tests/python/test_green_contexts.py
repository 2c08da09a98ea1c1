"""A part of a GPU, as torch's green contexts give one."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import float64
import pytest
import torch
from checks import assert_identical, assert_rows_close, integers
from random_data import feed_forward, normal

import nybl

pytestmark = pytest.mark.gpu

SMS = 16


@pytest.fixture(scope="module")
def green():
    from torch.cuda.green_contexts import GreenContext

    torch.zeros(1, device="cuda")  # A green context is cut from the primary one.
    return GreenContext.create(num_sms=SMS, device_id=0)


def current_context():
    found = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(found)) == 0
    return found.value


def test_a_threads_first_call_keeps_its_context(green):
    x, w = integers(16, 512, device="cuda"), integers(256, 512, device="cuda")
    out = torch.full((16, 256), torch.nan, device="cuda")
    torch.cuda.synchronize()

    def first_call():
        green.set_context()
        before = current_context()
        nybl.gemm(x, w, out=out)
        after = current_context()
        torch.cuda.current_stream().synchronize()
        green.pop_context()
        return before, after

    with ThreadPoolExecutor(1) as pool:
        before, after = pool.submit(first_call).result()
    assert after == before != current_context()
    assert_identical(out, float64.gemm(x, w).float())


@pytest.mark.parametrize("config", [None, nybl.Config(cluster=(2, 1))])
def test_plans_follow_the_streams_sms(green, config):
    x, w = integers(2048, 512, device="cuda"), integers(4096, 512, device="cuda")
    expected = float64.gemm(x, w).float()
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    torch.cuda.synchronize()

    def blocks():
        options = {"config": config, "out_dtype": torch.float32}
        assert_identical(nybl.gemm(x, w, **options), expected)
        return max(step.blocks for step in nybl.explain("gemm", x, w, **options))

    for _ in range(2):  # The part goes first, and then each goes after the other.
        with torch.cuda.stream(green.Stream()):
            assert blocks() <= SMS
        assert 0.9 * sms <= blocks() <= sms


@pytest.mark.parametrize("dtype", [torch.bfloat16, "mxfp4", "fp8"])
@pytest.mark.parametrize("tokens", [2, 600])
def test_layers_on_several_streams_and_parts_at_once(green, dtype, tokens):
    ffn = feed_forward(160, 512, 256, device="cuda", dtype=dtype)
    x = normal(tokens, 512, device="cuda")
    routing = nybl.route(normal(tokens, 160, device="cuda"), 4)
    arguments = (x, nybl.pack(ffn), *routing)
    config = nybl.Config(cluster=(1, 1), split_k=1) if tokens > 32 else None
    streams = [green.Stream(), green.Stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    outs = [[torch.full_like(x, torch.nan) for _ in range(8)] for _ in streams]
    torch.cuda.synchronize()
    for turn in range(8):
        for stream, own in zip(streams, outs, strict=True):
            with torch.cuda.stream(stream):
                steps = nybl.explain("moe", *arguments, config=config)
                assert any(s.has_head_start if config else s.kernel == "fused_layer" for s in steps)
                nybl.moe(*arguments, config=config, out=own[turn])
    for stream in streams:
        stream.synchronize()
    for own in outs:
        assert_rows_close(own[0], float64.moe(x, ffn, *routing), 6e-3)
        assert_identical(own[1:], own[:1] * 7)
