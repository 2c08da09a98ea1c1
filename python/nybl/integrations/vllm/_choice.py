"""Which of vLLM's expert layers nybl can run exactly as they are asked for."""

from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config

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
from nybl.integrations.vllm._method import NyblMoEMethod

# Classes go by their exact names, as a subclass may mean anything.
_GPT_OSS = "GptOssRoutedExperts"
_LAYERS = ("RoutedExperts", _GPT_OSS, "TransformersRoutedExperts")


def method_for(layer: Any, stock: Any) -> NyblMoEMethod:
    """What takes the place of vLLM's method `stock`. Raises `Declined` if nothing can."""
    moe, layout = layer.moe_config, _layout(layer, stock)
    check_device(moe.in_dtype)
    _check_features(layer, stock)
    activation, width = _activation(moe), moe.intermediate_size_per_partition
    if layout.operand and (type(layer).__name__ == _GPT_OSS or activation.rows == "alternate"):
        decline_if({"gpt-oss's layout but not its format": layout.operand is not nybl.MXFP4})
        if type(layer).__name__ == _GPT_OSS:
            width = gpt_oss_width(moe.intermediate_size, moe.tp_rank, moe.tp_size)
    shard = Shard(layout, activation.rows, moe.hidden_dim, width, moe.tp_size)
    return NyblMoEMethod(stock, experts_for(shard, activation, envs.VLLM_BATCH_INVARIANT))


def _layout(layer: Any, stock: Any) -> Layout:
    dtype = layer.params_dtype
    match type(stock).__name__:
        case "UnquantizedFusedMoEMethod":
            return layouts.unquantized(dtype)
        case "GptOssMxfp4MoEMethod" | "Mxfp4MoEMethod":
            return layouts.mxfp4()
        case "PackedMxfp4MoEMethod" | "CompressedTensorsW4A4Mxfp4MoEMethod":
            return layouts.mxfp4("weight_packed")
        case "CompressedTensorsW4A8Mxfp4MoEMethod":
            return layouts.mxfp4("weight_packed", asks_for_fp8=True)
        case "Fp8MoEMethod":
            return layouts.fp8(stock.quant_config, layer)
        case "ModelOptFp8MoEMethod":
            return layouts.modelopt_fp8(stock.quant_config.quant_method)
        case "ModelOptNvFp4FusedMoE":
            return layouts.modelopt_nvfp4(stock.quant_config)
        case "CompressedTensorsW8A8Fp8MoEMethod":
            return layouts.compressed_fp8(stock.weight_quant)
        case "CompressedTensorsW4A4Nvfp4MoEMethod":
            return layouts.compressed_nvfp4()
        case "CompressedTensorsWNA16MoEMethod":
            return layouts.compressed_int4(stock.weight_quant, dtype)
        case "AutoGPTQMoEMethod":
            return layouts.gptq(stock.quant_config, dtype)
        case "AutoAWQMoEMethod":
            return layouts.awq(stock.quant_config, dtype)
        case "MoeWNA16Method":
            return layouts.gptq_or_awq(stock.quant_config, dtype)
    raise Declined(f"the format of {type(stock).__name__}")


def _check_features(layer: Any, stock: Any) -> None:
    config, moe = get_current_vllm_config(), layer.moe_config
    parallel, offload = moe.moe_parallel_config, config.offload_config
    model = getattr(config.model_config, "architecture", "")
    decline_if(
        {
            f"the class {type(layer).__name__}": type(layer).__name__ not in _LAYERS,
            "LoRA": moe.is_lora_enabled,
            f"--moe-backend {moe.moe_backend}": moe.moe_backend != "auto",
            "--monokernel": config.kernel_config.monokernel,
            "--quantization-config": getattr(config.model_config, "quantization_config", None),
            "VLLM_STRICT_QUANT_SCHEME": (
                envs.VLLM_STRICT_QUANT_SCHEME and getattr(stock, "activation_key", None)
            ),
            # Ergo needs each expert's output before the sum.
            "a norm after each expert": model == "ErgoForCausalLM",
            # Its scales are stacked in a way that vLLM's loader knows only by the method's name.
            "Llama 4 from ModelOpt": "Llama4" in model and "ModelOpt" in type(stock).__name__,
            # These move weights, or add experts, behind a kernel's back.
            "offloaded weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "weights loaded on another device": config.load_config.device,
            "elastic expert parallelism": config.parallel_config.enable_elastic_ep,
            f"--all2all-backend {parallel.all2all_backend}": (
                moe.activation_format.is_batched
                or parallel.use_moonep_kernels
                or parallel.use_passthrough_all2all
            ),
            f"{layer.params_dtype} weights": layer.params_dtype != moe.in_dtype,
        }
    )


def _activation(moe: Any) -> Activation:
    name = moe.activation.value
    limit, alpha, offset = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    caps = {"gate_cap": moe.activation_situ_beta, "up_cap": moe.activation_situ_linear_beta}
    # vLLM's kernels disagree on constants that an activation does not name, so those are declined.
    match name, limit, alpha, offset:
        case "silu", _, None | 1, None | 0:
            return Activation("silu", constants={"limit": limit})
        case "swigluoai", None | 7, None | 1.702, None | 1:
            return Activation("silu", "alternate", {"limit": 7, "alpha": 1.702, "up_offset": 1})
        case "swigluoai_uninterleave", int() | float(), _, _:
            constants = {"alpha": 1 if alpha is None else alpha, "up_offset": offset or 0}
            return Activation("silu", constants={"limit": limit, **constants})
        case "swiglustep", _, None, None:
            return Activation(name, constants={"limit": 7 if limit is None else limit})
        case "situ", None, None, None if all(cap and cap > 0 for cap in caps.values()):
            return Activation(name, constants=caps)
        case "gelu" | "gelu_tanh", None, None, None:
            return Activation(name)
        case "silu_no_mul" | "gelu_no_mul" | "gelu_tanh_no_mul" | "relu2_no_mul", None, None, None:
            return Activation(name.removesuffix("_no_mul"), "no gate")
    raise Declined(f"the activation {name} ({limit=}, {alpha=}, beta={offset})")
