"""Which of vLLM's expert layers nybl can run exactly as they are asked for."""

from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config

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
from nybl.integrations.vllm._method import NyblMoEMethod

# Classes go by their exact names, as a subclass may mean anything.
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
_COMPRESSED = Names(weights=("w13_weight_packed", "w2_weight_packed"))
_ASKS_FOR_FP8 = "CompressedTensorsW4A8Mxfp4MoEMethod"
_FORMATS = {
    "UnquantizedFusedMoEMethod": (Experts, Names()),
    "GptOssMxfp4MoEMethod": (PackedExperts, Names()),
    "Mxfp4MoEMethod": (PackedExperts, Names()),
    "PackedMxfp4MoEMethod": (PackedExperts, _COMPRESSED),
    "CompressedTensorsW4A4Mxfp4MoEMethod": (PackedExperts, _COMPRESSED),
    _ASKS_FOR_FP8: (PackedExperts, _COMPRESSED),
}


def method_for(layer: Any, stock: Any) -> NyblMoEMethod:
    """What takes the place of vLLM's method `stock`. Raises `Declined` if nothing can."""
    moe, method = layer.moe_config, type(stock).__name__
    if method not in _FORMATS:
        raise Declined(f"the format of {method}")
    check_device(moe.in_dtype)
    _check_features(layer, stock)
    holder, names = _FORMATS[method]
    width = moe.intermediate_size_per_partition
    if holder is PackedExperts:
        is_gpt_oss = type(layer).__name__ == "GptOssRoutedExperts"
        sizes = moe.hidden_dim, moe.intermediate_size
        width = mxfp4_shard_width(*sizes, moe.tp_rank, moe.tp_size, by_blocks=is_gpt_oss)
    precision = chosen_precision(method == _ASKS_FOR_FP8)
    experts = holder(names, _activation(moe), precision, envs.VLLM_BATCH_INVARIANT)
    return NyblMoEMethod(stock, experts, width)


def _check_features(layer: Any, stock: Any) -> None:
    config, moe = get_current_vllm_config(), layer.moe_config
    parallel, offload = moe.moe_parallel_config, config.offload_config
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
            "a norm after each expert": (
                getattr(config.model_config, "architecture", None) == "ErgoForCausalLM"
            ),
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
