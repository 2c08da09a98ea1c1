import json
import math

import pytest
import torch
import transformers
from checks import assert_identical
from random_data import feed_forward, mxfp4
from safetensors.torch import save_file
from tiny_models import tiny_model, write_gpt_oss, write_shards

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


def write_gguf(gguf, path, tensors, limits=None, **options):
    """uint8 tensors are MXFP4 blocks."""
    writer = gguf.GGUFWriter(path, "gpt-oss", **options)
    if limits:
        writer.add_swiglu_clamp_exp(limits)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType.MXFP4 if tensor.dtype == torch.uint8 else None
        writer.add_tensor(name, tensor.numpy(), raw_dtype=kind)
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_blocks(*shape):
    *rows, k = shape
    blocks = torch.randint(256, (*rows, k // 32, 17), dtype=torch.uint8)
    blocks[..., 0].random_(0, 250)
    return blocks.flatten(-2)


def gguf_experts(layer):
    shapes = {"gate": (2, 96, 64), "up": (2, 96, 64), "down": (2, 64, 96)}
    weights = {f"blk.{layer}.ffn_{p}_exps.weight": gguf_blocks(*s) for p, s in shapes.items()}
    biases = {f"blk.{layer}.ffn_{p}_exps.bias": torch.randn(s[:2]) for p, s in shapes.items()}
    return weights, biases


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


@pytest.mark.parametrize("order", ["LITTLE", "BIG"])
def test_gguf_agrees_with_its_own_decoder(tmp_path, gguf, order):
    weights, biases = gguf_experts(0)
    write_gguf(gguf, tmp_path / "model.gguf", weights | biases, endianess=gguf.GGUFEndian[order])
    ffn = nybl.Checkpoint(tmp_path / "model.gguf").gpt_oss_experts(0)
    for matrix, blocks in zip((ffn.gate, ffn.up, ffn.down), weights.values(), strict=True):
        assert_identical(nybl.dequantize(matrix), decoded_by_gguf(gguf, blocks))
    assert_identical([ffn.gate_bias, ffn.up_bias, ffn.down_bias], list(biases.values()))


@pytest.mark.parametrize("order", ["LITTLE", "BIG"])
def test_gguf_plain_types(tmp_path, gguf, order):
    types = (torch.int8, torch.int16, torch.int32, torch.int64)
    tensors = {str(t): torch.tensor([[1, -2], [3, torch.iinfo(t).max]], dtype=t) for t in types}
    tensors |= {str(t): torch.randn(2, 3, dtype=t) for t in (torch.half, torch.float, torch.double)}
    write_gguf(gguf, tmp_path / "model.gguf", tensors, endianess=gguf.GGUFEndian[order])
    checkpoint = nybl.Checkpoint(tmp_path)
    for name, t in tensors.items():
        assert_identical(checkpoint.tensor(name), t.float() if t.dtype == torch.half else t)


@pytest.mark.parametrize("kind", ["BF16", "Q8_0"])
def test_gguf_types_that_are_stored_as_bytes(tmp_path, gguf, kind):
    kind, values = gguf.GGMLQuantizationType[kind], torch.randint(-127, 128, (4, 32)).float()
    values[:, 0] = 127  # So that both types hold the values exactly.
    for order in gguf.GGUFEndian:
        writer = gguf.GGUFWriter(tmp_path / f"{order.name}.gguf", "gpt-oss", endianess=order)
        writer.add_tensor("w", gguf.quantize(values.numpy(), kind), raw_dtype=kind)
        finish(writer)
    assert_identical(nybl.Checkpoint(tmp_path / "LITTLE.gguf").tensor("w"), values)
    with pytest.raises(nybl.Error, match=rf"BIG\.gguf: w: {kind.name} .* little-endian"):
        nybl.Checkpoint(tmp_path / "BIG.gguf").tensor("w")


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_gguf(tmp_path, gguf, small_first_shard):
    tensors = {f"t{index}": torch.randn(8) for index in range(5)}
    options = {"split_max_tensors": 2, "small_first_shard": small_first_shard}
    write_gguf(gguf, tmp_path / "a-1.5.gguf", tensors, **options)
    shards = sorted(tmp_path.iterdir())
    assert len(shards) == 3 + small_first_shard
    for path in (tmp_path, *shards):
        checkpoint = nybl.Checkpoint(path)
        assert checkpoint.names() == list(tensors)
        assert_identical([checkpoint.tensor(name) for name in tensors], list(tensors.values()))

    shards[1].unlink()
    for path in (tmp_path, shards[0]):
        with pytest.raises(nybl.Error, match=f"{shards[1].name}: the file is missing"):
            nybl.Checkpoint(path).names()
    with pytest.raises(nybl.Error, match=rf"renamed\.gguf: it is one of {len(shards)} shards"):
        nybl.Checkpoint(shards[0].rename(tmp_path / "renamed.gguf")).names()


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
    with pytest.raises(nybl.Error, match="Checkpoint: path: expected a path"):
        nybl.Checkpoint(None)


@pytest.mark.skipif(not hasattr(torch, "float8_e8m0fnu"), reason="this torch has no E8M0")
def test_deepseek_v4(tmp_path):
    q, name = mxfp4(12, 96, device="cpu"), "layers.3.ffn.experts.0.w1"
    scales = q.scales.view(torch.float8_e8m0fnu)
    tensors = {f"{name}.weight": q.codes.view(torch.int8), f"{name}.scale": scales}
    # Its other matrices are FP8, with the same names.
    tensors |= {"wo.weight": q.codes.view(torch.float8_e4m3fn), "wo.scale": scales}
    save_file({key: t.clone() for key, t in tensors.items()}, tmp_path / "model.safetensors")
    assert_identical(nybl.Checkpoint(tmp_path).mxfp4(f"{name}.weight", (12, 96)), q)
    with pytest.raises(nybl.Error, match=r"wo\.weight: .*float8_e4m3fn"):
        nybl.Checkpoint(tmp_path).mxfp4("wo.weight")


def assert_same_save_as_transformers(folder):
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    checkpoint = nybl.Checkpoint(folder)
    assert set(checkpoint.names()) == set(expected)
    assert_identical([checkpoint.tensor(name) for name in expected], list(expected.values()))


@pytest.mark.parametrize("sizes", [("200KB", "1GB"), ("1GB", "200KB"), ("200KB", "400KB")])
def test_saving_twice_to_one_folder(tmp_path, sizes):
    for size in sizes:
        tiny_model("llama").save_pretrained(tmp_path, max_shard_size=size)
    assert_same_save_as_transformers(tmp_path)


def test_saves_side_by_side(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="200KB")
    save_file(tiny_model("llama").state_dict(), tmp_path / "other.safetensors")
    assert_same_save_as_transformers(tmp_path)
    save_file(tiny_model("llama").state_dict(), tmp_path / "model.safetensors")
    assert_same_save_as_transformers(tmp_path)
    for name in ("other.safetensors", "model.safetensors.index.json"):
        change_config(tmp_path, transformers_weights=name)
        assert_same_save_as_transformers(tmp_path)
    change_config(tmp_path, transformers_weights="absent.safetensors")
    with pytest.raises(nybl.Error, match=r"absent\.safetensors: expected"):
        nybl.Checkpoint(tmp_path)


def test_a_folder_from_macos_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_file({"w": torch.ones(1)}, tmp_path / "weights.safetensors")
    for name in ("._weights.safetensors", "._model.safetensors", "._model.gguf", ".DS_Store"):
        (tmp_path / name).write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X".ljust(4096))
    for path in (tmp_path, "~", "~/weights.safetensors"):
        assert nybl.Checkpoint(path).names() == ["w"]


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def activation(path, layer=1):
    ffn = nybl.Checkpoint(path).gpt_oss_experts(layer)
    return ffn.alpha, ffn.limit, ffn.up_offset


def test_gpt_oss_follows_its_config(tmp_path):
    write_gpt_oss(tmp_path)
    assert activation(tmp_path) == (1.702, 7, 1)
    change_config(tmp_path, swiglu_limit=3, swiglu_alpha=1.25)
    assert activation(tmp_path) == (1.25, 3, 1)
    assert activation(tmp_path / "model.safetensors.index.json") == (1.25, 3, 1)
    change_config(tmp_path, swiglu_limit=None)
    assert activation(tmp_path) == (1.25, None, 1)
    for value in (0, "7", True, math.nan):
        change_config(tmp_path, swiglu_limit=value)
        with pytest.raises(nybl.Error, match=r"config\.json: swiglu_limit: expected a number"):
            activation(tmp_path)
    change_config(tmp_path, swiglu_limit=10, model_type="deepseek_v4")
    assert activation(tmp_path) == (1.702, 7, 1)


def test_gpt_oss_follows_its_gguf(tmp_path, gguf):
    tensors = {name: t for n in range(3) for part in gguf_experts(n) for name, t in part.items()}
    (tmp_path / "config.json").write_text('{"swiglu_limit": 5}')
    write_gguf(gguf, tmp_path / "silent.gguf", tensors)
    assert activation(tmp_path / "silent.gguf") == (1.702, 5, 1)
    write_gguf(gguf, tmp_path / "split.gguf", tensors, limits=[0.0, 3.0], split_max_tensors=9)
    last = tmp_path / "split-00002-of-00002.gguf"
    assert [activation(last, layer) for layer in (0, 1)] == [(1.702, None, 1), (1.702, 3, 1)]
    with pytest.raises(nybl.Error, match="swiglu_clamp_exp: expected a value for layer 2"):
        activation(last, 2)
