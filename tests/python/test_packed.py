"""Packed weights as an engine uses them: refilled, moved by expert, and checked at every call."""

import copy
import dataclasses

import pytest
import torch
from checks import WEIGHT_TYPES, assert_identical
from random_data import feed_forward, normal, weights
from torch.utils._python_dispatch import TorchDispatchMode

import nybl

every_type = pytest.mark.parametrize("dtype", WEIGHT_TYPES)


def addresses(ffn):
    parts = (ffn.gate.storage, ffn.up.storage, ffn.down.storage, ffn.gate_bias, ffn.down_bias)
    return [part.data_ptr() for part in parts]


@every_type
@pytest.mark.parametrize("shape", [(40, 96), (3, 40, 96), (0, 40, 96)])
def test_pack_into_the_same_bytes(device, dtype, shape):
    old, new = (weights(*shape, device=device, dtype=dtype) for _ in range(2))
    packed = nybl.pack(old)
    address = packed.storage.data_ptr()
    for source, expected in ((new, new), (nybl.pack(old), old)):
        assert nybl.pack(source, out=packed) is packed
        assert packed.storage.data_ptr() == address
        assert_identical(nybl.unpack(packed), expected)


@every_type
def test_pack_into_part_of_a_buffer(device, dtype):
    w = weights(3, 40, 96, device=device, dtype=dtype)
    size = nybl.packed_size(w)
    buffer = torch.full((size + 512,), 77, dtype=torch.uint8, device=device)
    packed = nybl.pack(w, out=buffer[256:-256])
    assert (packed.storage.data_ptr(), packed.nbytes) == (buffer.data_ptr() + 256, size)
    assert buffer[:256].eq(77).all() and buffer[-256:].eq(77).all()
    assert_identical(nybl.unpack(packed), w)
    for wrong in (buffer, buffer[: size // 2].repeat(4)[::2], buffer[:size].char()):
        with pytest.raises(nybl.Error, match=f"pack: out: expected {size} contiguous bytes"):
            nybl.pack(w, out=wrong)


@every_type
def test_reload_a_b_a(device, dtype):
    a, b = (feed_forward(3, 64, 96, device=device, dtype=dtype, gpt_oss=True) for _ in range(2))
    x, routing = normal(5, 64, device=device), nybl.route(normal(5, 3, device=device), 2)
    expected = {ffn: nybl.moe(x, nybl.pack(ffn), *routing) for ffn in (a, b)}
    packed = nybl.pack(a)
    before, unpacked = addresses(packed), nybl.unpack(packed)
    for source, like in ((b, b), (a, a), (b, b), (unpacked, a)):
        assert nybl.pack(source, out=packed) is packed
        assert_identical(nybl.moe(x, packed, *routing), expected[like])
    assert addresses(packed) == before


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("down", normal(64, 32, device="cpu")),
        ("down", normal(64, 96, device="cpu", dtype=torch.float16)),
        ("gate", None),
        ("down_bias", None),
        ("down_bias", normal(1, device="cpu")),
        ("limit", 3.0),
    ],
)
def test_a_different_block_overwrites_nothing(field, value):
    old, new = (feed_forward(64, 96, device="cpu", gpt_oss=True) for _ in range(2))
    packed = nybl.pack(old)
    with pytest.raises(nybl.Error, match=rf"pack: out\.{field}"):
        nybl.pack(dataclasses.replace(new, **{field: value}), out=packed)
    assert_identical([nybl.unpack(packed.up), packed.up_bias], [old.up, old.up_bias])


@every_type
def test_experts_move_as_rows_of_the_storage(device, dtype):
    source, target = (nybl.pack(weights(e, 40, 96, device=device, dtype=dtype)) for e in (2, 3))
    assert (target.storage.dtype, target.storage.shape) == (torch.uint8, (3, target.nbytes // 3))
    x = normal(1, 96, device=device)

    def product(w, expert):
        ends = (torch.arange(w.shape[0], device=device) >= expert).int()
        return nybl.grouped_gemm(x, w, ends)

    expected = [product(target, 2), product(source, 0), product(target, 0)]
    held = torch.nn.Parameter(target.storage, requires_grad=False)
    held[[0, 2]] = held[[2, 0]]
    held[1].copy_(source.storage[0])
    assert_identical([product(target, expert) for expert in range(3)], expected)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda s: s.resize_(1, 16),
        lambda s: s.set_(s[:, :-16].clone()),
        lambda s: s.set_(s[:, :1].expand(s.shape)),
        lambda s: setattr(s, "data", s.half()),
        lambda s: s.untyped_storage().resize_(16),
    ],
)
def test_every_call_checks_the_storage(device, spoil):
    x, packed = normal(2, 96, device=device), nybl.pack(normal(40, 96, device=device))
    nybl.gemm(x, packed)
    spoil(packed.storage)
    for call in (lambda: nybl.gemm(x, packed), lambda: nybl.unpack(packed)):
        with pytest.raises(nybl.Error, match="storage"):
            call()


@pytest.mark.gpu
def test_bytes_packed_for_the_cpu_are_refused_on_a_gpu():
    packed = nybl.pack(normal(64, 64, device="cpu"))
    packed.storage = packed.storage.cuda()
    with pytest.raises(nybl.Error, match=r"storage .* on cpu"):
        nybl.gemm(normal(2, 64, device="cuda"), packed)


class Allocations(TorchDispatchMode):
    """Keeps every storage that an operation returns."""

    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.storages[result.untyped_storage().data_ptr()] = result.untyped_storage()
        return result


@every_type
def test_deepcopy_is_one_copy(dtype):
    w = weights(64, 256, device="cpu", dtype=dtype)
    packed = nybl.pack(w)
    with Allocations() as seen:
        twin = copy.deepcopy(packed)
    seen.storages.pop(packed.storage.data_ptr(), None)
    assert sum(storage.nbytes() for storage in seen.storages.values()) // packed.nbytes == 1
    packed.storage.zero_()
    assert_identical(nybl.unpack(twin), w)
