"""FP8, NVFP4 and INT4 layers, filled by SGLang's loader, against float64."""

import os
from dataclasses import replace
from unittest import mock

import formats
import pytest
import sglang_layers
import torch
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, modelopt_quant, moe_wna16
from sglang.srt.layers.quantization.awq import awq
from sglang.srt.runtime_context import get_parallel
from sglang_layers import run
from single_layers import LARGE_HIDDEN, LARGE_WIDTH, Layer, silu

FORMATS = formats.IN_BOTH_ENGINES


def make(format, **keywords):
    # SGLang opens AWQ and ModelOpt's NVFP4 only on a GPU.
    modelopt_quant.is_cuda, awq.verify_marlin_supported = lambda: True, lambda *_, **__: None
    modelopt_quant._worker_device_capability = moe_wna16.get_device_capability = lambda: (9, 0)
    config = QUANTIZATION_METHODS[format.method].from_config(format.config)
    return sglang_layers.make(None, LARGE_HIDDEN, LARGE_WIDTH, quant_config=config, **keywords)


def load(layer, source):
    layer.quant_method.restore_weights_before_loading(layer)
    for projection, expert, part, tensor in source.stored:
        name = f"{'w2' if projection == 'w2' else 'w13'}_{part}"
        parameter = layer.get_parameter(name)
        parameter.weight_loader(parameter, tensor, name, shard_id=projection, expert_id=expert)
    layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.parametrize("name", FORMATS)
def test_formats(name):
    format = FORMATS[name]
    source, other = Layer.stored_as(format), Layer.stored_as(format, seed=1)
    assert make(format).quant_method.nybl_experts.precision == format.precision
    os.environ["NYBL_PRECISION"] = "full"
    with mock.patch.dict(get_parallel()._overrides, moe_tp_size=2, moe_tp_rank=1):
        layer = make(format)
    for layer.use_padded_loading in (True, False):  # SGLang cuts one way on a CPU, one on a GPU.
        load(layer, source)
        source.second_half().assert_result(run(layer, source), silu)

    layer = make(format)
    load(layer, source)
    before, addresses = run(layer, source), [p.data_ptr() for p in layer.parameters()]
    source.assert_result(before, silu)
    load(layer, replace(source, stored=()))
    assert torch.equal(run(layer, source), before)

    load(layer, replace(other, stored=[tensor for tensor in other.stored if tensor[1] == 2]))
    for projection, matrices in source.matrices.items():
        matrices[2] = other.matrices[projection][2]
    source.assert_result(run(layer, source), silu)
    assert [p.data_ptr() for p in layer.parameters()] == addresses


@pytest.mark.parametrize("name", ["FP8 blocks", "ModelOpt NVFP4", "AWQ"])
def test_expert_parallelism(name):
    os.environ["NYBL_PRECISION"] = "full"
    sglang_layers.start()
    with mock.patch.dict(get_parallel()._overrides, moe_ep_size=2, moe_ep_rank=1):
        layer, source = make(FORMATS[name]), Layer.stored_as(FORMATS[name])
    load(layer, source)
    source.last_experts().assert_result(run(layer, source), silu)


@pytest.mark.parametrize(
    "format, reason",
    [
        (formats.gptq("gptq_marlin", desc_act=True), "reordered groups"),
        (formats.gptq("moe_wna16", is_marlin_format=True), "another variant of INT4"),
        (formats.gptq("gptq_marlin", bits=8), "integer weights of 8 bits"),
        (
            formats.Format("fp8", {"quant_method": "", "activation_scheme": "dynamic"}, None),
            "weights that are quantised as they load",
        ),
    ],
)
def test_variants_that_stay(format, reason):
    layer = make(format)
    assert type(layer.quant_method).__name__ != "NyblMoEMethod"
    assert layer.nybl_declined.startswith(reason)
