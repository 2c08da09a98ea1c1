"""Every mixture-of-experts family that the installed transformers has, built small."""

import copy
import re
from functools import cache
from itertools import cycle

import pytest
import torch
from checks import assert_rows_close
from families import FAMILIES, outputs, small_model
from tiny_models import FORMATS, accelerate

import nybl

# Their experts have a norm, or are not matrices in transformers' usual form.
UNSUPPORTED = {"dbrx", "ergo", "jetmoe", "muse_spark", "nllb_moe", "switch_transformers"}
# Each has an activation, a name or a way of calling its experts that few others have.
UNUSUAL = ["deepseek_v4", "gemma4", "glm5_next", "granitemoeshared", "llama4", "longcat_flash"]
UNUSUAL += ["minimax_m3_vl", "nemotron_h", "step3p7"]
FEED_FORWARD_WEIGHT = re.compile(
    r"(experts?|mlp|feed_forward|ffn)\.(?!gate\.)(.*\.)?(down_proj|w2|fc2|wo)\b"
)


@cache
def check(family):
    """Whether `accelerate` took all routed experts, and whether the experts implementation did."""
    torch.manual_seed(5)
    model = small_model(family)
    expected = outputs(model)
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    routed = [name for name, m in model.named_modules() if name.endswith("experts")]
    routed = [name for name in routed if "shared" not in name]
    assert routed

    in_place = copy.deepcopy(model)
    try:
        in_place.set_experts_implementation("nybl")
    except nybl.Error as error:
        with pytest.raises(nybl.Error, match=re.escape(str(error).partition(",")[2])):
            small_model(family, experts_implementation="nybl")
        ran_in_place = False
    else:
        assert in_place.get_submodule(routed[0]).config._experts_implementation == "nybl"
        assert_rows_close(outputs(in_place), expected, 1e-4)
        ran_in_place = True

    weights = model.state_dict()
    report = accelerate(model)
    assert_rows_close(outputs(model), expected, 1e-4)
    listed = tuple(f"{layer}." for layer in (*report.swapped, *report.left_alone))
    assert not [n for n in names if FEED_FORWARD_WEIGHT.search(n) and not n.startswith(listed)]
    assert model.state_dict().keys() == weights.keys()
    return set(routed) <= set(report.swapped), ran_in_place, report


@pytest.mark.parametrize("family", FAMILIES)
def test_family_keeps_its_logits(family):
    check(family)


def test_most_families_are_swapped():
    swapped, in_place = ({f for f in FAMILIES if check(f)[way]} for way in (0, 1))
    print(f"of {len(FAMILIES)} families, {len(swapped)} swapped and {len(in_place)} ran in place")
    print("left alone:", sorted(set(FAMILIES) - swapped))
    assert len(swapped) >= 57
    assert len(in_place) >= 54
    assert not UNSUPPORTED & (swapped | in_place)


@pytest.mark.parametrize("family", UNUSUAL)
def test_dense_blocks_and_shared_experts_are_swapped_too(device, family):
    """And in BF16 on this device, each layer agrees with the module that it replaced."""
    assert not check(family)[2].left_alone
    model, calls = small_model(family).bfloat16().float(), {}
    original = copy.deepcopy(model)
    hooks = [
        original.get_submodule(name).register_forward_pre_hook(
            lambda _, arguments, name=name: calls.update({name: arguments})
        )
        for name in check(family)[2].swapped
    ]
    outputs(original)
    for hook in hooks:
        hook.remove()
    assert accelerate(model.to(device, torch.bfloat16)).swapped == check(family)[2].swapped
    assert len(calls) == len(hooks)
    for name, (x, *routing) in calls.items():
        result = model.get_submodule(name)(*(t.to(device) for t in (x.bfloat16(), *routing)))
        expected = original.get_submodule(name)(x.bfloat16().float(), *routing)
        assert_rows_close(result.cpu(), expected, 1e-2)


@pytest.mark.filterwarnings("ignore:.*would misread")
@pytest.mark.parametrize(
    ("family", "format"), [*zip([f for f in FAMILIES if f not in UNSUPPORTED], cycle(FORMATS))]
)
def test_quantised_saved_and_loaded_again(family, format, tmp_path):
    model = small_model(family)
    swapped = accelerate(model, format).swapped
    model.save_pretrained(tmp_path)
    loaded = nybl.from_pretrained(tmp_path, progress=False).requires_grad_(False)
    assert {loaded.get_submodule(name).ffn.down.format for name in swapped} == {format}
    assert_rows_close(outputs(loaded), outputs(model), 1e-5)
