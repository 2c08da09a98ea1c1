from concurrent.futures import ThreadPoolExecutor

import float64
import pytest
import torch
from checks import (
    WEIGHT_TYPES,
    assert_identical,
    assert_rows_close,
    column_major,
    integers,
    poisoned,
)
from hypothesis import given
from hypothesis import strategies as st
from random_data import mxfp4, normal, weights

import nybl


@given(
    leading=st.lists(st.integers(0, 4), max_size=3),
    n=st.integers(0, 70),
    half_k=st.integers(0, 70),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    quantized=st.tuples(st.booleans(), st.booleans()),
    packed=st.booleans(),
    biased=st.booleans(),
)
def test_any_shape(device, leading, n, half_k, dtype, quantized, packed, biased):
    k = 2 * half_k
    w = mxfp4(n, k, device=device) if quantized[0] else integers(n, k, device=device, dtype=dtype)
    x = integers(*leading, k, device=device, dtype=dtype)
    if all(quantized):
        x = mxfp4(*leading, k, device=device)
    bias = integers(n, device=device, dtype=torch.float32) if biased else None
    out = poisoned(*leading, n, device=device)
    assert nybl.gemm(x, nybl.pack(w) if packed else w, bias, out=out) is out
    assert_identical(out, float64.gemm(x, w, bias).float())


@given(
    leading=st.lists(st.integers(0, 3), max_size=4),
    n=st.integers(0, 20),
    half_k=st.integers(0, 20),
    form=st.sampled_from([lambda w: w, nybl.pack, lambda w: nybl.dequantize(w).bfloat16()]),
    contiguous=st.booleans(),
)
def test_a_new_result_keeps_the_leading_sizes(device, leading, n, half_k, form, contiguous):
    w = mxfp4(n, 2 * half_k, device=device)
    x = integers(*leading, 2, 2 * half_k, device=device).select(-2, 1)
    result = nybl.gemm(x.contiguous() if contiguous else x, form(w))
    assert result.is_contiguous()
    assert_identical(result, float64.gemm(x, w).bfloat16())


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_precision(device, dtype):
    x, w = normal(33, 2880, device=device), weights(200, 2880, device=device, dtype=dtype)
    for precision, tolerance in (("full", 2e-5), ("fast", 4e-2)):
        result = nybl.gemm(x, w, out_dtype=torch.float32, precision=precision)
        assert_rows_close(result, float64.gemm(x, w), tolerance)


def test_output_type(device):
    x, w = integers(2, 32, device=device, dtype=torch.float16), mxfp4(3, 32, device=device)
    assert nybl.gemm(x, w).dtype == torch.float16
    assert nybl.gemm(nybl.quantize(x), w).dtype == torch.bfloat16
    assert nybl.gemm(x, w, out_dtype=torch.float32).dtype == torch.float32
    assert nybl.gemm(x, w, out=poisoned(2, 3, device=device)).dtype == torch.float32
    assert nybl.gemm(x, w).device == x.device


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[1, :, 1:],
        lambda t: t[1].T,
        lambda t: t[::2, 0, ::2],
        lambda t: t.transpose(0, 1),
        lambda t: t[:, :5, :7],
    ],
)
def test_views_of_input_and_output(device, view):
    x = view(integers(6, 10, 12, device=device))
    w = integers(x.shape[-1], x.shape[-1], device=device).T
    whole = poisoned(6, 10, 12, device=device)
    expected = whole.clone()
    view(expected).copy_(float64.gemm(x, w))
    nybl.gemm(x, w, out=view(whole))
    assert_identical(whole, expected)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("leading", [(), (5,), (0,), (5, 1), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_subclasses_are_read_like_plain_tensors(device, leading, dtype):
    x = integers(2, *leading, 64, device=device, dtype=dtype)[1]
    w = integers(64, 24, device=device, dtype=dtype).T
    bias = integers(48, device=device, dtype=torch.float32)[1::2]
    expected = (x.double() @ w.double().T + bias).to(dtype)
    assert_identical(nybl.gemm(x, torch.nn.Parameter(w, requires_grad=False), bias), expected)
    result = nybl.gemm(*(tensor.as_subclass(Tagged) for tensor in (x, w, bias)))
    assert type(result) is Tagged
    assert_identical(result.as_subclass(torch.Tensor), expected)


def test_a_new_result_is_an_ordinary_tensor(device):
    x, w = integers(2, 1, 64, device=device), integers(8, 64, device=device)
    result = nybl.gemm(x, w)
    assert (result.stride(), result.device, result.is_inference()) == ((8, 8, 1), x.device, False)
    assert result.resize_(100).numel() == 100
    with torch.inference_mode():
        assert nybl.gemm(x, w).is_inference()


def test_broadcast_rows(device):
    x, w = integers(1, 64, device=device).expand(5, 64), integers(8, 64, device=device)
    assert_identical(nybl.gemm(x, w), float64.gemm(x, w).bfloat16())


def test_operands_are_not_copied(device):
    x, w = integers(4, 64, device=device), mxfp4(8, 64, device=device)
    codes = column_major(w.codes)
    view = nybl.MXFP4(codes, w.scales)
    codes.zero_()
    assert not nybl.gemm(x, view).any()


def test_configs_are_usable(device):
    x, w = integers(20, 1024, device=device), nybl.pack(q := mxfp4(136, 1024, device=device))
    configs = nybl.configs("gemm", x, w)
    assert len(set(configs)) == len(configs) > 1
    for config in [*configs, nybl.Config(), nybl.Config(split_k=2)]:
        out = poisoned(20, 136, device=device)
        assert_identical(nybl.gemm(x, w, out=out, config=config), float64.gemm(x, q).float())


def test_batch_invariance(device):
    x, w = normal(257, 2048, device=device), nybl.pack(mxfp4(128, 2048, device=device))
    options = {"batch_invariant": True, "out_dtype": torch.float32}
    whole = nybl.gemm(x, w, **options)
    for rows in (1, 4, 16, 64):
        assert_identical(nybl.gemm(x[-rows:], w, **options), whole[-rows:])


def test_threads(device):
    w = mxfp4(96, 512, device=device)
    xs = [integers(rows, 512, device=device) for rows in range(1, 33)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: nybl.gemm(x, w, out_dtype=torch.float32), xs))
    assert_identical(results, [float64.gemm(x, w).float() for x in xs])


def test_tuning_table(tmp_path):
    x, w = torch.randn(4, 4096), torch.randn(64, 4096)
    default = nybl.gemm(x, w)
    split = nybl.gemm(x, w, config=nybl.Config(split_k=8))
    assert not torch.equal(default, split)  # So the bits show which Config ran.
    (path := tmp_path / "tuning.csv").write_text(
        "backend,operation,x,w,precision,experts,n,k,m,tile_m,tile_n,tile_k,split_k,"
        "cluster_m,cluster_n,tensormap_update,version\n"
        "cpu,gemm,f32,f32,full,1,64,4096,4,,,,8,,,,1\n"
        "cpu,gemm,f32,f32,full,1,64,4096,8,,,,many,,,,1\n"
    )
    try:
        (skipped,) = nybl.load_tuning(path)
        assert skipped.startswith(f"{path}:3: ")
        with pytest.raises(nybl.Error, match="absent"):
            nybl.load_tuning(tmp_path / "absent.csv")
        assert_identical(nybl.gemm(x, w), split)
    finally:
        nybl.clear_tuning()
    assert_identical(nybl.gemm(x, w), default)
