"""FP8, NVFP4 and INT4: their values, their conversions and their views."""

import copy
import pickle

import pytest
import scaled
import torch
from checks import assert_identical
from hypothesis import given, settings
from hypothesis import strategies as st
from scaled import ALL, KINDS, decode, every_kind, random_matrix

import nybl


@every_kind
@pytest.mark.parametrize("shape", [(130, 160), (3, 5, 32), (2, 2, 33, 64), (0, 32), (2, 5, 0)])
def test_dequantize(device, kind, shape):
    q = random_matrix(*shape, **kind)
    assert q.shape == shape
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert_identical(nybl.dequantize(q.to(device), dtype).cpu(), decode(q).float().to(dtype))


@every_kind
@settings(max_examples=8)
@given(leading=st.lists(st.integers(1, 2), max_size=2), n=st.integers(1, 140), k=st.integers(1, 80))
def test_quantize_follows_the_rules(device, kind, leading, n, k):
    k = {"fp8": 2 * k - 1, "nvfp4": 2 * k, "int4": 32 * (k % 5 + 1)}[kind["format"]]
    x = (torch.randn(*leading, n, k) * torch.randn(*leading, n, 1).exp()).bfloat16()
    x[..., 1::4, :32] = 0
    x[..., 2::4, :] = x[..., 2::4, :].abs()
    assert_identical(nybl.quantize(x.to(device), **kind).to("cpu"), scaled.quantize(x, **kind))


@pytest.mark.parametrize("group", [64, 128, 70])
def test_other_groups(device, group):
    x = torch.randn(5, 70 if group == 70 else 256, dtype=torch.float16)
    q = nybl.quantize(x.to(device), format="int4", group=group).to("cpu")
    assert q.group == group
    assert_identical(q, scaled.quantize(x, "int4", group=group, scale_dtype=torch.float16))


@every_kind
def test_a_vector_is_one_row(device, kind):
    x = torch.randn(160, device=device)
    expected = nybl.dequantize(nybl.quantize(x[None], **kind))[0]
    assert_identical(nybl.dequantize(nybl.quantize(x, **kind)), expected)


@pytest.mark.parametrize("fault", [torch.nan, -torch.inf])
@pytest.mark.parametrize(
    ("kind", "width"),
    [({"format": "fp8", "block": (1, 32)}, 32), (KINDS["nvfp4"], 16), (KINDS["int4"], 32)],
)
def test_a_fault_makes_its_block_nan(device, kind, width, fault):
    x = torch.randn(3, 64)
    x[1, 3] = fault
    expected = torch.zeros(3, 64, dtype=torch.bool)
    expected[1, :width] = True
    assert_identical(nybl.dequantize(nybl.quantize(x.to(device), **kind)).isnan().cpu(), expected)


def test_torchs_types_share_memory():
    fp8, nvfp4 = (random_matrix(4, 64, **KINDS[name]) for name in ("fp8-32x64-e8m0", "nvfp4"))
    assert fp8.values.dtype == nvfp4.scales.dtype == torch.float8_e4m3fn
    twins = (
        nybl.FP8(fp8.values.view(torch.uint8), fp8.scales.view(torch.float8_e8m0fnu), fp8.block),
        nybl.NVFP4(
            nvfp4.codes.view(torch.float4_e2m1fn_x2),
            nvfp4.scales.view(torch.uint8),
            nvfp4.global_scale,
        ),
    )
    for q, twin in zip((fp8, nvfp4), twins, strict=True):
        assert_identical(twin, q)
        assert twin.scales.data_ptr() == q.scales.data_ptr()
    assert twins[0].values.data_ptr() == fp8.values.data_ptr()


@every_kind
@pytest.mark.parametrize("shape", [(70, 96), (3, 130, 288), (0, 40, 32)])
def test_packing_keeps_the_bytes(device, kind, shape):
    old, new = (random_matrix(*shape, **kind) for _ in range(2))
    packed = nybl.pack(old).to(device)
    assert (packed.shape, packed.format, packed.dtype) == (shape, kind["format"], None)
    assert packed.nbytes == nybl.packed_size(old.to(device))
    for twin in (packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert twin.device.type == device
        assert_identical(nybl.unpack(twin).to("cpu"), old)
    address = packed.storage.data_ptr()
    assert nybl.pack(new.to(device), out=packed).storage.data_ptr() == address
    assert_identical(nybl.unpack(packed).to("cpu"), new)


@every_kind
def test_experts_move_with_their_scales(device, kind):
    w = random_matrix(3, 40, 96, **kind)
    packed = nybl.pack(w.to(device))
    packed.storage[[0, 2]] = packed.storage[[2, 0]]
    assert_identical(decode(nybl.unpack(packed)), decode(w).flip(0))


@every_kind
def test_another_kind_overwrites_nothing(kind):
    w = random_matrix(40, 96, **kind)
    packed = nybl.pack(w)
    for other in KINDS.values():
        if other != kind:
            new = random_matrix(40, 96, **other)
            for source in (new, nybl.pack(new)):
                with pytest.raises(nybl.Error, match="pack: out: expected packed"):
                    nybl.pack(source, out=packed)
    assert_identical(nybl.unpack(packed), w)


@pytest.mark.parametrize("kind", [*KINDS.values(), {}], ids=[*KINDS, "mxfp4"])
@given(dim=st.integers(-3, 2), cuts=st.lists(st.integers(0, 9), min_size=2, max_size=2))
def test_narrow(kind, dim, cuts):
    q = nybl.quantize(torch.randn(3, 270, 288), **kind)
    start, end = (min(cut * (32 if dim % 3 else 1), q.shape[dim]) for cut in sorted(cuts))
    start -= start % 32 if dim % 3 else 0
    part = q.narrow(dim, start, end - start)
    assert_identical(nybl.dequantize(part), nybl.dequantize(q).narrow(dim, start, end - start))
    assert part._first().untyped_storage().data_ptr() == q._first().untyped_storage().data_ptr()


def test_narrow_within_a_block():
    both = random_matrix(384, 128, format="fp8")
    assert both.narrow(0, 0, 192).block == both.narrow(0, 192, 192).block == (64, 128)
    assert both.narrow(0, 128, 256).block == (128, 128)
    rows = nybl.quantize(torch.randn(4, 70), format="int4", group=70, zeros=True)
    assert_identical(nybl.dequantize(rows.narrow(1, 6, 20)), nybl.dequantize(rows)[:, 6:26])


def u8(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


X = torch.ones(4, 96)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nybl.FP8(X, X), "FP8: values: expected uint8 or float8_e4m3fn"),
        (lambda: nybl.FP8(X.to(torch.float8_e5m2), X), "FP8: values"),
        (lambda: nybl.FP8(u8(4, 96), X.half()), "FP8: scales: expected float32"),
        (lambda: nybl.FP8(u8(200, 96), u8(1, 2)), r"FP8: scales: expected shape \[2, 1\]"),
        (lambda: nybl.FP8(u8(4, 96), u8(1, 1).to("meta")), "FP8: scales: expected device cpu"),
        (lambda: nybl.FP8(u8(4, 96), u8(1, 1), 128), "FP8: block: expected two positive"),
        (lambda: nybl.FP8(u8(4, 96), u8(1, 1), (0, 128)), "FP8: block: expected two positive"),
        (lambda: nybl.FP8(u8(4, 96), u8(4, 2), (1, 48)), "FP8: block: expected a width"),
        (lambda: nybl.NVFP4(u8(4, 16), u8(4, 1), X[0, 0]), r"scales: expected shape \[4, 2\]"),
        (lambda: nybl.NVFP4(u8(2, 4, 16), u8(2, 4, 2), X[0, 0]), r"global_scale: .* \[2\]"),
        (lambda: nybl.NVFP4(u8(4, 16), u8(4, 2), 1.0), "global_scale: expected a tensor"),
        (lambda: nybl.INT4(u8(4, 48), X[:, :3]), "INT4: scales: expected bfloat16 or float16"),
        (lambda: nybl.INT4(u8(4, 48), X[:, :2].half()), "INT4: scales: expected one for each"),
        (lambda: nybl.INT4(u8(4, 48), X.half().repeat(1, 2)), "INT4: scales: expected one for"),
        (lambda: nybl.INT4(u8(4, 48), X[:, :3].half(), u8(4, 1)), "INT4: zeros: expected shape"),
        (lambda: nybl.quantize(X, format="int8"), "format: expected one of"),
        (lambda: nybl.quantize(X, "floor", format="fp8"), "rounding: expected the default"),
        (lambda: nybl.quantize(X, block=(1, 32)), "block: expected the default"),
        (lambda: nybl.quantize(X, format="fp8", group=32), "group: expected the default"),
        (lambda: nybl.quantize(X, format="nvfp4", zeros=True), "zeros: expected the default"),
        (lambda: nybl.quantize(X, format="fp8", scale_dtype=torch.half), "scale_dtype"),
        (lambda: nybl.quantize(X, format="int4", group=64), "group: expected K=96, or"),
        (lambda: nybl.quantize(X[:, :3], format="nvfp4"), "an even last dimension"),
        (lambda: nybl.quantize(X).narrow(1, 16, 32), "start: expected a multiple of 32"),
        (lambda: nybl.quantize(X).narrow(0, 3, 2), "expected a part of 4 elements"),
        (lambda: nybl.quantize(X.T, format="fp8", block=(64, ALL)).narrow(0, 8, 8), "start"),
        (lambda: nybl.quantize(X, format="int4").narrow(1, 0, 48), "length: expected a multiple"),
        (lambda: nybl.pack(nybl.quantize(X, format="fp8", block=(1, 32))), "one whole row"),
    ],
)
def test_errors(call, message):
    with pytest.raises(nybl.Error, match=message):
        call()
