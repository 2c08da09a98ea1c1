"""FP8, NVFP4 and INT4 checkpoints, against the code of those who write them."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from checks import assert_identical
from safetensors import safe_open
from safetensors.torch import save_file
from scaled import decode, random_matrix

import nybl
from nybl.checkpoints import check_config, from_tensors, stack

MATRICES = Path(__file__).parents[1] / "stored/layouts/matrices.safetensors"


def saved(folder, modules, config, file="config.json"):
    tensors = {f"{p}.{k}": t.contiguous().clone() for p in modules for k, t in modules[p].items()}
    save_file(tensors, folder / "model.safetensors")
    content = {"quantization_config": config} if file == "config.json" else config
    (folder / file).write_text(json.dumps(content))
    return nybl.Checkpoint(folder)


def stored(name):
    """The tensors, their config, and what their maker decodes them to."""
    with safe_open(MATRICES, "pt") as file:
        keys = [key for key in file.offset_keys() if key.startswith(f"{name}.")]
        tensors = {key.partition(".")[2]: file.get_tensor(key).clone() for key in keys}
        config = json.loads(file.metadata()["configs"])[name]
        return tensors, config, file.get_tensor(f"decoded.{name}")


def assert_decodes_to(q, expected):
    assert_identical(nybl.dequantize(q, expected.dtype).cpu(), expected)


def assert_reads(tensors, config, expected, folder, device):
    """From a file, and without one, as a stack of two on `device` and on the meta device."""
    q = saved(folder, {"p": tensors}, config).matrix("p.weight", expected.shape)
    assert_decodes_to(q, expected)
    twice = {key: torch.stack([t, t]).to(device) for key, t in tensors.items()}
    assert_identical(from_tensors(twice, config).to("cpu"), stack([q, q]))
    outline = from_tensors({key: t.to("meta") for key, t in twice.items()}, config)
    assert outline.shape == (2, *expected.shape)
    return q


def by_compressed_tensors(w, **weights):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    is_nvfp4 = weights.get("group_size") == 16
    args = QuantizationArgs(**weights, scale_dtype=torch.float8_e4m3fn if is_nvfp4 else None)
    scheme, (n, k) = QuantizationScheme(targets=["Linear"], weights=args), w.shape
    rows, columns = args.block_structure or (1, args.group_size or k)
    padded = torch.nn.functional.pad(w, (0, -k % columns, 0, -n % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if args.strategy == "tensor":
        low, high = low.amin().view(1), high.amax().view(1)
    divisor = generate_gparam(w.min(), w.max()) if is_nvfp4 else None
    state = {"weight": w, "weight_global_scale": divisor} if is_nvfp4 else {"weight": w}
    parameters = calculate_qparams(low, high, args, divisor)
    state["weight_scale"], state["weight_zero_point"] = parameters
    packing = "pack" if args.type == "int" else "nvfp4-pack" if is_nvfp4 else "float"
    compressor = BaseCompressor.get_value_from_registry(f"{packing}-quantized")
    tensors = compressor.compress(state, scheme)
    groups = {"group_0": scheme.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    return tensors, config, lambda tensors: compressor.decompress(tensors, scheme)["weight"]


NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
INT4 = {"num_bits": 4, "group_size": 32}
BLOCKS = {"type": "float", "strategy": "block", "block_structure": [128, 128]}
SCHEMES = {
    "fp8-tensor": {"type": "float", "strategy": "tensor"},
    "fp8-channel": {"type": "float", "strategy": "channel"},
    "fp8-block": BLOCKS,
    "nvfp4": NVFP4,
    "int4": INT4,
    "int4-asymmetric": {"num_bits": 4, "group_size": 64, "symmetric": False},
    "int4-channel": {"num_bits": 4, "strategy": "channel", "symmetric": False},
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(name, dtype, tmp_path, device):
    w = torch.randn(141, 192).to(dtype)
    tensors, config, theirs = by_compressed_tensors(w, **SCHEMES[name])
    q = assert_reads(tensors, config, theirs(tensors), tmp_path, device)
    assert q.format == name.partition("-")[0]
    assert (decode(q) - w).norm() < 0.15 * w.norm()


def test_every_nvfp4_value_of_a_bfloat16_model():
    """Each code with each scale, under the global scale of each largest weight."""
    _, config, theirs = by_compressed_tensors(torch.randn(1, 16), **NVFP4)
    from compressed_tensors.quantization.utils import generate_gparam

    codes = torch.tensor([0x10 + 0x22 * byte for byte in range(8)], dtype=torch.uint8)
    scales = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn)
    tensors = {"weight_packed": codes.repeat(127, 1), "weight_scale": scales[:, None]}
    reciprocals_that_differ = 0
    for largest in torch.arange(128, 256) / 1024:
        for divisor in (generate_gparam(t, t) for t in (largest, largest.bfloat16())):
            tensors["weight_global_scale"] = divisor
            q, expected = from_tensors(tensors, config), theirs(tensors)
            assert_decodes_to(q, expected)
            plain = nybl.dequantize(nybl.NVFP4(q.codes, q.scales, 1 / divisor[0]), torch.bfloat16)
            reciprocals_that_differ += not torch.equal(plain, expected)
    assert reciprocals_that_differ > 0


@pytest.mark.parametrize(
    ("block", "scale_format", "name"),
    [
        ([128, 128], "float", "weight_scale_inv"),
        ([64, 32], "ue8m0", "weight_scale_inv"),
        ([128, 128], "ue8m0", "scale"),
        (None, "float", "weight_scale_inv"),
    ],
)
def test_transformers_fp8(block, scale_format, name, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = SimpleNamespace(weight_block_size=block, scale_fmt=scale_format)
    quantizer = SimpleNamespace(quantization_config=settings)
    values, scales = (
        Fp8Quantize(quantizer)._quantize_one("p.weight", torch.randn(256, 384)).values()
    )
    expected = Fp8Dequantize(quantizer)._dequantize_one(values, scales, torch.float32)
    config = {"quant_method": "fp8", **vars(settings)}
    assert_reads({"weight": values, name: scales}, config, expected, tmp_path, "cpu")


def test_deepseek_v4s_experts_and_what_is_not_quantised(tmp_path):
    q, router = nybl.quantize(torch.randn(8, 64)), torch.randn(4, 64)
    expert = {"weight": q.codes.view(torch.int8), "scale": q.scales.view(torch.float8_e8m0fnu)}
    modules = {"w1": expert, "w10": {"weight": router, "bias": router[:, 0]}}
    checkpoint = saved(tmp_path, modules, {"quant_method": "fp8"})
    assert_identical([checkpoint.matrix("w1.weight"), checkpoint.matrix("w10.weight")], [q, router])


@pytest.mark.parametrize("method", ["compressed-tensors", "modelopt"])
def test_mxfp4_by_its_config(method):
    q, weights = (
        nybl.quantize(torch.randn(8, 64)),
        {"type": "float", "num_bits": 4, "group_size": 32},
    )
    config = {"quant_method": method, "config_groups": {"group_0": {"weights": weights}}}
    tensors = {"weight" if method == "modelopt" else "weight_packed": q.codes}
    tensors["weight_scale"] = q.scales
    assert_identical(from_tensors(tensors, config | {"quant_algo": "MXFP4"}), q)


def test_modelopts_mixed_precision():
    algorithms = ("NVFP4", "FP8", "W4A8_AWQ")
    layers = {str(index): {"quant_algo": name} for index, name in enumerate(algorithms)}
    mixed = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers,
    }
    for name in ("modelopt-nvfp4", "modelopt-fp8"):
        tensors, config, _ = stored(name)
        assert_identical(from_tensors(tensors, mixed), from_tensors(tensors, config))
    with pytest.raises(nybl.Error, match="weight_scale: expected shape"):
        from_tensors(stored("modelopt-fp8_pb_wo")[0], mixed)


def test_experts_that_are_stored_stacked(tmp_path):
    q = random_matrix(3, 200, 160, format="fp8")
    experts = {"down_proj": q.values, "down_proj_scale_inv": q.scales}
    experts["down_proj_activation_scale"] = torch.ones(3)
    checkpoint = saved(tmp_path, {"experts": experts}, {"quant_method": "fp8"})
    assert_identical(checkpoint.matrix("experts.down_proj"), q)


@pytest.mark.parametrize(
    "name",
    [
        *("gptq", "gptq-symmetric", "awq"),
        *("modelopt-fp8", "modelopt-fp8_per_channel_per_token", "modelopt-fp8_pb_wo"),
    ],
)
def test_stored_matrices(name, tmp_path, device):
    q = assert_reads(*stored(name), tmp_path, device)
    assert (getattr(q, "zeros", None) is not None) == (name in ("gptq", "awq"))


def test_modelopts_nvfp4(tmp_path, device):
    """Its decoder multiplies the two scales first, which can change the last bit of a float32."""
    tensors, config, expected = stored("modelopt-nvfp4")
    q = assert_reads(tensors, config, expected.bfloat16(), tmp_path, device)
    torch.testing.assert_close(nybl.dequantize(q), expected, rtol=2**-23, atol=0)


def test_gptqs_second_version_stores_the_zeros_themselves():
    tensors, config, expected = stored("gptq")
    tensors["qzeros"] += 0x11111111
    assert_decodes_to(from_tensors(tensors, config | {"checkpoint_format": "gptq_v2"}), expected)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt-fp8", "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_configs_in_files_of_their_own(name, file, content, tmp_path):
    tensors, config, expected = stored(name)
    assert_decodes_to(saved(tmp_path, {"p": tensors}, content, file).matrix("p.weight"), expected)
    (tmp_path / file).unlink()
    with pytest.raises(nybl.Error, match=r"p\.weight: quantization_config: expected a dict"):
        nybl.Checkpoint(tmp_path).matrix("p.weight")
    assert_decodes_to(nybl.Checkpoint(tmp_path, config).matrix("p.weight"), expected)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq", {"bits": 8}, "bits: expected 4"),
        ("gptq", {"group_size": 16}, "group_size: expected a multiple of 32"),
        ("gptq", {"desc_act": True}, "desc_act"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"dynamic": {"+:.*down.*": {"bits": 8}}}, "dynamic"),
        ("awq", {"version": "gemv"}, "version"),
        ("awq", {"zero_point": False}, "zero_point"),
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo"),
        ("modelopt-fp8", {"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
        ("modelopt-fp8", {"quant_method": "fp8", "weight_block_size": [1, 32]}, "block_size"),
    ],
)
def test_settings_that_are_refused(name, changes, message):
    tensors, config, _ = stored(name)
    check_config(config)
    for call in (check_config, lambda config: from_tensors(tensors, config)):
        with pytest.raises(nybl.Error, match=f"quantization_config: .*{message}"):
            call(config | changes)


@pytest.mark.parametrize(
    ("name", "settings", "key", "change", "message"),
    [
        ("gptq", {}, "g_idx", lambda t: t.flip(0), "g_idx: .* reordered"),
        ("gptq", {}, "qzeros", lambda t: t | 15, "qzeros: expected at most 14"),
        ("gptq", {}, "qzeros", lambda t: t.repeat(1, 2), "qzeros: expected shape"),
        ("gptq", {}, "qzeros", None, "qzeros: there is no such tensor"),
        ("gptq", {}, "scales", torch.Tensor.float, "scales: expected torch.bfloat16 or"),
        ("gptq", {"group_size": 96}, "scales", torch.clone, "scales: .*group_size of 96"),
        ("gptq-symmetric", {"format": "gptq_v2"}, "qzeros", torch.clone, "qzeros: expected 8"),
        ("modelopt-nvfp4", {}, "pre_quant_scale", torch.clone, "pre_quant_scale: not part of"),
        ("modelopt-nvfp4", {}, "weight_scale", lambda t: t[:, ::2], "NVFP4: scales: expected"),
        ("modelopt-nvfp4", {}, "weight_scale_2", lambda t: t.repeat(2), "weight_scale_2: expected"),
        ("modelopt-fp8", {}, "weight_scale", None, "weight: expected torch.float32"),
        ("modelopt-fp8_pb_wo", {}, "weight_scale", torch.t, "weight_scale: expected shape"),
    ],
)
def test_tensors_that_are_refused(name, settings, key, change, message, tmp_path):
    tensors, config, _ = stored(name)
    old = tensors.pop(key, torch.ones(96))
    if change is not None:
        tensors[key] = change(old)
    with pytest.raises(nybl.Error, match=rf"{tmp_path}.*: p\.weight: {message}"):
        saved(tmp_path, {"p": tensors}, config | settings).matrix("p.weight")


def test_compressed_tensors_that_are_refused():
    w = torch.randn(200, 256).bfloat16()
    tensors, config, theirs = by_compressed_tensors(w, **INT4)

    def with_group(other):
        groups = {**config["config_groups"], "other": other["config_groups"]["group_0"]}
        return config | {"config_groups": groups}

    for scheme, alone, mixed in (
        ({"num_bits": 8, "group_size": 64}, "num_bits", "weight_shape: expected"),
        ({"num_bits": 3, "group_size": 32}, "num_bits", "weight_shape: expected"),
        ({"type": "float", "group_size": 128}, "strategy", "strategy"),
    ):
        other, its_config, _ = by_compressed_tensors(w, **scheme)
        with pytest.raises(nybl.Error, match=alone):
            check_config(its_config)
        with pytest.raises(nybl.Error, match=mixed):
            from_tensors(other, with_group(its_config))
        assert_decodes_to(from_tensors(tensors, with_group(its_config)), theirs(tensors))

    rotations = {"config_groups": {"v": {"type": "hadamard"}}}
    with pytest.raises(nybl.Error, match="transform_config"):
        from_tensors(tensors, config | {"transform_config": rotations})
    with pytest.raises(nybl.Error, match=r"weight_g_idx: .* reordered"):
        from_tensors(tensors | {"weight_g_idx": torch.randperm(256) // 32}, config)
    tensors, config, _ = by_compressed_tensors(w, **INT4, symmetric=False)
    del tensors["weight_zero_point"]
    with pytest.raises(nybl.Error, match="weight_zero_point: there is no such tensor"):
        from_tensors(tensors, config)
    tensors, config, _ = by_compressed_tensors(w, **BLOCKS)
    similar = by_compressed_tensors(w, **BLOCKS | {"block_structure": [160, 128]})[1]
    with pytest.raises(nybl.Error, match="fits one of the config's blocks"):
        from_tensors(tensors, with_group(similar))


def layer_of(names, experts=11):
    """Each matrix has a global scale of its own."""
    matrices = {
        f"mlp.{e}.{name}": random_matrix(*shape, format="nvfp4")
        for e in range(experts)
        for name, shape in zip(names, ((48, 32), (48, 32), (32, 48)), strict=True)
        if name
    }
    modules = {
        name: {"weight": q.codes, "weight_scale": q.scales, "weight_scale_2": q.global_scale}
        | {"input_scale": torch.ones(()), "bias": torch.randn(q.shape[0])}
        for name, q in matrices.items()
    }
    return matrices, modules, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


@pytest.mark.parametrize("names", [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")])
@pytest.mark.parametrize("ids", [None, [10, 2]])
def test_experts_are_stacked(names, ids, tmp_path):
    matrices, modules, config = layer_of(names)
    ffn = saved(tmp_path, modules, config).experts("mlp", ids, limit=10.0)
    assert ffn.limit == 10
    for role, name in zip(("gate", "up", "down"), names, strict=True):
        keys = [f"mlp.{e}.{name}" for e in ids or range(11)]
        assert_identical(list(decode(getattr(ffn, role))), [decode(matrices[k]) for k in keys])
        assert_identical(list(getattr(ffn, f"{role}_bias")), [modules[k]["bias"] for k in keys])


def test_a_layer_must_be_whole(tmp_path):
    _, modules, config = layer_of((None, "up_proj", "down_proj"), 3)
    checkpoint = saved(tmp_path, modules, config)
    assert checkpoint.experts("mlp", activation="relu2").gate is None
    assert checkpoint.experts("mlp", [], activation="relu2").down.shape == (0, 32, 48)
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"num_experts": 4}}))
    with pytest.raises(nybl.Error, match=r"mlp: expected 4 experts, .* got 3"):
        checkpoint.experts("mlp", activation="relu2")
    with pytest.raises(nybl.Error, match="mlp: it has no gate_proj"):
        checkpoint.experts("mlp")
    with pytest.raises(nybl.Error, match="ffn: expected <expert>"):
        checkpoint.experts("ffn")
    for module, message in (
        ({"weight": torch.ones(48, 32)}, r"up_proj.weight: stack: matrices\[1\]: expected NVFP4"),
        ({}, r"mlp\.1\.up_proj\.weight: there is no such tensor"),
    ):
        (folder := tmp_path / str(len(module))).mkdir()
        with pytest.raises(nybl.Error, match=message):
            saved(folder, modules | {"mlp.1.up_proj": module}, config).experts(
                "mlp", activation="relu2"
            )
