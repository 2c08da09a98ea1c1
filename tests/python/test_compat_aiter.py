import inspect

import float64
import pytest
import torch
from checks import assert_identical, column_major, integers, poisoned, shuffle_codes, shuffle_scales
from random_data import mxfp4, normal

import nybl
from nybl.compat import aiter

GFX950_CONFIG = {
    "BLOCK_SIZE_M": 8,
    "BLOCK_SIZE_N": 64,
    "BLOCK_SIZE_K": 512,
    "GROUP_SIZE_M": 1,
    "cache_modifier": ".cg",
    "NUM_KSPLIT": 4,
}


def folded(shuffled, rows):
    return shuffled.view(len(shuffled) // rows, -1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("config", [None, GFX950_CONFIG, {"NUM_KSPLIT": 2}])
def test_gemm(device, dtype, config):
    x, w = mxfp4(7, 2112, device=device), mxfp4(80, 2112, device=device)
    operands = (x.codes, w.codes, column_major(x.scales, 256), column_major(w.scales))
    expected = float64.gemm(x, w).to(dtype)
    assert_identical(aiter.gemm_afp4wfp4(*operands, dtype, config=config), expected)
    y = poisoned(7, 80, device=device, dtype=dtype)
    assert aiter.gemm_afp4wfp4(*operands, dtype, y, config) is y
    assert_identical(y, expected)


def test_skip_reduce(device):
    x, w = mxfp4(7, 2112, device=device), mxfp4(80, 2112, device=device)
    operands = (x.codes, w.codes, x.scales, w.scales)
    y = poisoned(7, 80, device=device, dtype=torch.bfloat16)
    parts = aiter.gemm_afp4wfp4(*operands, y=y, config=GFX950_CONFIG, skip_reduce=True)
    assert parts.shape == (3, 7, 80)
    assert y.isnan().all()
    assert_identical(parts.sum(0), float64.gemm(x, w).float())
    assert aiter.gemm_afp4wfp4(*operands, y=y, skip_reduce=True) is y


@pytest.mark.parametrize("m", [1, 31, 32, 70])
@pytest.mark.parametrize("k", [512, 2880])
def test_preshuffled(device, m, k):
    x, w = mxfp4(m, k, device=device), mxfp4(96, k, device=device)
    expected = float64.gemm(x, w).bfloat16()
    shuffled_x_scales = folded(shuffle_scales(x.scales), 32)
    x_scales = shuffled_x_scales if m >= 32 else x.scales
    codes, w_scales = folded(shuffle_codes(w.codes), 16), folded(shuffle_scales(w.scales), 32)[:3]
    for gemm in (aiter.gemm_afp4wfp4_preshuffle, aiter.gemm_afp4wfp4_preshuffled_weight_scales):
        assert_identical(gemm(x.codes, codes, x_scales, w_scales), expected)
    result = aiter.gemm_afp4wfp4_preshuffled_scales(x.codes, w.codes, shuffled_x_scales, w_scales)
    assert_identical(result, expected)
    with pytest.raises(nybl.Error, match="w_scales"):
        aiter.gemm_afp4wfp4_preshuffle(x.codes, codes, x_scales, w_scales[:2])


@pytest.mark.parametrize("shape", [(1, 4), (2, 28), (128, 68), (256, 32), (160, 40), (280, 20)])
def test_quantiser(device, shape):
    x = normal(*shape, device=device)
    codes, scales = aiter.dynamic_mxfp4_quant(x)
    assert scales.stride() == (1, shape[0])
    assert_identical(nybl.MXFP4(codes, scales), nybl.quantize(x, "even"))


def test_a_hint_hides_no_error():
    x, w = mxfp4(2, 64, device="cpu"), mxfp4(2, 32, device="cpu")
    with pytest.raises(nybl.Error, match="gemm"):
        aiter.gemm_afp4wfp4(x.codes, w.codes, x.scales, w.scales, config=GFX950_CONFIG)


SIGNATURES = {
    "gemm_afp4wfp4": "x w x_scales w_scales dtype y config skip_reduce backend",
    "gemm_afp4wfp4_preshuffle": "x_fp4 w_preshuf x_scales w_scales dtype y config skip_reduce",
    "gemm_a16wfp4": "x w w_scales atomic_add dtype y config",
    "gemm_a16wfp4_preshuffle": "x w w_scales prequant dtype y config skip_reduce",
    "batched_gemm_afp4wfp4": "x w x_scales w_scales dtype y config",
    "batched_gemm_a16wfp4": "x w w_scales dtype y config transpose_bm prequant y_scale",
    "gemm_a4w4": "A B A_scale B_scale bias dtype alpha beta bpreshuffle apreshuffle"
    " global_A_scale global_B_scale",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_have_aiters_names_and_order(name):
    assert inspect.getfullargspec(getattr(aiter, name)).args == SIGNATURES[name].split()


def test_backend(device):
    x, w = mxfp4(7, 96, device=device), mxfp4(24, 96, device=device)
    operands = (x.codes, w.codes, x.scales, w.scales)
    for backend in ("gluon", "triton", None):
        result = aiter.gemm_afp4wfp4(*operands, backend=backend)
        assert_identical(result, float64.gemm(x, w).bfloat16())
    with pytest.raises(nybl.Error, match="backend"):
        aiter.gemm_afp4wfp4(*operands, backend="ck")


@pytest.mark.parametrize("m", [6, 48])
def test_a4w4(device, m):
    x, w = mxfp4(m, 320, device=device), mxfp4(80, 320, device=device)
    exact = float64.gemm(x, w)
    scales = shuffle_scales(x.scales), shuffle_scales(w.scales)
    operands = (x.codes, shuffle_codes(w.codes), *scales)
    assert_identical(aiter.gemm_a4w4(*operands), exact.bfloat16())
    result = aiter.gemm_a4w4(x.codes.view(2, m // 2, -1), *operands[1:], dtype=torch.float16)
    assert_identical(result, exact.half().view(2, m // 2, 80))
    result = aiter.gemm_a4w4(x.codes, w.codes, *scales, bpreshuffle=False)
    assert_identical(result, exact.bfloat16())
    if m % 16 == 0:
        result = aiter.gemm_a4w4(shuffle_codes(x.codes), *operands[1:], apreshuffle=True)
        assert_identical(result, exact.bfloat16())
    for rows in (1, m):
        bias = integers(rows, 80, device=device, dtype=torch.float32)
        result = aiter.gemm_a4w4(*operands, bias, alpha=0.5, beta=3)
        assert_identical(result, (exact / 2 + 3 * bias).bfloat16())

    with pytest.raises(nybl.Error, match="beta"):
        aiter.gemm_a4w4(*operands, bias)
    with pytest.raises(nybl.Error, match="NVFP4"):
        aiter.gemm_a4w4(*operands, global_A_scale=torch.ones(1))
    with pytest.raises(nybl.Error, match="A_scale"):
        aiter.gemm_a4w4(*operands[:2], x.scales, scales[1])
    with pytest.raises(nybl.Error, match="K = 64"):
        aiter.gemm_a4w4(x.codes[:, :32], *operands[1:])


def lossy_integers(*shape, device):
    """MXFP4 cannot hold them, and yet every sum is exact."""
    return torch.randint(-7, 8, shape, device=device).bfloat16()


def test_a16wfp4_quantises_x(device):
    x, w = lossy_integers(5, 512, device=device), mxfp4(48, 512, device=device)
    exact, unquantised = float64.gemm(nybl.quantize(x), w), float64.gemm(x, w)
    assert not torch.equal(exact.bfloat16(), unquantised.bfloat16())
    assert_identical(aiter.gemm_a16wfp4(x, w.codes, w.scales), exact.bfloat16())
    assert_identical(aiter.gemm_a16wfp4(x, w.codes, w.scales, True, torch.float32), exact.float())
    y = torch.full((5, 48), 3.0, device=device)
    assert aiter.gemm_a16wfp4(x, w.codes, w.scales, atomic_add=True, y=y) is y
    assert_identical(y, exact.float() + 3)
    assert aiter.gemm_a16wfp4(x, w.codes, w.scales, y=y, config=GFX950_CONFIG) is y
    assert_identical(y, exact.float())
    with pytest.raises(nybl.Error, match="y: expected shape"):
        aiter.gemm_a16wfp4(x[:1], w.codes, w.scales, atomic_add=True, y=y)

    weights = folded(shuffle_codes(w.codes), 16), folded(shuffle_scales(w.scales), 32)
    assert_identical(aiter.gemm_a16wfp4_preshuffle(x, *weights), exact.bfloat16())
    assert_identical(aiter.gemm_a16wfp4_preshuffle(x, *weights, False), unquantised.bfloat16())


def batched_reference(x, w):
    def matrix(q, b):
        return nybl.MXFP4(q.codes[b], q.scales[b]) if isinstance(q, nybl.MXFP4) else q[b]

    return torch.stack([float64.gemm(matrix(x, b), matrix(w, b)) for b in range(w.shape[0])])


@pytest.fixture(params=["grouped", "one by one"])
def batch_route(request, monkeypatch):
    """The second is gfx950's."""
    if request.param == "one by one":
        monkeypatch.setattr(aiter, "is_on_rocm", lambda tensor: True)
    monkeypatch.delattr(aiter, "gemm" if request.param == "grouped" else "grouped_gemm")


def test_batched_afp4wfp4(device, batch_route):
    x, w = mxfp4(3, 5, 96, device=device), mxfp4(3, 24, 96, device=device)
    operands, exact = (x.codes, w.codes, x.scales, w.scales), batched_reference(x, w)
    assert_identical(aiter.batched_gemm_afp4wfp4(*operands), exact.bfloat16())
    y = poisoned(5, 3, 24, device=device, dtype=torch.float16).transpose(0, 1)
    assert aiter.batched_gemm_afp4wfp4(*operands, torch.float16, y, GFX950_CONFIG) is y
    assert_identical(y, exact.half())
    with pytest.raises(nybl.Error, match="3 matrices"):
        aiter.batched_gemm_afp4wfp4(x.codes, w.codes[:2], x.scales, w.scales[:2])
    with pytest.raises(nybl.Error, match="y: expected shape"):
        aiter.batched_gemm_afp4wfp4(*operands, y=y.transpose(0, 1))


def test_batched_a16wfp4(device, batch_route):
    x = lossy_integers(5, 3, 128, device=device).transpose(0, 1)  # As attention's heads come.
    w = mxfp4(3, 24, 128, device=device)
    operands, exact = (x, w.codes, w.scales), batched_reference(nybl.quantize(x), w)
    assert_identical(aiter.batched_gemm_a16wfp4(*operands), exact.bfloat16())
    result = aiter.batched_gemm_a16wfp4(*operands, transpose_bm=True)
    assert result.is_contiguous()
    assert_identical(result, exact.bfloat16().transpose(0, 1))
    result = aiter.batched_gemm_a16wfp4(*operands, prequant=False)
    assert_identical(result, batched_reference(x, w).bfloat16())

    y = poisoned(3, 5, 24, device=device).to(torch.float8_e4m3fn)
    y_scale = torch.tensor([8.0], device=device)
    assert aiter.batched_gemm_a16wfp4(*operands, y=y, y_scale=y_scale) is y
    assert_identical(y.float(), (exact / 8).float().to(y.dtype).float())
    assert aiter.batched_gemm_a16wfp4(x[:, :0], w.codes, w.scales).shape == (3, 0, 24)
