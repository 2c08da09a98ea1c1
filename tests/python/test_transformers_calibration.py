"""`calibration`: GPTQ's error feedback."""

import copy

import pytest
import torch
from checks import assert_identical
from families import small_model
from tiny_models import FORMATS, accelerate, decode, load, tiny_model

import nybl
from nybl.integrations.transformers._gptq import round_with_feedback
from nybl.integrations.transformers._rows import Rows
from nybl.integrations.transformers._schemes import Scheme

pytestmark = pytest.mark.once


def tokens(count=8):
    """Of a few kinds, so that the layers' inputs are far from uniform, as in a real model."""
    return torch.randint(3, 11, (count, 32))


def matrices(layer):
    ffn = nybl.unpack(layer.ffn)
    return [nybl.dequantize(q) for q in (ffn.gate, ffn.up, ffn.down) if q is not None]


@pytest.mark.parametrize("format", FORMATS)
def test_feedback_is_gptqs(format):
    """Against the paper's form in float64, which inverts the Hessian anew for each column."""
    w, x = torch.randn(8, 96), torch.randn(300, 96) @ torch.randn(96, 96)
    hessian = x.T @ x + 300 * torch.eye(96)
    plain = Rows.of(Scheme.usual(format, w).round(w[None]))
    codes = round_with_feedback(w[None], plain, hessian[None])

    def values(codes):
        return decode(Rows(plain.scheme, (codes, *plain.parts[1:])).matrix())[0]

    every_byte = range(256) if format == "fp8" else range(0, 256, 17)
    grid = torch.stack([values(torch.full_like(codes, byte)) for byte in every_byte], -1)
    grid = grid.nan_to_num(torch.inf)
    if format == "int4":  # The feedback is worked out before the product is rounded.
        grid = grid[..., 9:10] * torch.arange(-8, 8)
    wanted, left = w.double(), hessian.diagonal().argsort(descending=True).tolist()
    while left:
        inverse = hessian.double()[left][:, left].inverse()
        column, options = wanted[:, left[0]], grid[:, left[0]]
        nearest = options.gather(1, (options - column[:, None]).abs().argmin(1, keepdim=True))
        wanted[:, left] -= (column[:, None] - nearest) * inverse[0] / inverse[0, 0]
        left.pop(0)
    torch.testing.assert_close(values(codes), wanted, rtol=2**-8, atol=1e-9)


def check_lowers_the_error(model, format, device):
    model, calls = model.bfloat16().float(), {}
    plain, calibrated = (copy.deepcopy(model).to(device, torch.bfloat16) for _ in range(2))
    names = accelerate(plain, format).swapped
    assert accelerate(calibrated, format, calibration=tokens(16).split(8)).swapped == names
    for name in names:
        model.get_submodule(name).register_forward_hook(
            lambda _, inputs, result, name=name: calls.update({name: (inputs, result.clone())})
        )
    model(tokens(2), use_cache=False)
    errors = torch.zeros(2)
    for name, (inputs, expected) in calls.items():
        for index, rounded in enumerate((plain, calibrated)):
            result = rounded.get_submodule(name).cpu().float()(*inputs)
            errors[index] += (result - expected).norm() / expected.norm()
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.parametrize("format", FORMATS)
def test_calibration_lowers_the_error_on_other_tokens(format, device):
    check_lowers_the_error(tiny_model("granitemoe"), format, device)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "llama4", "nemotron_h"])
def test_every_form_of_layer_is_calibrated(kind):
    model = small_model(kind) if kind in ("llama4", "nemotron_h") else tiny_model(kind)
    check_lowers_the_error(model, "nvfp4", "cpu")


def test_expert_that_sees_few_tokens_is_rounded_plainly():
    model, batch = tiny_model("qwen3_moe"), tokens(3)
    plain, routed = copy.deepcopy(model), []
    experts = model.model.layers[0].mlp.experts
    with experts.register_forward_pre_hook(lambda _, arguments: routed.append(arguments[1])):
        model(batch)
    is_rare = routed[0].flatten().bincount(minlength=8) < 32
    assert 0 < is_rare.sum() < 8
    accelerate(plain, "int4")
    report = accelerate(model, "int4", calibration=batch)
    assert report.uncalibrated[report.swapped[0]] == is_rare.nonzero()[:, 0].tolist()
    assert "too few tokens" in str(report)
    for ours, theirs in zip(
        *(matrices(m.model.layers[0].mlp.experts) for m in (model, plain)), strict=True
    ):
        assert_identical((ours == theirs).flatten(1).all(1), is_rare)


def test_padding_is_not_calibrated_on_and_loading_calibrates_alike(tmp_path):
    model, batch = tiny_model("llama"), tokens(2)
    model.save_pretrained(tmp_path)
    mask = (torch.arange(32) < 24).expand(2, -1).long()
    other = torch.where(mask == 1, batch, 100)
    accelerate(model.train(), "mxfp4", calibration=[{"input_ids": batch, "attention_mask": mask}])
    assert model.training
    loaded = load(tmp_path, "mxfp4", calibration=[{"input_ids": other, "attention_mask": mask}])
    assert not loaded.nybl_report.uncalibrated
    assert_identical(*(matrices(each.model.layers[1].mlp) for each in (model, loaded)))


@pytest.mark.parametrize(
    ("format", "calibration", "message"),
    [(None, [], "quantize"), ("fp8", [], "at least one"), ("fp8", ["text"], "batches of tokens")],
)
def test_bad_calibration_changes_nothing(format, calibration, message):
    model = tiny_model("llama")
    with pytest.raises(nybl.Error, match=message):
        accelerate(model, format, calibration=calibration)
    assert len(accelerate(model).swapped) == 2
