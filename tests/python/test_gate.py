"""Tensors that are not plain memory holding their own values, in each place of each operation."""

import pytest
import torch
import torch.distributed as dist
from checks import assert_identical
from random_data import feed_forward, mxfp4, normal
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import nybl

CPU = {"device": "cpu", "dtype": torch.float32}
x, w, experts = normal(8, 64, **CPU), normal(8, 64, **CPU), normal(2, 8, 64, **CPU)
down, bias, gains = normal(2, 64, 8, **CPU), normal(8, **CPU), normal(8, 2, **CPU)
ids, ends = torch.tensor([[0, 1]] * 8), torch.tensor([3, 8], dtype=torch.int32)
q, layer = mxfp4(8, 64, device="cpu"), nybl.FeedForward(experts, experts, down)
dense_down = normal(64, 8, **CPU)

PLACES = {
    "gemm x": (x, lambda t: nybl.gemm(t, w)),
    "gemm w": (w, lambda t: nybl.gemm(x, t)),
    "gemm bias": (bias, lambda t: nybl.gemm(x, w, t)),
    "gemm codes": (q.codes, lambda t: nybl.gemm(x, nybl.MXFP4(t, q.scales))),
    "grouped_gemm ends": (ends, lambda t: nybl.grouped_gemm(x, experts, t)),
    "gemm_list ws": (w, lambda t: nybl.gemm_list([x], [t])),
    "swiglu up": (w, lambda t: nybl.swiglu(x, nybl.FeedForward(w, t, dense_down))),
    "swiglu bias": (bias, lambda t: nybl.swiglu(x, nybl.FeedForward(w, w, dense_down, t))),
    "moe x": (x, lambda t: nybl.moe(t, layer, ids, gains)),
    "moe ids": (ids, lambda t: nybl.moe(x, layer, t, gains)),
    "moe weights": (gains, lambda t: nybl.moe(x, layer, ids, t)),
    "route logits": (x, lambda t: nybl.route(t, 2)),
    "quantize x": (x, nybl.quantize),
    "dequantize scales": (q.scales, lambda t: nybl.dequantize(nybl.MXFP4(q.codes, t))),
    "pack w": (w, lambda t: nybl.unpack(nybl.pack(t))),
}
every_place = pytest.mark.parametrize(("tensor", "call"), PLACES.values(), ids=PLACES)


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def second_half(tensor, wrap):
    """With an offset, the address of no memory is not even null."""
    return wrap(torch.cat([tensor, tensor]))[len(tensor) :]


@every_place
def test_the_result_of_a_collective_is_awaited(mesh, tensor, call):
    pending = second_half(tensor, lambda whole: all_reduce(whole, "sum", mesh))
    assert isinstance(pending, AsyncCollectiveTensor)
    assert_identical(call(pending), call(tensor))


@every_place
def test_a_negative_view_has_its_own_sign(tensor, call):
    negated = torch._neg_view(-tensor)
    assert negated.is_neg()
    assert_identical(call(negated), call(tensor))


@every_place
def test_wrappers_are_refused(mesh, tensor, call):
    with pytest.raises(nybl.Error, match="DTensor"):
        call(second_half(tensor, lambda whole: DTensor.from_local(whole, mesh)))
    with pytest.raises(nybl.Error, match="FakeTensor"):
        call(second_half(tensor, FakeTensorMode().from_tensor))
    with pytest.raises(nybl.Error, match=r"torch\.func"):
        torch.vmap(call)(tensor[None])
    with pytest.raises(nybl.Error, match="never allocated"):
        call(second_half(tensor, lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype)))


@every_place
@pytest.mark.parametrize("bytes_lost", [1, None])
def test_freed_storage_is_refused(tensor, call, bytes_lost):
    view = second_half(tensor, torch.clone)
    storage = view.untyped_storage()
    storage.resize_(storage.nbytes() - bytes_lost if bytes_lost else 0)
    with pytest.raises(nybl.Error, match="freed"):
        call(view)


@pytest.mark.parametrize("place", [p for p in PLACES if PLACES[p][0].is_floating_point()])
def test_a_tangent_is_an_error(place):
    tensor, call = PLACES[place]
    expected = call(tensor)
    with forward_ad.dual_level():
        assert_identical(call(tensor), expected)
        with pytest.raises(nybl.Error, match="no gradients"):
            call(forward_ad.make_dual(tensor, tensor))
    with pytest.raises(nybl.Error, match="no gradients"):
        torch.func.jvp(call, (tensor,), (tensor,))


def test_the_imaginary_part_of_a_conjugate():
    z = torch.complex(torch.randn(8, 8), torch.randn(8, 8))
    assert_identical(nybl.gemm(z.conj().imag, z.real), nybl.gemm(-z.imag, z.real))
    before = z.clone()
    with pytest.raises(nybl.Error, match=r"out.*negates"):
        nybl.gemm(x, w, out=z.conj().imag)
    assert_identical(z, before)


def replace_storage(tensor, new):
    size = tensor.untyped_storage().nbytes()
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(size)
    tensor.copy_(new)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor, new: setattr(tensor, "data", new),
        lambda tensor, new: tensor.set_(new.mT.contiguous().mT),
        lambda tensor, new: tensor.resize_(2**16).resize_(new.shape).copy_(new),
        lambda tensor, new: torch.utils.swap_tensors(tensor, new),
        replace_storage,
    ],
)
@pytest.mark.parametrize("part", ["up", "down", "up_bias"])
def test_a_block_follows_its_tensors(device, change, part):
    def block():
        ffn = feed_forward(2, 64, 32, device=device, gpt_oss=True)
        return ffn.map(torch.clone, torch.clone)

    rows, routing = normal(4, 64, device=device), nybl.route(normal(4, 2, device=device), 2)
    ffn = block()
    before = nybl.moe(rows, ffn, *routing)
    change(getattr(ffn, part), getattr(block(), part))
    after = nybl.moe(rows, ffn, *routing)
    assert not torch.equal(after, before)
    assert_identical(after, nybl.moe(rows, ffn.map(torch.clone, torch.clone), *routing))


@torch.no_grad()
def test_a_block_follows_its_module(device):
    module = torch.nn.ParameterList([w.bfloat16(), w.bfloat16(), dense_down.bfloat16()])
    ffn = nybl.FeedForward(*module)
    nybl.swiglu(x.bfloat16(), ffn)
    module.to(device, torch.float16)
    rows = x.to(device, torch.float16)
    assert_identical(nybl.swiglu(rows, ffn), nybl.swiglu(rows, ffn.map(torch.clone)))
