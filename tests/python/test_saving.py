"""Pickles and exported programs."""

import io
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from checks import assert_identical, assert_rows_close
from random_data import feed_forward, mxfp4, normal

import nybl

STORED = Path(__file__).parents[1] / "stored"


def test_objects_of_c414ea8():
    objects = torch.load(STORED / "c414ea8/objects.pt", weights_only=False)
    expected = torch.load(STORED / "c414ea8/expected.pt")
    x, routing = expected["x"], (expected["ids"], expected["weights"])
    results = {
        name: nybl.gemm(x, objects[name]) for name in ("mxfp4", "packed_mxfp4", "packed_bf16")
    }
    results |= {name: nybl.moe(x, objects[name], *routing) for name in ("ffn", "packed_ffn")}
    results["model.mlp"] = objects["model"].mlp(x)
    results["model.experts"] = objects["model"].experts(x, *routing)
    assert results.keys() == expected["results"].keys()
    for name, result in results.items():
        # Not to the bit: processors and releases round BF16 sums at different points.
        assert_rows_close(result, expected["results"][name], 6e-3)
    assert objects["config"] == nybl.Config(tile_m=16, split_k=2)


def test_torch_load_takes_weights_with_its_defaults():
    ffn = feed_forward(64, 32, device="cpu", dtype="mxfp4", gpt_oss=True)
    x, config = normal(3, 64, device="cpu"), nybl.Config(split_k=1)
    saved = [ffn, nybl.pack(ffn), nybl.pack(feed_forward(64, 32, device="cpu"))]
    floats = feed_forward(64, 32, device="cpu")
    for format in ("fp8", "nvfp4", "int4"):
        saved.append(floats.map(partial(nybl.quantize, format=format)))
        saved.append(nybl.pack(saved[-1]))
    expected = [nybl.swiglu(x, block, config=config) for block in saved]
    torch.save((config, saved), file := io.BytesIO())
    config, loaded = torch.load(io.BytesIO(file.getvalue()))
    assert_identical([nybl.swiglu(x, block, config=config) for block in loaded], expected)
    assert isinstance(loaded[1].down, nybl.Packed)


def test_a_pickle_has_plain_weights():
    w = mxfp4(48, 96, device="cpu")
    assert bytes(w.codes.flatten().tolist()) in pickle.dumps(nybl.pack(w))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Parameter(normal(4, 64, device="cpu"))
        self.shared = nybl.pack(torch.nn.Parameter(normal(64, 64, device="cpu")))
        self.experts = nybl.pack(feed_forward(4, 64, 32, device="cpu", dtype="mxfp4"))
        self.last = nybl.pack(nybl.quantize(normal(8, 64, device="cpu"), format="int4", zeros=True))

    def forward(self, x):
        routing = nybl.route(nybl.gemm(x, self.router), 2)
        return nybl.gemm(nybl.moe(x, self.experts, *routing) + nybl.gemm(x, self.shared), self.last)


@pytest.fixture(scope="module", params=[False, True], ids=["traced", "strict"])
def exported(request):
    block = Block()
    program = torch.export.export(block, (normal(5, 64, device="cpu"),), strict=request.param)
    torch.export.save(program, file := io.BytesIO())
    return block, lambda: torch.export.load(io.BytesIO(file.getvalue()))


def test_a_program_exported_with_gradients_loads(exported):
    block, load = exported
    x = normal(5, 64, device="cpu")
    result = load().module()(x)
    assert_identical(result, block(x))
    with pytest.raises(nybl.Error, match="no gradients"):
        result.sum().backward()


def test_a_program_refuses_another_release(exported, monkeypatch):
    module = exported[1]().module()
    monkeypatch.setattr("nybl._formats._RELEASE", "nybl-99")
    nybl._flat.builder.cache_clear()
    with pytest.raises(nybl.Error, match=rf"nybl-{nybl.__version__}.*/cpu, which nybl-99 cannot"):
        module(normal(5, 64, device="cpu"))


def test_a_program_refuses_packed_bytes_of_another_size(exported):
    program = exported[1]()
    storages = [t for t in program.constants.values() if t.dtype == torch.uint8]
    storages[0].data = storages[0][:, :-16].clone()
    with pytest.raises(nybl.Error, match="packed storage"):
        program.module()(normal(5, 64, device="cpu"))
