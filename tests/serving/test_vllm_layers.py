"""Single layers, made by vLLM's factory and filled by its loader, against float64."""

import os

import pytest
import single_layers
import torch
import torch.nn.functional as F
import vllm_on_cpu  # noqa: F401
from single_layers import (
    EXPERTS,
    FP8_INPUTS,
    MXFP4,
    Layer,
    compressed_tensors,
)
from vllm.config import LoRAConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.plugins import load_general_plugins
from vllm_layers import make, run


def compressed(inputs=None):
    return CompressedTensorsConfig.from_config(compressed_tensors(inputs))


def deepseek_v4():
    from vllm.models.deepseek_v4.quant_config import DeepseekV4FP8Config

    config = DeepseekV4FP8Config(True, weight_block_size=[128, 128])
    config._resolved_expert_dtype, config._resolved_moe_quant_algo = "fp4", ""  # From config.json.
    return config


def load(layer, source, codes="weight"):
    tensors = []
    names = {"w1": layer.ckpt_gate_proj_name, "w3": layer.ckpt_up_proj_name, "w2": "down_proj"}
    for shard, matrix in source.matrices.items():
        is_plain = isinstance(matrix, torch.Tensor)
        parts = (
            {"weight": matrix} if is_plain else {codes: matrix.codes, "weight_scale": matrix.scales}
        )
        for part, tensor in parts.items():
            tensors += [
                (f"{e}.{names[shard]}.{part}", t) for e, t in enumerate(tensor) if names[shard]
            ]
    assert len(list(layer.load_weights(tensors))) == len(tensors)
    layer.quant_method.process_weights_after_loading(layer)


UNGATED = {"ckpt_names": ("up_proj", "down_proj", None)}
ACTIVATIONS = {
    "silu": ({}, single_layers.silu),
    "silu, clamped": ({"swiglu_limit": 1.0}, single_layers.clamped(1.0)),
    "swigluoai_uninterleave": (
        {"swiglu_limit": 1.5, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
        single_layers.clamped(1.5, 1.702, 1.0),
    ),
    "swiglustep": ({"swiglu_limit": 0.5}, single_layers.clamped_after(0.5)),
    "situ": (
        {"activation_situ_beta": 1.0, "activation_situ_linear_beta": 2.0},
        single_layers.situ(1.0, 2.0),
    ),
    "gelu": ({}, single_layers.gelu("none")),
    "gelu_tanh": ({}, single_layers.gelu("tanh")),
    "relu2_no_mul": (UNGATED, single_layers.relu2_alone),
    "silu_no_mul": (UNGATED, lambda first, _: F.silu(first)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    keywords, activate = ACTIVATIONS[name]
    layer, source = make(activation=name.split(",")[0], **keywords), Layer.random()
    load(layer, source)
    source.assert_result(run(layer, source), activate)


def test_router_weights_on_the_input():
    layer, source = make(apply_router_weight_on_input=True), Layer.random()
    load(layer, source)
    source.assert_result(run(layer, source), single_layers.silu, weigh_input=True)


@pytest.mark.parametrize(
    "quantization, codes, variable, precision",
    [
        (deepseek_v4, "weight", "", "full"),
        (deepseek_v4, "weight", "fast", "fast"),
        (compressed, "weight_packed", "", "full"),
        (lambda: compressed(MXFP4), "weight_packed", "", "full"),
        (lambda: compressed(FP8_INPUTS), "weight_packed", "", "fast"),
        (lambda: compressed(FP8_INPUTS), "weight_packed", "full", "full"),
    ],
)
def test_mxfp4_formats(quantization, codes, variable, precision):
    os.environ["NYBL_PRECISION"] = variable
    layer, source = make(quantization=quantization, swiglu_limit=1.0), Layer.random(mxfp4=True)
    load(layer, source, codes)
    assert layer.quant_method.nybl_experts.precision == precision
    rounding = 2**-8 if precision == "full" else 2**-4
    source.assert_result(run(layer, source), single_layers.clamped(1.0), rounding=rounding)


@pytest.mark.parametrize("mxfp4", [False, True])
def test_the_load_balancer_moves_whole_experts(mxfp4):
    layer, source = make(quantization=deepseek_v4 if mxfp4 else lambda: None), Layer.random(mxfp4)
    load(layer, source)
    before = run(layer, source)
    for rows in layer.get_expert_weights():
        rows.copy_(rows.roll(1, 0))
    assert not torch.equal(run(layer, source), before)
    source.ids = torch.where(source.ids < 0, -1, (source.ids + 1) % EXPERTS)
    assert torch.equal(run(layer, source), before)


def test_an_update_that_was_not_announced_is_refused():
    layer, source = make(quantization=deepseek_v4), Layer.random(mxfp4=True)
    load(layer, source)
    for shard, matrix in source.matrices.items():
        for name, parameter in layer.named_parameters():
            if name.startswith("w2") == (shard == "w2"):
                tensor = matrix.scales if "scale" in name else matrix.codes
                with pytest.raises((RuntimeError, ValueError, IndexError)):
                    parameter.weight_loader(parameter, tensor[0], name, shard, 1)
    source.assert_result(run(layer, source), single_layers.silu)


def test_nothing_is_asked_of_an_all_to_all():
    """DeepEP and others refuse a kernel that would quantise its own input."""
    layer = make(quantization=deepseek_v4)
    load(layer, Layer.random(mxfp4=True))
    experts = layer.quant_method.moe_kernel.fused_experts
    assert (experts.expects_unquantized_inputs, experts.quant_dtype) == (False, None)


def test_batch_invariant_mode(monkeypatch):
    import nybl

    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    layer, source, calls, moe = make(), Layer.random(), [], nybl.moe
    monkeypatch.setattr(
        nybl, "moe", lambda *a, **k: calls.append(k["batch_invariant"]) or moe(*a, **k)
    )
    load(layer, source)
    alone = layer.forward_modular(source.x[:1], source.weights[:1], source.ids[:1])
    assert torch.equal(alone, run(layer, source)[:1])
    assert calls == [True, True]


class OwnLayer(RoutedExperts):
    pass


def with_lora(config):
    config.lora_config = LoRAConfig()


def with_offloading(config):
    config.offload_config.uva.cpu_offload_gb = 1


@pytest.mark.parametrize(
    "keywords, reason",
    [
        ({"change": with_offloading}, "offloaded weights"),
        ({"routed_experts_cls": OwnLayer}, "the class OwnLayer"),
        ({"activation": "gelu", "swiglu_limit": 3.0}, "the activation gelu (limit=3.0"),
    ],
)
def test_layers_that_stay(keywords, reason):
    layer = make(**keywords)
    assert type(layer.quant_method).__name__ == "UnquantizedFusedMoEMethod"
    assert layer.nybl_declined.startswith(reason)


def test_a_layer_that_neither_can_run_gets_vllms_error():
    with pytest.raises(NotImplementedError, match="Unquantized"):
        make(change=with_offloading, activation="relu2")


def test_lora_stays():
    TritonExperts._supports_current_device = staticmethod(lambda: True)  # vLLM's LoRA kernel.
    layer = make(change=with_lora)
    assert type(layer.quant_method).__name__ == "UnquantizedFusedMoEMethod"
    assert layer.nybl_declined == "LoRA"


def test_another_gpu(monkeypatch):
    import nybl

    hopper = nybl.Backend("hopper", True, (), "no GPU of compute capability 9.0")
    monkeypatch.setattr(nybl, "backends", lambda: [hopper])
    assert "compute capability 9.0" in make().nybl_declined


def test_a_vllm_that_lacks_something(monkeypatch):
    monkeypatch.setattr(RoutedExperts, "_get_quant_method", lambda self, renamed: None)
    with pytest.raises(SystemExit, match=r"takes .*renamed.*tested with vLLM 0\.36\.0"):
        load_general_plugins()


def test_a_vllm_whose_layers_lack_something():
    with pytest.raises(RuntimeError, match=r"cpu_offload_gb.*tested with vLLM 0\.36\.0"):
        make(change=lambda config: setattr(config.offload_config, "uva", None))
