"""Layers that are not quite what they seem, and layers that something else holds on to."""

import copy
import io
import weakref

import accelerate as hf_accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
from checks import assert_identical, assert_rows_close
from tiny_models import PROMPT, accelerate, tiny_model
from torch import nn

import nybl

EXPERTS = ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"]


def bf16_model(kind, device, **changes):
    return tiny_model(kind, torch.bfloat16, **changes).to(device)


def logits(model, device):
    with torch.no_grad():
        return model(PROMPT.to(device)).logits


def assert_mostly_close(result, expected):
    """The median, since BF16's rounding may flip a router's choice for a token or two."""
    result, expected = result.float().cpu(), expected.float().cpu()
    assert ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 3e-2


class Block(nn.Module):
    def __init__(self, combine=lambda self, gate, up: F.silu(gate) * up, **attributes):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(64, 160), nn.Linear(64, 160)
        self.down_proj, self.combine = nn.Linear(160, 64), combine
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, states):
        return self.down_proj(self.combine(self, self.gate_proj(states), self.up_proj(states)))


def holding(*blocks, device="cpu"):
    return nn.Sequential(*blocks).requires_grad_(False).to(device, torch.bfloat16)


def clamped(self, gate, up):
    return F.silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        {"target_modules": "all-linear"},
    ],
)
def test_adapter_on_the_experts(device, kind, targets):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **targets)
    model = peft.get_peft_model(bf16_model(kind, device), config)
    expected = logits(model, device)
    report = accelerate(model)
    assert not report.swapped
    assert ["merge an adapter" in why for why in report.left_alone.values()] == [True, True]
    assert_identical(logits(model, device), expected)
    model.set_experts_implementation("nybl")
    assert_mostly_close(logits(model, device), expected)
    model = model.merge_and_unload()
    assert accelerate(model).swapped == EXPERTS
    assert_mostly_close(logits(model, device), expected)


def test_adapter_on_attention_before_or_after(device, tmp_path):
    base = bf16_model("llama", device)
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    before = peft.get_peft_model(copy.deepcopy(base), config)
    expected = logits(before, device)
    assert len(accelerate(before).swapped) == len(accelerate(base).swapped) == 2
    assert_mostly_close(logits(before, device), expected)
    before.save_pretrained(tmp_path)
    after = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert_identical(logits(after, device), logits(before, device))
    base.load_adapter(str(tmp_path))
    assert_mostly_close(logits(base, device), expected)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_adapter_on_a_swapped_layer_is_never_dropped(device, kind, tmp_path):
    base = bf16_model(kind, device)
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")
    adapted = peft.get_peft_model(copy.deepcopy(base), config)
    assert "merge an adapter" in str(accelerate(adapted))
    adapted.save_pretrained(tmp_path)
    accelerate(base)
    expected = logits(base, device)
    with pytest.raises(nybl.Error, match=r"no place for \S*lora_"):
        base.load_adapter(str(tmp_path))
    assert_identical(logits(base, device), expected)
    with pytest.raises(nybl.Error, match=r"no place for \S*lora_"):
        peft.PeftModel.from_pretrained(base, tmp_path)


def change_experts(model, change):
    for layer in model.model.layers:
        experts = layer.mlp.experts
        if isinstance(change, dict):
            for name, value in change.items():
                setattr(experts, name, value)
        else:
            experts.__class__ = type("Changed", (type(experts),), {"forward": change})


def normed(self, x, ids, weights):
    return F.rms_norm(type(self).__base__.forward(self, x, ids, weights), x.shape[-1:])


def renormalised(self, x, ids, weights):
    return type(self).__base__.forward(self, x, ids, weights / weights.sum(-1, keepdim=True))


def last_is_idle(self, x, ids, weights):
    return type(self).__base__.forward(self, x, ids, weights * (ids != 3))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (normed, "does not compute"),
        (renormalised, "does not compute"),
        (last_is_idle, "does not compute"),
        ({"has_something_new": True}, "sets has_something_new"),
        ({"scale": nn.Parameter(torch.ones(4))}, "tensor scale"),
        ({"norm": nn.Identity()}, "child norm"),
    ],
)
def test_experts_that_differ(device, change, reason):
    model = bf16_model("mixtral", device)
    change_experts(model, change)
    expected = logits(model, device)
    with pytest.raises(nybl.Error, match=f"{EXPERTS[0]}.*{reason}"):
        model.set_experts_implementation("nybl")
    report = accelerate(model)
    assert list(report.left_alone) == EXPERTS
    assert reason in report.left_alone[EXPERTS[0]]
    assert_identical(logits(model, device), expected)


def test_experts_implementation_follows_a_later_change():
    model = tiny_model("gpt_oss")
    model.set_experts_implementation("nybl")
    change_experts(model, {"limit": 0.5})
    result = model(PROMPT).logits
    model.set_experts_implementation("eager")
    assert_rows_close(result, model(PROMPT).logits, 1e-4)


@pytest.mark.parametrize("limit", [100, 30000.0])
def test_clamp_is_kept(device, limit):
    model = holding(Block(clamped, limit=limit), device=device)
    x = (5 * limit * torch.randn(7, 64)).to(device, torch.bfloat16)
    expected = copy.deepcopy(model).double()(x.double())
    assert accelerate(model).swapped == ["0"]
    assert_rows_close(model(x), expected, 6e-3)
    assert_identical(model[0](states=x), model(x))


@pytest.mark.parametrize(
    "combine",
    [
        lambda self, gate, up: F.silu(gate.clamp(max=100)) * up,
        lambda self, gate, up: F.silu(gate) * up.clamp(min=-1e5),
        lambda self, gate, up: (F.silu(gate) * up).clamp(-65504, 65504),
        lambda self, gate, up: F.silu(gate.clamp(-7, 7)) * up.clamp(-7, 7),
        lambda self, gate, up: F.silu(gate) * up * 1.001,
        lambda self, gate, up: F.silu(up) * gate,
    ],
)
def test_block_that_differs_a_little(device, combine):
    report = accelerate(holding(Block(combine, limit=7), device=device))
    assert "does not compute" in report.left_alone["0"]


@pytest.mark.parametrize(
    ("activation", "combine"),
    [
        ("gelu", lambda self, gate, up: F.gelu(gate) * up),
        ("gelu_tanh", lambda self, gate, up: F.gelu(gate, approximate="tanh") * up),
        ("relu2", lambda self, gate, up: F.relu(gate) ** 2 * up),
        ("swiglustep", lambda self, gate, up: F.silu(gate).clamp(max=7) * up.clamp(-7, 7)),
        ("situ", lambda _, g, u: 4 * torch.tanh(g / 4) * g.sigmoid() * 25 * torch.tanh(u / 25)),
        ("silu", lambda self, gate, up: F.silu(gate) * up.view(*up.shape[:-1], 160)),
    ],
)
def test_activation_is_told_from_the_others(activation, combine):
    model = holding(Block(combine, limit=7, gate_cap=4, up_cap=25))
    assert accelerate(model).swapped == ["0"]
    assert model[0].ffn.activation == activation


def test_block_that_is_needed_as_it_is():
    class Masked(Block):
        def forward(self, x, mask=None):
            return super().forward(x)

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = Block()

        def forward(self, x):
            block = self.mlp
            return block(x.to(block.down_proj.weight.dtype))

    tied, head = Block(), nn.Linear(64, 160)
    head.weight = tied.up_proj.weight
    compiled = torch.compile(Block(), backend="eager")
    report = accelerate(holding(Masked(), Reader(), tied, compiled, head))
    words = ["mask=None", "Reader.forward reads its down_proj", "tied to 4.weight", "wrapped in"]
    for word, why in zip(words, report.left_alone.values(), strict=True):
        assert word in why


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["accelerate", "experts_implementation"])
def test_autocast(device, kind, weights, way):
    model = tiny_model(kind, weights).to(device)
    model.set_experts_implementation("eager")
    x, block = torch.randn(1, 9, 96, device=device), model.model.layers[0]
    with torch.autocast(device, torch.bfloat16):
        expected = block.mlp(x)
        if way == "accelerate":  # A GPU has no product for packed FP32.
            swapped = 0 if (device, weights) == ("cuda", torch.float32) else 2
            assert len(accelerate(model).swapped) == swapped
        else:
            model.set_experts_implementation("nybl")
        result = block.mlp(x)
    assert result.dtype == expected.dtype
    assert_rows_close(result, expected, 2e-2)


@pytest.mark.parametrize("quantize", [None, "mxfp4"])
def test_shared_weights_stay_shared(device, quantize):
    block, tied = Block(), Block()
    tied.gate_proj.weight, tied.down_proj.weight = block.gate_proj.weight, block.down_proj.weight
    model = holding(*[block] * 6, tied)
    assert len(accelerate(model, quantize).swapped) == 7
    file = io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (model, loaded, copy.deepcopy(model).to(device, torch.float16)):
        assert len(set(each)) == 2
        assert len({buffer.data_ptr() for buffer in each.buffers()}) == 4


def test_skip():
    model = tiny_model("llama", num_hidden_layers=12)
    with pytest.raises(nybl.Error, match=r"skip.*model\.layer\.1"):
        accelerate(model, skip=["model.layer.1"])
    report = accelerate(model, skip=["model.layers.1", "*.[2-9].mlp"])
    assert report.swapped == [f"model.layers.{index}.mlp" for index in (0, 10, 11)]
    assert set(report.left_alone.values()) == {"it is named in `skip`"}


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_device_map(device, kind, tmp_path):
    """One layer on the device, one in host memory and one on disk."""
    model = bf16_model(kind, "cpu", num_hidden_layers=3)
    expected, main = logits(model, "cpu"), 0 if device == "cuda" else "cpu"
    places = dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], main
    )
    places |= {f"model.layers.{i}": place for i, place in enumerate([main, "cpu", "disk"])}
    hf_accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    report = accelerate(model)
    devices = [model.get_submodule(name).ffn.down.device.type for name in report.swapped]
    assert devices == [device, "cpu"]
    assert ["disk" in why for why in report.left_alone.values()] == [True]
    assert_mostly_close(logits(model, device), expected)
    assert model.generate(PROMPT.to(device), max_new_tokens=3, min_new_tokens=3).shape == (2, 13)


def test_offloaded_experts_run_in_host_memory(device):
    model = bf16_model("mixtral", "cpu")
    expected = logits(model, "cpu")
    hf_accelerate.cpu_offload(model, torch.device(device))
    original = weakref.ref(model.get_submodule(EXPERTS[0])._hf_hook.weights_map["down_proj"])
    assert accelerate(model).swapped == EXPERTS
    assert original() is None
    assert_mostly_close(logits(model, device), expected)


def test_static_cache(device):
    model = bf16_model("mixtral", device)
    accelerate(model, "mxfp4")
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    dynamic = model.generate(PROMPT.to(device), **options)
    static = model.generate(PROMPT.to(device), cache_implementation="static", **options)
    assert_mostly_close(torch.stack(static.logits), torch.stack(dynamic.logits))
