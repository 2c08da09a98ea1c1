"""What the plug-ins share, without an engine."""

import os
import subprocess
import sys

import pytest
import single_layers
import torch
from single_layers import EXPERTS, HIDDEN, Layer

import nybl_plugins
from nybl.integrations._serving import (
    Activation,
    Declined,
    Shard,
    experts_for,
    gpt_oss_width,
    layouts,
)


@pytest.mark.parametrize("switch", [None, "", "0"])
def test_switched_off_nothing_is_imported(switch):
    os.environ.pop("NYBL_SERVE")
    environment = os.environ | ({} if switch is None else {"NYBL_SERVE": switch})
    program = (
        "import importlib, sys; before = set(sys.modules); import nybl_plugins as p; "
        "p.vllm(); p.sglang(); print(*set(sys.modules) - before)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == ["nybl_plugins"]


@pytest.mark.parametrize("entry_point", [nybl_plugins.vllm, nybl_plugins.sglang])
def test_an_unknown_precision_stops_the_start(entry_point):
    os.environ["NYBL_PRECISION"] = "fp8"
    with pytest.raises(SystemExit, match='NYBL_PRECISION: expected "full" or "fast", got \'fp8\''):
        entry_point()


def test_an_engine_without_a_module_that_is_needed():
    sys.modules["nybl.integrations.vllm._hooks"] = None
    with pytest.raises(SystemExit, match=r"tested with vLLM 0\.36\.0"):
        nybl_plugins.vllm()


def test_the_widths_of_gpt_oss():
    assert [gpt_oss_width(2880, rank, 4) for rank in range(4)] == [736, 736, 736, 672]
    assert [gpt_oss_width(2880, rank, 16) for rank in range(16)] == [192] * 15 + [0]


@pytest.mark.parametrize(
    "width, ranks, side", [(256, 8, 128), (704, 1, 128), (192, 8, 64), (352, 2, 32)]
)
def test_blocks_are_cut_only_where_and_as_far_as_a_shard_needs(width, ranks, side):
    shard = Shard(layouts.modelopt_fp8("FP8_PB_WO"), "halves", 4096, width, ranks)
    blocks = [shard.block(matrix, shard.layout.parts[1]) for matrix in ("w13", "w2")]
    assert blocks == [(side, 128), (128, side)]


@pytest.mark.parametrize(
    "layout, hidden, width",
    [
        (layouts.mxfp4(), 2880, 720),
        (layouts.mxfp4(), 2880, 45),
        (layouts.mxfp4(), 48, 32),
        (layouts.modelopt_fp8("FP8_PB_WO"), 4096, 80),
        (layouts.compressed_nvfp4(), 4096, 88),
    ],
)
def test_shards_that_cannot_be_taken(layout, hidden, width):
    with pytest.raises(Declined, match=r"splits? a block"):
        Shard(layout, "halves", hidden, width, ranks=4)


def packed_layer(source, rows):
    first = [source.matrices[name] for name in ("w1", "w3")[: 1 if rows == "no gate" else 2]]
    layer, down = torch.nn.Module(), source.matrices["w2"]
    for name, part in (("weight", "codes"), ("weight_scale", "scales")):
        joined = torch.stack([getattr(m, part) for m in first], 2 if rows == "alternate" else 1)
        setattr(layer, f"w13_{name}", torch.nn.Parameter(joined.flatten(1, 2), False))
        setattr(layer, f"w2_{name}", torch.nn.Parameter(getattr(down, part).clone(), False))
    shard = Shard(layouts.mxfp4(), rows, HIDDEN, down.shape[2], ranks=1)
    experts = experts_for(shard, Activation("relu2", rows), batch_invariant=False)
    experts.adopt(layer)
    return layer, experts


@pytest.mark.parametrize("rows", ["halves", "alternate", "no gate"])
def test_plain_and_packed_weights_share_one_buffer(rows):
    source = Layer.random(mxfp4=True)
    layer, experts = packed_layer(source, rows)
    loaded = [parameter.clone() for parameter in layer.parameters()]
    for _ in range(2):  # Engines repeat either step.
        experts.finish_loading(layer)
    matrices = [m.storage for m in (experts.ffn.gate, experts.ffn.up, experts.ffn.down) if m]
    (size,) = {t.untyped_storage().nbytes() for t in (*matrices, *layer.parameters())}
    assert size < 1.05 * sum(tensor.nbytes for tensor in loaded)
    assert len({t.untyped_storage().data_ptr() for t in (*matrices, *layer.parameters())}) == 1

    def activate(g, u):
        return single_layers.relu2_alone(g, u) * (1 if rows == "no gate" else u)

    source.assert_result(experts(source.x, source.ids, source.weights), activate)
    for _ in range(2):
        experts.start_loading(layer)
    assert all(map(torch.equal, layer.parameters(), loaded))


def test_a_rank_that_is_left_no_columns_gives_zeros():
    source = Layer.random(mxfp4=True)
    shapes = {"w1": (0, HIDDEN), "w3": (0, HIDDEN), "w2": (HIDDEN, 0)}
    source.matrices = {n: single_layers.random_mxfp4(EXPERTS, *s) for n, s in shapes.items()}
    layer, experts = packed_layer(source, "alternate")
    experts.finish_loading(layer)
    out = torch.full_like(source.x, torch.nan)
    assert not experts(source.x, source.ids, source.weights, out=out).any()
