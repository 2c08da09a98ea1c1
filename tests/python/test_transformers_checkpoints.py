"""Checkpoints that others quantised: loaded as they are, and saved again."""

import copy
import json

import pytest
import torch
from checks import assert_identical, assert_rows_close
from families import outputs, small_model
from quantized_checkpoints import LAYOUTS, write_checkpoints
from safetensors.torch import load_file
from tiny_models import assert_has_the_weights, load, load_plainly, tiny_model

import nybl

pytestmark = pytest.mark.filterwarnings("ignore:.*would misread")
WHOLE_BLOCKS = {"hidden_size": 128, "intermediate_size": 256}
WITH_ZEROS = ("zeros-int4", "gptq-int4", "awq-int4")
DOWN = "model.layers.1.block_sparse_moe.experts.2.w2"


def formats(model):
    return {model.get_submodule(name).ffn.down.format for name in model.nybl_report.swapped}


def check_loading(folder, **options):
    model = load(folder / "quantized", **options).requires_grad_(False)
    expected = load_plainly(folder / "decoded").requires_grad_(False)
    assert_rows_close(outputs(model), outputs(expected), 1e-4)
    return model


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("layout", sorted(LAYOUTS.keys() - {"deepseek-v4"}))
def test_checkpoint_stays_in_its_format(layout, kind, tmp_path, monkeypatch):
    """Attention is quantised too. Each gate has scales of its own, and ends inside a block."""
    write_checkpoints(tiny_model(kind), layout, tmp_path)
    decoded = []
    monkeypatch.setattr(
        "nybl.integrations.transformers._quantizer.dequantize",
        lambda q, dtype: decoded.append(q) or nybl.dequantize(q, dtype),
    )
    model = check_loading(tmp_path, quantize="mxfp4")
    assert len(decoded) == 2 * 4
    assert (formats(model), model.nybl_report.left_alone) == ({layout.split("-")[1]}, {})

    model.save_pretrained(tmp_path / "again")
    again = load(tmp_path / "again").requires_grad_(False)
    assert formats(again) == formats(model)
    emptied = copy.deepcopy(model)
    for name in model.nybl_report.swapped:
        for buffer in emptied.get_submodule(name).buffers():
            buffer.zero_()
    emptied.load_state_dict(model.state_dict())
    for other in (again, emptied):  # A multiplier is saved as a divisor, in float32.
        assert_rows_close(outputs(other), outputs(model), 1e-5 * (layout == "modelopt-nvfp4"))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("layout", sorted(LAYOUTS.keys() - {"deepseek-v4"}))
def test_transformers_reads_a_save_rightly_or_is_made_to_refuse_it(layout, kind, tmp_path):
    if layout == "block-fp8" and torch.cuda.is_available():
        pytest.skip("with a GPU, transformers wants kernels from the Hub")
    write_checkpoints(tiny_model(kind, **WHOLE_BLOCKS), layout, tmp_path)
    model = load(tmp_path / "quantized", dtype=torch.bfloat16).requires_grad_(False)
    model.save_pretrained(tmp_path / "again")
    if kind == "mixtral" and layout.endswith(("nvfp4", "blocks-fp8", *WITH_ZEROS)):
        with pytest.raises(ValueError, match="would misread"):
            load_plainly(tmp_path / "again")
    else:
        assert_has_the_weights(load_plainly(tmp_path / "again"), model)


@pytest.mark.parametrize("layout", ["block-fp8", "deepseek-v4"])
def test_deepseeks_layouts_are_saved_as_they_came(layout, tmp_path):
    is_v4 = layout == "deepseek-v4"
    original = small_model("deepseek_v4") if is_v4 else tiny_model("mixtral", **WHOLE_BLOCKS)
    came = write_checkpoints(original, layout, tmp_path)
    model = check_loading(tmp_path)
    assert formats(model) == ({"fp8", "mxfp4"} if is_v4 else {"fp8"})

    model.save_pretrained(tmp_path / "again")
    saved = load_file(tmp_path / "again/model.safetensors")
    names = [name for name in came if "experts" in name]
    assert sorted(name for name in saved if "experts" in name) == sorted(names)
    for name in names:
        assert saved[name].dtype == came[name].dtype
        assert_identical(saved[name].view(torch.uint8), came[name].view(torch.uint8))
    assert_identical(outputs(load(tmp_path / "again")), outputs(model))
    if not torch.cuda.is_available():  # With a GPU, transformers wants kernels from the Hub.
        assert_rows_close(outputs(load_plainly(tmp_path / "again")), outputs(model), 1e-4)


def test_layers_in_floats_are_rounded_and_others_never_twice(tmp_path):
    model = tiny_model("llama", num_hidden_layers=4)
    write_checkpoints(model, "group-int4", tmp_path, leave=r"0\.mlp|1\.mlp\.down")
    model = load(tmp_path / "quantized", "fp8", skip="*.2")
    assert [
        getattr(layer.mlp, "ffn", None) and layer.mlp.ffn.down.format
        for layer in model.model.layers
    ] == ["fp8", None, None, "int4"]
    assert "only some" in model.nybl_report.left_alone["model.layers.1.mlp"]
    expected = load_plainly(tmp_path / "decoded").state_dict()
    for name in ("model.layers.1.mlp.up_proj.weight", "model.layers.2.mlp.down_proj.weight"):
        assert_identical(model.get_parameter(name).data, expected[name])

    model.save_pretrained(tmp_path / "mixed")
    assert_identical(outputs(load(tmp_path / "mixed", skip=["*.1", "*.2"])), outputs(model))
    assert_rows_close(outputs(load_plainly(tmp_path / "mixed")), outputs(model), 2e-2)


def _drop(*names):
    return lambda tensors: [tensors.pop(name) for name in names]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": _drop(f"{DOWN}.weight_scale_inv")}, DOWN),
        ({"change": _drop("model.layers.0.self_attn.q_proj.weight_scale_inv")}, "q_proj"),
        ({"change": _drop(f"{DOWN}.weight", f"{DOWN}.weight_scale_inv")}, "down_proj.*shape"),
        ({"change": lambda t: t.update({f"{DOWN}.pre_quant_scale": torch.ones(9)})}, "pre_quant"),
        ({"leave": DOWN}, f"{DOWN}.weight has floats"),
    ],
)
def test_faulty_checkpoint(options, message, tmp_path):
    write_checkpoints(tiny_model("mixtral"), "block-fp8", tmp_path, **options)
    with pytest.raises(nybl.Error, match=message):
        load(tmp_path / "quantized")


def test_config_that_does_not_say_how_it_was_quantised(tmp_path):
    write_checkpoints(tiny_model("llama"), "modelopt-fp8", tmp_path)
    file = tmp_path / "quantized/config.json"
    config = json.loads(file.read_text())
    apart = {"quantization": {"quant_algo": config.pop("quantization_config")["quant_algo"]}}
    file.write_text(json.dumps(config))
    with pytest.raises(nybl.Error, match="quant_method"):
        load(tmp_path / "quantized")
    (tmp_path / "quantized/hf_quant_config.json").write_text(json.dumps(apart))
    assert formats(check_loading(tmp_path)) == {"fp8"}
