"""State dicts, `save_pretrained` and `nybl.from_pretrained`."""

import copy
import json
import runpy

import pytest
import torch
import transformers
from checks import assert_identical, assert_rows_close
from families import small_model
from safetensors.torch import load_file, save_file
from test_examples import ROOT
from tiny_models import (
    FORMATS,
    PROMPT,
    accelerate,
    assert_has_the_weights,
    load,
    load_plainly,
    tiny_model,
    write_gpt_oss,
)
from transformers import conversion_mapping
from transformers.core_model_loading import WeightRenaming

import nybl

KINDS = ["llama", "phi3", "mixtral", "qwen3_moe", "granitemoe", "gpt_oss"]
pytestmark = pytest.mark.filterwarnings("ignore:.*would misread")


def logits(model):
    with torch.no_grad():
        return model(PROMPT.to(model.device)).logits


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kind", ["llama", "phi3", "gpt_oss"])
@pytest.mark.parametrize("quantize", [None, *FORMATS])
def test_load_state_dict(device, kind, quantize):
    model, new = (tiny_model(kind, torch.bfloat16).to(device) for _ in range(2))
    floats = {name: tensor.cpu() for name, tensor in new.state_dict().items()}
    accelerate(model, quantize), accelerate(new, quantize)
    if not quantize:
        torch.testing.assert_close(new.state_dict(), floats, rtol=0, atol=0, check_device=False)
    for tensors in (floats, new.state_dict()):
        target = copy.deepcopy(model)
        addresses = [buffer.data_ptr() for buffer in target.buffers()]
        target.load_state_dict(tensors)
        assert_identical(logits(target), logits(new))
        assert [buffer.data_ptr() for buffer in target.buffers()] == addresses

    downs = {name: tensor for name, tensor in floats.items() if "down_proj" in name}
    assert set(model.load_state_dict(downs, strict=False).missing_keys) == floats.keys() - downs
    model.load_state_dict({name: floats[name] for name in floats.keys() - downs}, strict=False)
    assert_identical(logits(model), logits(new))
    with pytest.raises(nybl.Error, match=r"down_proj.*expected shape"):
        model.load_state_dict({name: t[:2] for name, t in downs.items()}, strict=False)
    assert_identical(logits(model), logits(new))


@pytest.mark.parametrize("kind", KINDS)
def test_floats_are_saved_as_transformers_saves_them(kind, tmp_path):
    model = tiny_model(kind)
    model.save_pretrained(tmp_path / "theirs")
    accelerate(model)
    model.save_pretrained(tmp_path / "ours")
    assert files(tmp_path / "ours") == files(tmp_path / "theirs")
    assert_identical(logits(load(tmp_path / "ours")), logits(model))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", FORMATS)
def test_quantise_while_loading_then_save_and_load(device, kind, format, tmp_path, monkeypatch):
    model = tiny_model(kind, torch.bfloat16)
    model.save_pretrained(tmp_path / "floats")
    model = load_plainly(tmp_path / "floats", device_map=device)
    accelerate(model, format)
    loaded = load(tmp_path / "floats", format, device_map=device)
    assert (len(loaded.nybl_report.swapped), loaded.nybl_report.left_alone) == (2, {})
    assert_identical(logits(loaded), logits(model))

    loaded.save_pretrained(tmp_path / format, max_shard_size="100KB")
    assert not hasattr(loaded.config, "quantization_config")
    for conversion in ("_schemes.quantize", "_quantizer.dequantize", "_rows.dequantize"):
        monkeypatch.delattr(f"nybl.integrations.transformers.{conversion}")
    again = load(tmp_path / format, device_map=device)
    assert {again.get_submodule(n).ffn.down.format for n in again.nybl_report.swapped} == {format}
    assert_identical(logits(again), logits(model))


def test_state_dict_is_not_quantised_twice():
    model, other = tiny_model("llama"), tiny_model("llama")
    accelerate(model, "int4"), accelerate(other, "fp8")
    with pytest.raises(nybl.Error, match="gate_proj"):
        model.load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("kind", "skip", "format"),
    [
        *((kind, [], format) for kind in ("llama", "phi3") for format in FORMATS),
        *(("mixtral", [], format) for format in ("mxfp4", "fp8", "int4")),
        ("llama", ["*.0"], "mxfp4"),
        ("qwen3_moe", [], "mxfp4"),
    ],
)
def test_transformers_loads_the_save(kind, skip, format, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = tiny_model(kind, torch.bfloat16)
    accelerate(model, format, skip=skip)
    model.save_pretrained(tmp_path)
    theirs, faults = load_plainly(tmp_path, output_loading_info=True)
    assert not any(faults.values())
    assert_has_the_weights(theirs, model)
    if format in ("mxfp4", "int4"):
        assert_rows_close(logits(torch.nn.Module.float(theirs)), logits(model.float()), 1e-4)


@pytest.mark.parametrize(
    ("kind", "skip", "format"),
    [("granitemoe", [], "mxfp4"), ("mixtral", ["*.0"], "mxfp4"), ("mixtral", [], "nvfp4")],
)
def test_transformers_refuses_experts_that_it_would_misread(
    kind, skip, format, tmp_path, monkeypatch
):
    pytest.importorskip("compressed_tensors")
    model = tiny_model(kind)
    accelerate(model, format, skip=skip)
    with pytest.warns(UserWarning, match="would misread"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"nybl.from_pretrained. transformers would misread"):
        load_plainly(tmp_path)
    assert_identical(logits(load(tmp_path, skip=skip)), logits(model))
    assert "model.norm.weight" in nybl.Checkpoint(tmp_path).names()

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # Should the check fail.
    with pytest.raises(nybl.Error, match="push_to_hub"):
        model.save_pretrained(tmp_path, push_to_hub=True)

    # If transformers comes to read these rightly, the refusal can go.
    try:
        theirs = torch.nn.Module.float(load_plainly(tmp_path, transformers_weights=None))
    except RuntimeError as error:
        refusal = str(error)
    else:
        refusal = None
        assert ((logits(theirs) - logits(model)).norm() / logits(model).norm()).nan_to_num(1) > 0.1
    assert refusal is None or "automatic conversion" in refusal

    model.save_pretrained(tmp_path, dequantize=True)
    assert_rows_close(logits(load_plainly(tmp_path)), logits(model), 1e-4)


@pytest.mark.parametrize(("other", "reason"), [(None, "quantised$"), ("fp8", "quantised alike$")])
def test_transformers_refuses_llama_4_with_experts_that_differ(other, reason, tmp_path):
    model = small_model("llama4")
    accelerate(model, "mxfp4", skip="*.0")
    accelerate(model, other)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"takes all experts to be {reason}"):
        type(model).from_pretrained(tmp_path)


def test_rules_that_would_lose_a_matrix_are_an_error(tmp_path):
    model = tiny_model("llama", mlp_bias=False)
    accelerate(model, "mxfp4")
    model._weight_conversions = [WeightRenaming("both", name) for name in ("gate_proj", "up_proj")]
    with pytest.raises(nybl.Error, match="one name"):
        model.save_pretrained(tmp_path)
    assert not files(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_transformers_loads_granite_once_it_has_a_rule(format, tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")
    model = tiny_model("granitemoe", torch.bfloat16)
    accelerate(model, format)
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(conversion_mapping, "_checkpoint_conversion_mapping_cache", None)
    monkeypatch.setattr(conversion_mapping, "USER_REGISTERED_MAPPINGS", set())
    load_with_a_rule = runpy.run_path(ROOT / "examples/load_without_nybl.py")["load"]
    if format == "nvfp4":
        with pytest.raises(SystemExit, match="global scales"):
            load_with_a_rule(tmp_path)
    else:
        assert_has_the_weights(load_with_a_rule(tmp_path), model)


@pytest.mark.parametrize(
    ("kind", "name", "shape"),
    [
        ("mixtral", "block_sparse_moe.experts.3.w3.weight", (160, 96)),
        ("qwen3_moe", "mlp.experts.7.down_proj.weight", (96, 64)),
    ],
)
def test_mxfp4_is_saved_under_the_familys_own_names(kind, name, shape, tmp_path):
    """So that what one release of transformers saved, another loads."""
    model = tiny_model(kind)
    model.save_pretrained(tmp_path)
    name = f"model.layers.1.{name}"
    expected = nybl.quantize(nybl.Checkpoint(tmp_path).tensor(name))
    accelerate(model, "mxfp4")
    for _ in range(2):
        model.save_pretrained(tmp_path)
        assert_identical(nybl.Checkpoint(tmp_path).mxfp4(name, shape), expected)
        model = load(tmp_path)


def test_tied_layers_come_back_tied_and_in_mxfp4(tmp_path):
    model = tiny_model("zamba")
    names = accelerate(model, "mxfp4").swapped
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    (down,) = {loaded.get_submodule(name).ffn.down for name in names}
    assert (len(names), down.format) == (2, "mxfp4")
    assert_identical(logits(loaded), logits(model))


def test_gpt_oss_is_saved_as_it_came(tmp_path):
    write_gpt_oss(tmp_path)
    checkpoint = nybl.Checkpoint(tmp_path)
    tensors = {name: checkpoint.tensor(name).clone() for name in checkpoint.names()}
    load(tmp_path).save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors, rtol=0, atol=0)
    widened = load_plainly(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert_rows_close(logits(widened.float()), logits(load(tmp_path, dtype=torch.float32)), 1e-4)


def test_checkpoint_with_quantised_attention(tmp_path):
    """Written by compressed-tensors itself, with every Linear in MXFP4."""
    library = pytest.importorskip("compressed_tensors")
    model = tiny_model("llama", torch.bfloat16)
    config = library.quantization.QuantizationConfig(
        config_groups={"MXFP4A16": ["Linear"]}, ignore=["lm_head"]
    )
    expected = copy.deepcopy(model)
    library.quantization.apply_quantization_config(model, config)
    for name, linear in model.named_modules():
        if hasattr(linear, "weight_scale"):
            q = nybl.quantize(linear.weight)
            linear.weight_scale.data = torch.exp2(q.scales - 127.0).bfloat16()
            linear.weight.data = (
                expected.get_submodule(name).weight.copy_(nybl.dequantize(q)).clone()
            )
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    loaded = load(tmp_path)
    assert loaded.model.layers[0].mlp.ffn.down.format == "mxfp4"
    assert_rows_close(logits(loaded.float()), logits(expected.float()), 1e-4)


@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_loading_over_several_devices(device, format, tmp_path):
    model = tiny_model("mixtral", torch.bfloat16)
    accelerate(model, format)
    model.save_pretrained(tmp_path)
    main = 0 if device == "cuda" else "cpu"
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], main)
    places |= {"model.layers.1": "cpu", "model.norm": main, "lm_head": "disk"}
    split = load(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert [layer.mlp.experts.ffn.down.device.type for layer in split.model.layers] == [
        device,
        "cpu",
    ]
    error = (logits(split).cpu() - logits(model)).norm(dim=-1) / logits(model).norm(dim=-1)
    assert error.median() < 3e-2
    assert split.generate(PROMPT.to(device), max_new_tokens=3, min_new_tokens=3).shape == (2, 13)
    places["model.layers.1"] = "disk"
    with pytest.raises(nybl.Error, match=r"layers\.1.*disk"):
        load(tmp_path, device_map=places, offload_folder=tmp_path / "offload")


def test_failed_save_leaves_the_old_files(tmp_path, monkeypatch):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    old, written = files(tmp_path), []
    accelerate(model, "mxfp4")

    def fill_the_disk(tensors, file, **options):
        if written:
            raise OSError("no space left")
        written.append(save_file(tensors, file, **options))

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert files(tmp_path) == old


def test_other_quantisation_is_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(nybl.Error, match=r"quant_method.*bitsandbytes"):
        load(tmp_path)


def test_options_reach_transformers(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "inner")
    options = {"dtype": torch.float16, "attn_implementation": "eager", "use_cache": False}
    model = load(tmp_path, "mxfp4", subfolder="inner", precision="fast", skip="*.1", **options)
    assert (model.dtype, model.config._attn_implementation) == (torch.float16, "eager")
    assert not model.config.use_cache
    assert model.nybl_report.swapped == ["model.layers.0.mlp"]
    assert model.model.layers[0].mlp.precision == "fast"
