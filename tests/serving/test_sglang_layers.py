"""Single layers, made by SGLang and filled by its loader, against float64."""

import pytest
import sglang_on_cpu  # noqa: F401
import single_layers
import torch
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8MoEMethod
from sglang.srt.layers.quantization.mxfp4_flashinfer_cutlass_moe import (
    Mxfp4FlashinferCutlassMoEMethod,
)
from sglang.srt.plugins import load_plugins
from sglang_layers import make, run
from single_layers import EXPERTS, FP8_INPUTS, HIDDEN, WIDTH, Layer, compressed_tensors


def deepseek_v4():
    return Fp8Config(True, weight_block_size=[128, 128], is_fp4_experts=True)


def load(layer, source, experts=range(EXPERTS)):
    layer.quant_method.restore_weights_before_loading(layer)
    for shard, matrix in source.matrices.items():
        if shard == "w3" and not layer.moe_runner_config.is_gated:
            continue
        if isinstance(matrix, torch.Tensor):
            parts = {"weight": matrix}
        elif hasattr(layer, "w2_weight_scale_inv"):
            scales = matrix.scales.view(torch.float8_e8m0fnu)
            parts = {"weight": matrix.codes.view(torch.int8), "weight_scale_inv": scales}
        else:
            codes = "weight" if hasattr(layer, "w2_weight") else "weight_packed"
            parts = {codes: matrix.codes, "weight_scale": matrix.scales}
        for part, tensor in parts.items():
            name = f"{'w2' if shard == 'w2' else 'w13'}_{part}"
            parameter = layer.get_parameter(name)
            for expert in experts:
                parameter.weight_loader(parameter, tensor[expert], name, shard, expert)
    layer.quant_method.process_weights_after_loading(layer)


ACTIVATIONS = {
    "silu": ({}, single_layers.silu),
    "silu, not in place": ({"inplace": False}, single_layers.silu),
    "silu, clamped": ({"swiglu_limit": 1.0}, single_layers.clamped(1.0)),
    "silu, clamped after": ({"gemm1_clamp_limit": 0.5}, single_layers.clamped_after(0.5)),
    "silu, as MiniMax-M3": (
        {"gemm1_clamp_limit": 1.5, "gemm1_alpha": 1.702, "gate_up_interleaved": False},
        single_layers.clamped(1.5, 1.702, 1.0),
    ),
    "situ": ({"gemm1_alpha": 1.0, "gemm1_clamp_limit": 2.0}, single_layers.situ(1.0, 2.0)),
    "gelu": ({}, single_layers.gelu("none")),
    "gelu_tanh": ({}, single_layers.gelu("tanh")),
    "relu2": ({"is_gated": False}, single_layers.relu2_alone),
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


def test_the_scaling_factor_is_the_kernels_on_a_gpu_only():
    layer, source = make(routed_scaling_factor=2.5), Layer.random()
    load(layer, source)
    source.assert_result(run(layer, source), single_layers.silu)
    from nybl.integrations.sglang import _method

    _method._IS_CUDA = True
    source.assert_result(run(layer, source), single_layers.silu, factor=2.5)


@pytest.mark.parametrize(
    "quantization, precision",
    [
        (deepseek_v4, "full"),
        (lambda: CompressedTensorsConfig.from_config(compressed_tensors()), "full"),
        (lambda: CompressedTensorsConfig.from_config(compressed_tensors(FP8_INPUTS)), "fast"),
    ],
)
def test_mxfp4_formats(quantization, precision):
    layer, source = make(quant_config=quantization(), swiglu_limit=1.0), Layer.random(mxfp4=True)
    load(layer, source)
    assert layer.quant_method.nybl_experts.precision == precision
    rounding = 2**-8 if precision == "full" else 2**-4
    source.assert_result(run(layer, source), single_layers.clamped(1.0), rounding=rounding)


def test_the_scheme_that_granite_gets_for_mxfp4():
    config, source = CompressedTensorsConfig.from_config(compressed_tensors()), Layer.random(True)
    layer = make(quant_config=config, serves_fused_mxfp4=False)
    assert hasattr(layer, "w2_weight_packed")
    load(layer, source)
    source.assert_result(run(layer, source), single_layers.silu)


def test_the_method_that_deepseek_v4_gets_on_hopper():
    stock = object.__new__(Mxfp4FlashinferCutlassMoEMethod)  # Its constructor needs FlashInfer.
    layer, source = make(quant_config=deepseek_v4(), quant_method=stock), Layer.random(mxfp4=True)
    load(layer, source)
    source.assert_result(run(layer, source), single_layers.silu)


def test_an_update_of_one_expert_keeps_the_others():
    layer, source = make(quant_config=deepseek_v4()), Layer.random(mxfp4=True)
    load(layer, source)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    other = Layer.random(mxfp4=True, seed=1)
    load(layer, other, experts=[2])
    for name, matrix in source.matrices.items():
        new = other.matrices[name]
        matrix.codes[2], matrix.scales[2] = new.codes[2], new.scales[2]
    source.assert_result(run(layer, source), single_layers.silu)
    assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses


def test_an_update_that_was_not_announced_is_refused():
    layer, source = make(quant_config=deepseek_v4()), Layer.random(mxfp4=True)
    load(layer, source)
    layer.quant_method.restore_weights_before_loading = lambda layer: None
    with pytest.raises(RuntimeError, match="between begin_weight_update and end_weight_update"):
        load(layer, Layer.random(mxfp4=True, seed=1))
    source.assert_result(run(layer, source), single_layers.silu)


def test_torch_compile_traces_the_method():
    layer, source = make(quant_config=deepseek_v4()), Layer.random(mxfp4=True)
    load(layer, source)
    routing = StandardTopKOutput(source.weights, source.ids, None)
    dispatched = layer.dispatcher.dispatch(source.x.clone(), routing)
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    with torch._dynamo.config.patch(disable=False):
        result = torch.compile(layer.run_moe_core, backend=keep, fullgraph=True)(dispatched)
    assert len(graphs) == 1
    assert torch.equal(result.hidden_states, run(layer, source))


def test_deterministic_inference():
    layer = make(server={"enable_deterministic_inference": True, "attention_backend": "triton"})
    assert layer.quant_method.nybl_experts.batch_invariant


@pytest.mark.parametrize(
    "keywords, reason",
    [
        ({"server": {"enable_lora": True}}, "LoRA"),
        ({"server": {"moe_runner_backend": "triton"}}, "--moe-runner-backend triton"),
        ({"activation": "silu_rounded"}, "the activation silu_rounded"),
        ({"use_weight_loader_fused": True}, "a model's own order of rows"),
        ({"no_combine": True}, "outputs that are not summed"),
    ],
)
def test_layers_that_stay(keywords, reason):
    layer = make(**keywords)
    assert type(layer.quant_method).__name__ == "UnquantizedFusedMoEMethod"
    assert layer.w13_weight.shape == (EXPERTS, 2 * WIDTH, HIDDEN)
    assert layer.nybl_declined.startswith(reason)


def test_an_sglang_that_lacks_something():
    from sglang.srt.model_loader import loader

    del loader._initialize_model
    with pytest.raises(SystemExit, match=r"_initialize_model.*tested with SGLang 1\.0\.1"):
        load_plugins()


def test_an_sglang_whose_methods_lack_something():
    with pytest.raises(RuntimeError, match=r"is_fp4_expert.*tested with SGLang 1\.0\.1"):
        make(quant_method=object.__new__(Fp8MoEMethod))
