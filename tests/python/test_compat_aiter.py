import float64
import pytest
import torch
from checks import assert_identical, column_major, poisoned, shuffle_codes, shuffle_scales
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
