"""Which of SGLang's expert layers nybl can run exactly as they are asked for."""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import (
    get_moe_a2a_backend,
    get_moe_runner_backend,
    is_moe_runner_backend_explicit,
)
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel

from nybl.integrations._serving import (
    Activation,
    Declined,
    Experts,
    Names,
    PackedExperts,
    check_device,
    chosen_precision,
    decline_if,
    mxfp4_shard_width,
)
from nybl.integrations.sglang._method import NyblMoEMethod

METHODS = {
    "unquant": "UnquantizedFusedMoEMethod",
    "mxfp4": "Mxfp4MoEMethod",
    # DeepSeek-V4 counts as an FP8 checkpoint with MXFP4 experts. Hopper gets the second of these.
    "fp8": "Fp8MoEMethod",
    "mxfp4_flashinfer_cutlass_moe": "Mxfp4FlashinferCutlassMoEMethod",
}
"""The methods that nybl may replace, by their modules."""

_BIASES = ("w13_weight_bias", "w2_weight_bias")
_NAMES = Names(biases=_BIASES)
_DEEPSEEK = Names(scales=("w13_weight_scale_inv", "w2_weight_scale_inv"), biases=_BIASES)


def method_for(layer: Any, stock: Any) -> NyblMoEMethod:
    """What takes the place of SGLang's method `stock`. Raises `Declined` if nothing can."""
    method = type(stock).__name__
    is_fp8 = method == METHODS["fp8"] and (not stock.is_fp4_expert or stock.dequant_fp4_to_fp8)
    if method not in METHODS.values() or is_fp8:
        raise Declined(f"the format of {method}")
    check_device(layer.params_dtype)
    _check_features(layer)
    activation = _activation(layer.moe_runner_config)
    batch_invariant = get_exec().deterministic.enable_deterministic_inference
    width, ranks = layer.intermediate_size_per_partition, layer.moe_tp_size
    if method == METHODS["unquant"]:
        experts = Experts(_NAMES, activation, chosen_precision(), batch_invariant)
        return NyblMoEMethod(experts, width, layer.params_dtype)

    sizes = layer.hidden_size, width * ranks
    is_gpt_oss = activation.rows == "alternate"
    width = mxfp4_shard_width(*sizes, layer.moe_tp_rank, ranks, by_blocks=is_gpt_oss)
    names, types = _NAMES, (torch.uint8, torch.uint8)
    if method != METHODS["mxfp4"]:
        names, types = _DEEPSEEK, (torch.int8, torch.float8_e8m0fnu)
    precision = chosen_precision(_asks_for_fp8(layer))
    experts = PackedExperts(names, activation, precision, batch_invariant)
    return NyblMoEMethod(experts, width, *types)


def _asks_for_fp8(layer: Any) -> bool:
    if type(layer.quant_config).__name__ != "CompressedTensorsConfig":
        return False
    scheme = layer.quant_config._get_moe_scheme_dict(layer, layer.layer_name)
    inputs = scheme.get("input_activations")
    return inputs is not None and (inputs.type, inputs.num_bits) == ("float", 8)


def _check_features(layer: Any) -> None:
    runner, all_to_all = get_moe_runner_backend(), get_moe_a2a_backend()
    config, lora, offload = layer.moe_runner_config, get_lora(), get_exec().offload
    decline_if(
        {
            f"--moe-a2a-backend {all_to_all.value}": not all_to_all.is_none(),
            f"the class {type(layer).__name__}": type(layer) is not FusedMoE,
            "LoRA": lora.enable_lora or lora.lora_paths,
            f"--moe-runner-backend {runner.value}": is_moe_runner_backend_explicit(runner),
            "outputs that are not summed": config.no_combine,
            "weighted inputs and a scaled output": (
                config.apply_router_weight_on_input
                and config.routed_scaling_factor not in (None, 1)
            ),
            # These move weights behind a kernel's back.
            "offloaded weights": offload.cpu_offload_gb > 0 or offload.offload_group_size > 0,
            "--dwdp-size": get_parallel().dwdp_size > 1,
        }
    )


def _activation(config: Any) -> Activation:
    """As SGLang's Triton layer reads these fields."""
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    offset = config.gemm1_beta
    match name, config.is_gated, alpha, offset, limit, config.swiglu_limit:
        case "silu", True, None, None, None, silu_limit:
            return Activation("silu", constants={"limit": silu_limit})
        case "silu", True, None, None, _, None:
            return Activation("swiglustep", constants={"limit": limit})
        case "silu", True, int() | float(), None | 1, int() | float(), None:
            constants = {"alpha": alpha, "limit": limit, "up_offset": 1}
            if config.gate_up_interleaved:
                return Activation("silu", "alternate", constants)
            return Activation("silu", constants=constants)
        case "situ", True, _, None, int() | float(), None:
            return Activation(name, constants={"gate_cap": alpha or 4, "up_cap": limit})
        case "gelu" | "gelu_tanh", True, None, None, None, None:
            return Activation(name)
        case "silu" | "gelu" | "relu2", False, None, None, None, None:
            return Activation(name, "no gate")
    raise Declined(f"the activation {name} ({limit=}, {alpha=}, beta={offset})")
