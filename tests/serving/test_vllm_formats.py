"""FP8, NVFP4 and INT4 layers, filled by vLLM's loader, against float64."""

import os
from dataclasses import replace

import formats
import pytest
import torch
import vllm_layers
from single_layers import EXPERTS, LARGE_HIDDEN, LARGE_WIDTH, Layer, relu2_alone, silu
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack
from vllm.model_executor.model_loader.reload import layerwise
from vllm_layers import run

FORMATS = formats.IN_VLLM


def make(format, **keywords):
    # vLLM opens AWQ only on a GPU, and INT4 with a scale for each row only for Marlin.
    AutoAWQConfig.get_min_capability = classmethod(lambda cls: -1)
    if format is FORMATS["compressed INT4 channels"]:
        wna16.select_wna16_moe_backend = lambda **_: (wna16.WNA16MoEBackend.MARLIN, None)
    config = get_quantization_config(format.method)
    sizes = {"hidden_size": LARGE_HIDDEN, "intermediate_size": LARGE_WIDTH}
    return vllm_layers.make(
        quantization=lambda: config.from_config(format.config), **sizes | keywords
    )


def feed(layer, source):
    names = {"w1": layer.ckpt_gate_proj_name, "w3": layer.ckpt_up_proj_name, "w2": "down_proj"}
    tensors = [(f"{e}.{names[p]}.{name}", t) for p, e, name, t in source.stored if names[p]]
    taken = list(layer.load_weights(tensors))
    assert layer.use_ep or len(taken) == len(tensors)


def loaded(format, source, **keywords):
    layer = make(format, **keywords)
    layerwise.record_metadata_for_reloading(layer)
    feed(layer, source)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


@pytest.mark.parametrize("name", FORMATS)
def test_formats(name):
    format = FORMATS[name]
    source, other = Layer.stored_as(format), Layer.stored_as(format, seed=1)
    assert make(format).quant_method.nybl_experts.precision == format.precision
    os.environ["NYBL_PRECISION"] = "full"
    source.second_half().assert_result(run(loaded(format, source, tp_size=2), source), silu)

    layer = loaded(format, source)
    source.assert_result(run(layer, source), silu)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    layerwise.initialize_layerwise_reload(layer)
    feed(layer, other)
    layerwise.finalize_layerwise_processing(layer, None)
    other.assert_result(run(layer, other), silu)
    assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses

    before = run(layer, other)
    for rows in layer.get_expert_weights():  # As the load balancer moves experts.
        rows.copy_(rows.roll(1, 0))
    other.ids = torch.where(other.ids < 0, -1, (other.ids + 1) % EXPERTS)
    assert torch.equal(run(layer, other), before)


@pytest.mark.parametrize("name", ["FP8 blocks", "ModelOpt NVFP4", "AWQ"])
def test_expert_parallelism(name):
    def by_expert(config):
        config.parallel_config.enable_expert_parallel = True

    os.environ["NYBL_PRECISION"] = "full"
    source = Layer.stored_as(FORMATS[name])
    layer = loaded(FORMATS[name], source, change=by_expert, tp_size=2)
    source.last_experts().assert_result(run(layer, source), silu)


def test_the_tests_pack_as_vllm_does():
    codes = torch.randint(16, (16, 24))
    assert torch.equal(formats.words(codes, formats.AWQ_ORDER), awq_pack(codes, 4, 16, 24))
    assert torch.equal(formats.words(codes.T).T, gptq_pack(codes, 4, 16, 24))


@pytest.mark.parametrize("name", ["ModelOpt FP8 tensors", "ModelOpt NVFP4"])
def test_without_a_gate(name):
    os.environ["NYBL_PRECISION"] = "full"
    source, names = Layer.stored_as(FORMATS[name]), ("up_proj", "down_proj", None)
    layer = loaded(FORMATS[name], source, activation="relu2_no_mul", ckpt_names=names)
    source.assert_result(run(layer, source), relu2_alone)


def test_short_blocks_at_the_edges():
    source = Layer.stored_as(formats.BLOCK_FP8, hidden=160, width=192)
    sizes = {"hidden_size": 160, "intermediate_size": 192}
    source.assert_result(
        run(loaded(formats.BLOCK_FP8, source, **sizes), source), silu, rounding=2**-4
    )
    os.environ["NYBL_PRECISION"] = "full"
    layer = loaded(formats.BLOCK_FP8, source, tp_size=2, **sizes)
    source.second_half().assert_result(run(layer, source), silu)


def test_biases_that_gptq_does_not_announce():
    source, bias = Layer.stored_as(FORMATS["GPTQ"]), torch.randn(LARGE_WIDTH).bfloat16()
    source.stored += tuple(("w1", expert, "bias", bias) for expert in range(EXPERTS))
    result = run(loaded(FORMATS["GPTQ"], source), source)
    source.assert_result(result, lambda gate, up: silu(gate + bias, up))


def test_a_scale_that_was_not_loaded_shows():
    source = Layer.stored_as(FORMATS["ModelOpt NVFP4"])
    source.stored = [t for t in source.stored if (t[0], t[2]) != ("w3", "weight_scale_2")]
    assert run(loaded(FORMATS["ModelOpt NVFP4"], source), source)[0].isnan().all()


def test_an_update_that_was_not_announced_is_refused():
    os.environ["NYBL_PRECISION"] = "full"
    source = Layer.stored_as(FORMATS["FP8 tensors"])
    layer = loaded(FORMATS["FP8 tensors"], source)
    for tensor in source.stored:
        if tensor[2] != "input_scale":
            with pytest.raises(RuntimeError, match="nybl has packed these experts"):
                feed(layer, replace(source, stored=[tensor]))
    source.assert_result(run(layer, source), silu)


@pytest.mark.parametrize(
    "format, reason",
    [
        (formats.gptq("gptq_marlin", bits=8), "integer weights of 8 bits"),
        (formats.compressed_int4(16), "INT4 in groups of 16"),
    ],
)
def test_variants_that_stay(format, reason):
    """vLLM has no kernel for these on a CPU, and so raises its own error."""
    with pytest.raises(NotImplementedError) as error:
        make(format)
    assert str(error.value.__cause__) == reason
