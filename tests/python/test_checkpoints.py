import pytest
import torch
from checks import assert_identical
from random_data import feed_forward, mxfp4
from safetensors.torch import save_file
from tiny_models import write_shards

import nybl

LAYOUTS = {
    "gpt-oss": lambda q: {"w.blocks": q.codes.unflatten(-1, (-1, 16)), "w.scales": q.scales},
    "Hugging Face": lambda q: {"w_blocks": q.codes.unflatten(-1, (-1, 16)), "w_scales": q.scales},
    "compressed-tensors": lambda q: {"w_packed": q.codes, "w_scale": q.scales},
    "Quark": lambda q: {"w": q.codes, "w_scale": q.scales},
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf")


def write_gguf(gguf, path, tensors):
    """uint8 tensors are MXFP4 blocks."""
    writer = gguf.GGUFWriter(path, "gpt-oss")
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType.MXFP4 if tensor.dtype == torch.uint8 else None
        writer.add_tensor(name, tensor.numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_blocks(*shape):
    *rows, k = shape
    blocks = torch.randint(256, (*rows, k // 32, 17), dtype=torch.uint8)
    blocks[..., 0].random_(0, 250)
    return blocks.flatten(-2)


def decoded_by_gguf(gguf, blocks):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType.MXFP4))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


@every_layout
def test_safetensors(tmp_path, layout):
    q = mxfp4(12, 96, device="cpu")
    save_file(layout(q), tmp_path / "one.safetensors")
    for path in (tmp_path / "one.safetensors", str(tmp_path)):
        checkpoint = nybl.Checkpoint(path)
        assert set(checkpoint.names()) == set(layout(q))
        assert_identical(checkpoint.mxfp4("w", (12, 96)), q)


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        [
            f"block.3.mlp.mlp{i}_{p}"
            for i in (1, 2)
            for p in ("weight.blocks", "weight.scales", "bias")
        ],
        [
            f"model.layers.3.mlp.experts.{matrix}_proj_{part}"
            for matrix in ("gate_up", "down")
            for part in ("blocks", "scales", "bias")
        ],
    ],
)
def test_sharded_gpt_oss_experts(tmp_path, names, indexed):
    ffn = feed_forward(2, 64, 96, device="cpu", dtype="mxfp4", gpt_oss=True)

    def interleave(gate, up):
        return torch.stack([gate, up], 2).flatten(1, 2)

    tensors = [
        interleave(ffn.gate.codes, ffn.up.codes).unflatten(-1, (-1, 16)),
        interleave(ffn.gate.scales, ffn.up.scales),
        interleave(ffn.gate_bias, ffn.up_bias),
        *(ffn.down.codes.unflatten(-1, (-1, 16)), ffn.down.scales, ffn.down_bias),
    ]
    write_shards(tmp_path, dict(zip(names, tensors, strict=True)), 4)
    if not indexed:
        (tmp_path / "model.safetensors.index.json").unlink()
    loaded = nybl.Checkpoint(tmp_path).gpt_oss_experts(3)
    assert_identical(list(vars(loaded).values()), list(vars(ffn).values()))


def test_gguf_agrees_with_its_own_decoder(tmp_path, gguf):
    shapes = {"gate": (2, 96, 64), "up": (2, 96, 64), "down": (2, 64, 96)}
    weights = {f"blk.0.ffn_{p}_exps.weight": gguf_blocks(*shape) for p, shape in shapes.items()}
    biases = {f"blk.0.ffn_{p}_exps.bias": torch.randn(shape[:2]) for p, shape in shapes.items()}
    write_gguf(gguf, tmp_path / "model.gguf", weights | biases)
    ffn = nybl.Checkpoint(tmp_path / "model.gguf").gpt_oss_experts(0)
    for matrix, blocks in zip((ffn.gate, ffn.up, ffn.down), weights.values(), strict=True):
        assert_identical(nybl.dequantize(matrix), decoded_by_gguf(gguf, blocks))
    assert_identical([ffn.gate_bias, ffn.up_bias, ffn.down_bias], list(biases.values()))


def test_faulty_gguf(tmp_path, gguf):
    path = tmp_path / "model.gguf"
    write_gguf(gguf, path, {"bias": torch.ones(4), "w": gguf_blocks(16, 64)})
    for read, message in (
        (lambda checkpoint: checkpoint.mxfp4("v"), "v: there is no such tensor"),
        (lambda checkpoint: checkpoint.mxfp4("w", (16, 32)), r"w: .*\[16, 32\].*\[16, 64\]"),
        (lambda checkpoint: checkpoint.mxfp4("bias"), "bias: .*float32"),
        (lambda checkpoint: checkpoint.tensor("w"), "w: .*MXFP4"),
    ):
        with pytest.raises(nybl.Error, match=f"model.gguf: {message}"):
            read(nybl.Checkpoint(path))
    whole = path.read_bytes()
    for length in range(0, len(whole) - 1, 13):
        path.write_bytes(whole[:length])
        with pytest.raises(nybl.Error, match=r"model\.gguf: w: "):
            nybl.Checkpoint(path).mxfp4("w")


@every_layout
@pytest.mark.parametrize(
    "damage",
    [
        lambda scales: None,
        lambda scales: scales[:, :2].contiguous(),
        lambda scales: scales.view(torch.float8_e4m3fn),  # NVFP4's
    ],
)
def test_faulty_scales(tmp_path, layout, damage):
    tensors = layout(mxfp4(12, 96, device="cpu"))
    name, scales = tensors.popitem()
    if damage(scales) is not None:
        tensors[name] = damage(scales)
    save_file(tensors, tmp_path / "one.safetensors")
    with pytest.raises(nybl.Error, match=r"one\.safetensors: w"):
        nybl.Checkpoint(tmp_path / "one.safetensors").mxfp4("w")


@pytest.mark.parametrize("damage", [cut_short, lambda path: path.unlink()])
def test_faulty_shard(tmp_path, damage):
    write_shards(tmp_path, LAYOUTS["Quark"](mxfp4(64, 96, device="cpu")), 2)
    damage(tmp_path / "model-00002-of-00002.safetensors")
    with pytest.raises(nybl.Error, match=r"00002-of-00002\.safetensors: w_scale: "):
        nybl.Checkpoint(tmp_path).mxfp4("w")


def test_faulty_folders(tmp_path):
    for path in (tmp_path, tmp_path / "absent.gguf"):
        with pytest.raises(nybl.Error, match=f"{path}: expected"):
            nybl.Checkpoint(path)
    for file in ("a", "b"):
        save_file({"w": torch.ones(1)}, tmp_path / f"{file}.safetensors")
    with pytest.raises(nybl.Error, match=r"b\.safetensors: w: it is also in"):
        nybl.Checkpoint(tmp_path).tensor("w")
    (tmp_path / "model.safetensors.index.json").write_text("{")
    with pytest.raises(nybl.Error, match=r"index\.json: expected"):
        nybl.Checkpoint(tmp_path).names()
