import float64
import pytest
import torch
from checks import assert_identical, column_major, integers, poisoned
from hypothesis import given
from hypothesis import strategies as st
from random_data import mxfp4

import nybl


@given(
    sizes=st.lists(st.sampled_from([0, 1, 3, 16, 70]), min_size=1, max_size=6),
    tail=st.integers(0, 9),
    kind=st.sampled_from(["bf16", "mxfp4", "both mxfp4"]),
    packed=st.booleans(),
)
def test_grouped_gemm(device, sizes, tail, kind, packed):
    rows, n, k = sum(sizes) + tail, 72, 96
    x = (mxfp4 if kind == "both mxfp4" else integers)(rows, k, device=device)
    w = (integers if kind == "bf16" else mxfp4)(len(sizes), n, k, device=device)
    bias = integers(len(sizes), n, device=device)
    ends = torch.tensor(sizes, device=device).cumsum(0).int()
    out = poisoned(rows, n, device=device)
    nybl.grouped_gemm(x, nybl.pack(w) if packed else w, ends, bias, out=out)
    groups = float64.groups_of(torch.arange(rows, device=device), ends)
    assert_identical(out, float64.grouped_gemm(x, w, groups, bias).float())


@given(
    shapes=st.lists(st.tuples(*[st.sampled_from([0, 5, 16, 72])] * 3), max_size=5),
    transposed=st.booleans(),
)
def test_gemm_list_with_factors(device, shapes, transposed):
    lay_out = column_major if transposed else torch.clone
    xs = [lay_out(integers(m, k, device=device)) for m, _, k in shapes]
    ws = [lay_out(integers(n, k, device=device)) for _, n, k in shapes]
    outs = [integers(m, n, device=device, dtype=torch.float32) for m, n, _ in shapes]
    alphas = [index + 1 for index in range(len(shapes))]
    expected = [
        (alpha * float64.gemm(x, w) + 0.5 * out).float()
        for x, w, out, alpha in zip(xs, ws, outs, alphas, strict=True)
    ]
    results = nybl.gemm_list(xs, ws, alphas, 0.5, out=outs)
    assert all(result is out for result, out in zip(results, outs, strict=True))
    assert_identical(results, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gemm_list_allocates(device, dtype):
    xs = [integers(m, 64, device=device, dtype=dtype) for m in (3, 130)]
    ws = [integers(n, 64, device=device, dtype=dtype) for n in (64, 8)]
    expected = [float64.gemm(x, w).to(dtype) for x, w in zip(xs, ws, strict=True)]
    assert_identical(nybl.gemm_list(xs, ws), expected)
    assert_identical(nybl.gemm_list(xs, ws, alpha=torch.ones(2)), expected)
    last = nybl.configs("gemm_list", xs, ws)[-1]
    assert_identical(nybl.gemm_list(xs, ws, config=last), expected)


def test_grouped_configs(device):
    x, w = integers(20, 128, device=device), integers(2, 64, 128, device=device)
    ends = torch.tensor([20, 20], dtype=torch.int32, device=device)
    last = nybl.configs("grouped_gemm", x, w)[-1]
    assert_identical(nybl.grouped_gemm(x, w, ends, config=last), float64.gemm(x, w[0]).bfloat16())
