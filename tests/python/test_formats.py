import copy
import pickle

import float64
import pytest
import torch
from checks import assert_identical, integers, shuffle_codes, shuffle_scales
from hypothesis import given
from hypothesis import strategies as st
from random_data import feed_forward, mxfp4, normal, weights

import nybl


@pytest.mark.parametrize(
    ("rounding", "scales"),
    [
        ("floor", [127, 127, 127, 127]),
        ("even", [127, 127, 127, 128]),
        ("rceil", [127, 127, 128, 128]),
        ("ceil", [127, 128, 128, 128]),
    ],
)
def test_scale_rules(device, rounding, scales):
    x = torch.tensor([4, 5, 6.5, 7], device=device)[:, None].expand(4, 32)
    assert nybl.quantize(x, rounding).scales.flatten().tolist() == scales


@given(leading=st.lists(st.integers(0, 3), max_size=3), half_k=st.integers(0, 50))
def test_quantize_picks_a_nearest_value(device, leading, half_k):
    x = normal(*leading, 2 * half_k, device=device, dtype=torch.float32)
    q = nybl.quantize(x)
    assert q.shape == x.shape
    values = nybl.dequantize(q)
    assert_identical(values, float64.decode(q).float())
    every_code = [nybl.MXFP4(torch.full_like(q.codes, 0x11 * c), q.scales) for c in range(16)]
    nearest = torch.stack([(float64.decode(option) - x).abs() for option in every_code]).amin(0)
    assert_identical((values.double() - x).abs(), nearest)


def test_native_dtypes_share_memory(device):
    q = mxfp4(4, 64, device=device)
    native = nybl.MXFP4(q.codes.view(torch.float4_e2m1fn_x2), q.scales.view(torch.float8_e8m0fnu))
    signed = nybl.MXFP4(q.codes.view(torch.int8), q.scales)
    assert native.codes.data_ptr() == signed.codes.data_ptr() == q.codes.data_ptr()
    assert_identical(nybl.dequantize(signed), float64.decode(q).float())
    assert native.shape == (4, 64)
    assert_identical(nybl.dequantize(native, torch.bfloat16), float64.decode(q).bfloat16())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "mxfp4"])
@pytest.mark.parametrize("shape", [(70, 94), (3, 17, 736), (0, 32), (5, 0)])
def test_unpack_returns_the_same_bytes(device, dtype, shape):
    w = weights(*shape, device=device, dtype=dtype)
    packed = nybl.pack(w)
    assert (packed.shape, packed.device) == (shape, w.device)
    assert nybl.pack(packed) is packed
    assert_identical(nybl.unpack(packed), w)


def test_packed_weights_are_a_copy(device):
    w = integers(16, 64, device=device)
    packed, original = nybl.pack(w), w.clone()
    w.zero_()
    assert_identical(nybl.unpack(packed), original)


def test_packed_weights_move_and_pickle(device):
    w = mxfp4(48, 96, device="cpu")
    packed = nybl.pack(w).to(device)
    assert packed.to(device) is packed
    for other in (packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert other.device.type == device
        assert_identical(nybl.unpack(other), w.to(device))


def test_feed_forward_round_trip(device):
    ffn = feed_forward(2, 64, 96, device="cpu", dtype="mxfp4", gpt_oss=True)
    back = nybl.unpack(nybl.pack(ffn.to(device))).to("cpu")
    for name in ("gate", "up", "down", "gate_bias", "up_bias", "down_bias", "alpha", "limit"):
        assert_identical(getattr(back, name), getattr(ffn, name))


@pytest.mark.parametrize(("n", "k"), [(256, 256), (48, 2880)])
def test_pack_converts_preshuffled_weights(device, n, k):
    w = mxfp4(n, k, device=device)
    shuffled = nybl.MXFP4(shuffle_codes(w.codes), shuffle_scales(w.scales), preshuffled=True)
    assert shuffled.shape == (n, k)
    assert_identical(nybl.unpack(nybl.pack(shuffled)), w)
