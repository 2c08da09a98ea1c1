import copy
import dataclasses
import subprocess
import sys
import weakref

import float64
import pytest
import torch
import transformers
from checks import assert_identical, assert_rows_close
from safetensors.torch import save_file
from tiny_models import FORMATS, PROMPT, accelerate, decode, tiny_model, write_gpt_oss

import nybl

EXPERT_MODELS = ["gpt_oss", "qwen3_moe", "mixtral"]
DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.mark.parametrize("kind", EXPERT_MODELS)
def test_layer_agrees_with_transformers(device, kind):
    """Their module runs in float64; ours runs in BF16, with nybl's own routing."""
    model = tiny_model(kind, torch.bfloat16, hidden_size=256).to(device)
    model.set_experts_implementation("eager")
    theirs = copy.deepcopy(model.model.layers[0].mlp).double()
    x = 3 * torch.randn(50, 256, device=device).bfloat16()  # Enough to reach gpt-oss's clamps.
    expected = theirs(x.double()[None])[0].view(x.shape)

    router = theirs.router if kind == "gpt_oss" else theirs.gate
    bias = router.bias.float() if kind == "gpt_oss" else None
    logits = nybl.gemm(x, router.weight.bfloat16(), bias, out_dtype=torch.float32)
    routing = nybl.route(logits, router.top_k)
    model.set_experts_implementation("nybl")
    assert_rows_close(model.model.layers[0].mlp.experts(x, *routing), expected, 6e-3)
    accelerate(model)
    assert_rows_close(model.model.layers[0].mlp.experts(x, *routing), expected, 6e-3)


@pytest.mark.parametrize("kind", ["llama", "phi3", "gemma", *EXPERT_MODELS])
def test_accelerate_keeps_the_logits(kind):
    model = tiny_model(kind)
    expected = model(PROMPT).logits
    weights = [weakref.ref(p) for n, p in model.named_parameters() if "down_proj" in n]
    random_state = torch.get_rng_state()
    report = accelerate(model)
    assert (len(report.swapped), report.left_alone) == (2, {})
    assert not any(weight() is not None for weight in weights)
    assert_identical(torch.get_rng_state(), random_state)
    assert_rows_close(model(PROMPT).logits, expected, 1e-4)
    assert set(accelerate(model).left_alone.values()) == {"it is already nybl's"}


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@pytest.mark.parametrize("format", FORMATS)
def test_accelerate_quantizes(kind, format):
    model = tiny_model(kind)
    for name, weight in model.named_parameters():
        if name.endswith(("gate_proj.weight", "up_proj.weight")):
            weight[0, 0] = 0.7  # Gate and up share NVFP4's global scale.
    rounded = copy.deepcopy(model)
    for name, weight in rounded.named_parameters():
        if ".mlp." in name and name.endswith(("_proj", "_proj.weight")):
            rows = weight.mT if kind == "gpt_oss" else weight
            options = {"block": (1, rows.shape[-1])} if format == "fp8" else {}
            rows.copy_(decode(nybl.quantize(rows, format=format, **options)))
    accelerate(model, format)
    assert_rows_close(model(PROMPT).logits, rounded(PROMPT).logits, 1e-4)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("gemma", {"hidden_act": "mish"}, "does not compute"),
        ("llama", {"hidden_act": "relu"}, "does not compute"),
        ("mixtral", {"hidden_act": "quick_gelu"}, "does not compute"),
    ],
)
def test_other_activations_are_left_alone(kind, changes, reason, capsys):
    model = tiny_model(kind, torch.bfloat16, **changes)
    expected = model(PROMPT).logits
    report = nybl.accelerate(model)
    assert not report.swapped
    assert [reason in why for why in report.left_alone.values()] == [True, True]
    assert reason in capsys.readouterr().err
    assert_identical(model(PROMPT).logits, expected)


def test_altered_layers_are_left_alone():
    model = tiny_model("llama", num_hidden_layers=6)
    blocks = [layer.mlp for layer in model.model.layers]
    blocks[0].up_proj.register_forward_hook(lambda *_: None)
    blocks[1].up_proj = torch.nn.Sequential(blocks[1].up_proj)
    blocks[2].act_fn = torch.nn.Sequential(torch.nn.Hardtanh(-1e9, 10), torch.nn.SiLU())
    blocks[3].to("meta")
    model.model.layers[4].mlp = torch.nn.Linear(96, 96)
    report = accelerate(model)
    assert report.swapped == ["model.layers.5.mlp"]
    words = ["hooks", "Sequential", "does not compute", "meta", "neither"]
    for word, why in zip(words, report.left_alone.values(), strict=True):
        assert word in why


def test_accelerated_model_moves_and_copies(device):
    model = tiny_model("gpt_oss")
    converted_first = copy.deepcopy(model).to(device, torch.bfloat16)
    accelerate(model), accelerate(converted_first)
    moved = copy.deepcopy(model).to(device, torch.bfloat16)
    prompt = PROMPT.to(device)
    assert_identical(moved(prompt).logits, converted_first(prompt).logits)
    assert_identical(list(moved.state_dict().values()), list(converted_first.state_dict().values()))


@pytest.mark.parametrize("swapped", [False, True])
def test_model_compiles(swapped):
    model = tiny_model("gpt_oss")
    model.set_experts_implementation("nybl")
    if swapped:
        accelerate(model, "mxfp4")
    for layer, tokens in zip((layer.mlp for layer in model.model.layers), (5, 9), strict=True):
        x = torch.randn(1, tokens, 96)
        assert_identical(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_registration_when_transformers_is_imported_first():
    """This process imported nybl first."""
    code = "import transformers.integrations.moe as m, nybl; m.ALL_EXPERTS_FUNCTIONS['nybl']"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_gpt_oss_checkpoint_matches_the_dequantised_path(tmp_path):
    write_gpt_oss(tmp_path)
    widened = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    ).float()
    model = nybl.load_gpt_oss(tmp_path, dtype=torch.float32, progress=False)
    assert type(model) is transformers.GptOssForCausalLM
    assert_rows_close(model(PROMPT).logits, widened(PROMPT).logits, 1e-4)
    options = {"max_new_tokens": 8, "do_sample": False}
    assert_identical(model.generate(PROMPT, **options), widened.generate(PROMPT, **options))
    assert "MXFP4" in repr(model.model.layers[0].mlp.experts)


@pytest.mark.parametrize("settings", [{"swiglu_limit": 0.5}, {"swiglu_alpha": 0.5}])
def test_gpt_oss_follows_its_config(device, tmp_path, settings):
    write_gpt_oss(tmp_path, **settings)
    ffn = nybl.Checkpoint(tmp_path).gpt_oss_experts(0)
    alpha, limit = settings.get("swiglu_alpha", 1.702), settings.get("swiglu_limit", 7)
    x, (ids, weights) = 3 * torch.randn(9, 96).bfloat16(), nybl.route(torch.randn(9, 6), 4)
    expected = float64.moe(x, dataclasses.replace(ffn, alpha=alpha, limit=limit), ids, weights)
    experts = nybl.load_gpt_oss(tmp_path, device, progress=False).model.layers[0].mlp.experts
    assert_rows_close(experts(*(t.to(device) for t in (x, ids, weights))).cpu(), expected, 6e-3)


@pytest.mark.parametrize("stale", [False, True])
def test_gpt_oss_takes_the_single_file_before_an_index(tmp_path, stale):
    """As transformers does."""
    write_gpt_oss(tmp_path)
    expected = nybl.load_gpt_oss(tmp_path, progress=False)(PROMPT).logits
    checkpoint = nybl.Checkpoint(tmp_path)
    tensors = {name: checkpoint.tensor(name).clone() for name in checkpoint.names()}
    write_gpt_oss(tmp_path)  # Other weights.
    if stale:
        next(tmp_path.glob("model-*")).unlink()
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    assert_identical(nybl.load_gpt_oss(tmp_path, progress=False)(PROMPT).logits, expected)


def test_gpt_oss_with_a_shard_cut_short(tmp_path):
    write_gpt_oss(tmp_path)
    shard = next(tmp_path.glob("model-00002*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(nybl.Error, match=shard.name):
        nybl.load_gpt_oss(tmp_path, progress=False)


def test_gpt_oss_generates_in_bfloat16(device, tmp_path):
    write_gpt_oss(tmp_path)
    model = nybl.load_gpt_oss(tmp_path, device, progress=False)
    exact = nybl.load_gpt_oss(tmp_path, dtype=torch.float32, progress=False)(PROMPT).logits
    logits = model(PROMPT.to(device)).logits.cpu()
    # The median, since rounding may flip a router's choice for a token or two.
    assert ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 3e-2
    assert model.generate(PROMPT.to(device), max_new_tokens=4, min_new_tokens=4).shape == (2, 14)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (f"{DOWN}_scales", None),
        ("model.norm.weight", None),
        ("model.norm.weight", lambda tensor: tensor[:5]),
        (f"{DOWN}_bias", lambda tensor: tensor[:5]),
    ],
)
def test_faulty_gpt_oss_checkpoint(tmp_path, name, change):
    def damage(tensors):
        tensor = tensors.pop(name)
        if change:
            tensors[name] = change(tensor)

    write_gpt_oss(tmp_path, damage)
    with pytest.raises(nybl.Error, match=f"{tmp_path}.*{name}"):
        nybl.load_gpt_oss(tmp_path, progress=False)
