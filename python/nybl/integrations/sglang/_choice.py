"""Which of SGLang's expert layers nybl can run exactly as they are asked for."""

from dataclasses import replace
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import (
    get_moe_a2a_backend,
    get_moe_runner_backend,
    is_moe_runner_backend_explicit,
)
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel

import nybl
from nybl.integrations._serving import (
    Activation,
    Declined,
    Layout,
    Shard,
    check_device,
    decline_if,
    experts_for,
    gpt_oss_width,
    layouts,
)
from nybl.integrations.sglang._method import NyblMoEMethod

METHODS = (
    "unquant.UnquantizedFusedMoEMethod",
    "mxfp4.Mxfp4MoEMethod",
    "mxfp4_flashinfer_cutlass_moe.Mxfp4FlashinferCutlassMoEMethod",
    "fp8.Fp8MoEMethod",
    "modelopt_quant.ModelOptFp8MoEMethod",
    "modelopt_quant.ModelOptNvFp4FusedMoEMethod",
    "compressed_tensors.compressed_tensors.CompressedTensorsFusedMoEMethod",
    "gptq.gptq.GPTQMarlinMoEMethod",
    "awq.awq.AWQMoEMethod",
    "moe_wna16.MoeWNA16Method",
)
"""The methods that nybl may replace, with their modules."""
_ONLINE = "weights that are quantised as they load"


def method_for(layer: Any, stock: Any, loader: Any) -> NyblMoEMethod:
    """What takes the place of SGLang's method `stock`. Raises `Declined` if nothing can."""
    layout = _layout(layer, stock)
    check_device(layer.params_dtype)
    _check_features(layer)
    activation = _activation(layer.moe_runner_config)
    width, ranks = layer.intermediate_size_per_partition, layer.moe_tp_size
    if activation.rows != "alternate":
        # Inkling's rows alternate too, but it tells only SGLang's own methods, and later.
        decline_if({"a model's own order of rows": loader == layer.weight_loader_fused})
    elif layout.operand:
        decline_if({"gpt-oss's layout but not its format": layout.operand is not nybl.MXFP4})
        width = gpt_oss_width(width * ranks, layer.moe_tp_rank, ranks)
    if layer.allow_fp8_blockwise_tail and layout.operand is nybl.FP8:
        decline_if({"FP8 blocks that span gate and up": width % (layout.parts[1].block[0] or 1)})
    ranks = 1 if layer.use_presharded_weights else ranks
    shard = Shard(layout, activation.rows, layer.hidden_size, width, ranks)
    batch_invariant = get_exec().deterministic.enable_deterministic_inference
    return NyblMoEMethod(experts_for(shard, activation, batch_invariant))


def _layout(layer: Any, stock: Any) -> Layout:
    dtype, config = layer.params_dtype, getattr(stock, "quant_config", None)
    match type(stock).__name__:
        case "UnquantizedFusedMoEMethod":
            return layouts.unquantized(dtype)
        case "Mxfp4MoEMethod":
            return layouts.mxfp4(asks_for_fp8=_asks_for_fp8(layer))
        # DeepSeek-V4 counts as an FP8 checkpoint with MXFP4 experts. Hopper gets this method.
        case "Mxfp4FlashinferCutlassMoEMethod":
            return layouts.deepseek_mxfp4()
        case "Fp8MoEMethod" if stock.is_fp4_expert:
            decline_if({"SGLANG_DSV4_FP4_DEQUANT": stock.dequant_fp4_to_fp8})
            return layouts.deepseek_mxfp4()
        case "Fp8MoEMethod":
            decline_if({_ONLINE: not stock.quant_config.is_checkpoint_fp8_serialized})
            return layouts.fp8(config, layer)
        case "ModelOptFp8MoEMethod":
            decline_if({_ONLINE: not stock.quant_config.is_checkpoint_fp8_serialized})
            return layouts.modelopt_fp8("FP8")
        case "ModelOptNvFp4FusedMoEMethod":
            decline_if({_ONLINE: not stock.quant_config.is_checkpoint_nvfp4_serialized})
            return layouts.modelopt_nvfp4(config)
        case "CompressedTensorsFusedMoEMethod":
            return _compressed(layer)
        case "GPTQMarlinMoEMethod":
            return layouts.gptq(config, dtype)
        case "AWQMoEMethod":
            return layouts.awq(config, dtype)
        case "MoeWNA16Method":
            return layouts.gptq_or_awq(config, dtype)
    raise Declined(f"the format of {type(stock).__name__}")


def _compressed(layer: Any) -> Layout:
    match type(layer.scheme).__name__:
        case "CompressedTensorsW4A16Mxfp4MoE":
            layout = layouts.mxfp4("weight_packed", _asks_for_fp8(layer))
            return replace(layout, unused=("input_global_scale",))
        case "CompressedTensorsW8A8Fp8MoE":
            return layouts.compressed_fp8(_scheme(layer)["weights"])
        case "CompressedTensorsW4A4Nvfp4MoE" | "CompressedTensorsW4A16Nvfp4MoE":
            return layouts.compressed_nvfp4()
        case "CompressedTensorsWNA16MoE":
            return layouts.compressed_int4(_scheme(layer)["weights"], layer.params_dtype)
    raise Declined(f"the format of {type(layer.scheme).__name__}")


def _scheme(layer: Any) -> Any:
    return layer.quant_config._get_moe_scheme_dict(layer, layer.layer_name)


def _asks_for_fp8(layer: Any) -> bool:
    if type(layer.quant_config).__name__ != "CompressedTensorsConfig":
        return False
    inputs = _scheme(layer).get("input_activations")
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
