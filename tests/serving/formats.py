"""Random FP8, NVFP4 and INT4 matrices as their makers store them, with their values in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _near(size, *shape):
    """Within a factor of two, so that taking a neighbour's scale shows."""
    return size * 2 ** (2 * torch.rand(shape) - 1)


def _spread(scales, rows, columns, n, k):
    return scales.double().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]


def words(nibbles, order=range(8)):
    """Eight to an int32, along the last dimension."""
    return (nibbles.unflatten(-1, (-1, 8))[..., list(order)] << 4 * torch.arange(8)).sum(-1).int()


def fp8(n, k, block, name="weight_scale", store=lambda scales: scales, static=False):
    rows, columns = block[0] or n, block[1] or k
    values = (64 * torch.randn(n, k)).to(torch.float8_e4m3fn)
    scales = _near(1e-3, -(-n // rows), -(-k // columns))
    stored = {"weight": values, name: store(scales)}
    stored |= {"input_scale": torch.tensor(0.02)} if static else {}
    return stored, values.double() * _spread(scales, rows, columns, n, k)


def nvfp4(n, k, maker):
    codes, factor = torch.randint(16, (n, k)), _near(3e-4)
    scales = _near(64, n, k // 16).to(torch.float8_e4m3fn)
    packed = words(codes).view(torch.uint8)
    if maker == "ModelOpt":
        stored = {"weight": packed, "weight_scale_2": factor, "input_scale": torch.tensor(0.02)}
    else:
        stored = {"weight_packed": packed, "weight_global_scale": 1 / factor[None]}
        stored["input_global_scale"] = torch.tensor([50.0])
    return stored | {"weight_scale": scales}, E2M1[codes] * _spread(scales, 1, 16, n, k) * factor


def int4(n, k, maker, group, symmetric):
    group = group or k
    codes, scales = torch.randint(16, (n, k)), _near(0.012, n, k // group).bfloat16()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(4, 13, scales.shape)
    if maker == "compressed-tensors":
        stored = {"weight_packed": words(codes), "weight_scale": scales}
        stored["weight_shape"] = torch.tensor([n, k])
        stored |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
    elif maker == "AWQ":
        stored = {"qweight": words(codes.T, AWQ_ORDER), "qzeros": words(zeros.T, AWQ_ORDER)}
        stored["scales"] = scales.T
    else:
        stored = {"qweight": words(codes).T, "qzeros": words(zeros.T - int(maker == "GPTQ"))}
        stored |= {"scales": scales.T, "g_idx": torch.arange(k).int() // group}
    values = (codes - _spread(zeros, 1, group, n, k)) * _spread(scales, 1, group, n, k)
    return stored, values.bfloat16().double()


@dataclass
class Format:
    method: str
    """As the engines' `--quantization` names it."""
    config: dict
    random: Callable
    """Gives the tensors of one [n, k] matrix by name, and its values."""
    precision: str = "full"


def compressed(container, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights}
    group |= {"input_activations": inputs} if inputs else {}
    config = {"format": container, "config_groups": {"group_0": group}, "ignore": []}
    return "compressed-tensors", config


def _compressed_fp8(weights, inputs, block, **more):
    fp8_type = {"type": "float", "num_bits": 8}
    config = compressed("float-quantized", fp8_type | weights, fp8_type | inputs)
    return Format(*config, partial(fp8, block=block, **more), "fast")


def compressed_int4(group, symmetric=True, **more):
    weights = {"type": "int", "num_bits": 4, "symmetric": symmetric}
    weights |= {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    random = partial(int4, maker="compressed-tensors", group=group, symmetric=symmetric)
    return Format(*compressed("pack-quantized", weights | more), random)


def _modelopt(method, algorithm, random, precision="full", **more):
    config = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": []}
    return Format(method, {"quantization": config | more}, random, precision)


def gptq(method, symmetric=True, maker="GPTQ", **more):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False}
    random = partial(int4, maker=maker, group=128, symmetric=symmetric)
    return Format(method, config | {"sym": symmetric} | more, random)


def awq(method):
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    return Format(method, config, partial(int4, maker="AWQ", group=128, symmetric=False))


_NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_DEEPSEEK = partial(fp8, block=(128, 128), name="weight_scale_inv")
_PER_TENSOR = partial(fp8, block=(0, 0), store=torch.squeeze, static=True)

BLOCK_FP8 = Format(
    "fp8",
    {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    _DEEPSEEK,
    "fast",
)
IN_BOTH_ENGINES = {
    "FP8 blocks": BLOCK_FP8,
    "FP8 tensors": Format(
        "fp8", {"quant_method": "fp8", "activation_scheme": "static"}, _PER_TENSOR, "fast"
    ),
    "compressed FP8 blocks": _compressed_fp8(
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128, "dynamic": True},
        (128, 128),
    ),
    "compressed FP8 channels": _compressed_fp8(
        {"strategy": "channel"}, {"strategy": "token", "dynamic": True}, (1, 0)
    ),
    "compressed FP8 tensors": _compressed_fp8(
        {"strategy": "tensor"}, {"strategy": "tensor"}, (0, 0), store=torch.flatten, static=True
    ),
    "compressed NVFP4": Format(
        *compressed("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}),
        partial(nvfp4, maker="compressed-tensors"),
    ),
    "compressed INT4": compressed_int4(32),
    "compressed INT4 with zeros": compressed_int4(128, symmetric=False),
    "compressed INT4 channels": compressed_int4(None),
    "ModelOpt FP8 tensors": _modelopt("modelopt", "FP8", _PER_TENSOR, "fast"),
    "ModelOpt mixed": _modelopt(
        "modelopt_mixed",
        "MIXED_PRECISION",
        _DEEPSEEK,
        quantized_layers={"layers.0.mlp.experts": {"quant_algo": "FP8_PB_WO"}},
    ),
    "ModelOpt NVFP4": _modelopt(
        "modelopt_fp4", "NVFP4", partial(nvfp4, maker="ModelOpt"), group_size=16
    ),
    "GPTQ": gptq("gptq_marlin"),
    "GPTQ with zeros": gptq("moe_wna16", symmetric=False),
    "GPTQ v2 with zeros": gptq("moe_wna16", False, "GPTQ v2", checkpoint_format="gptq_v2"),
    "AWQ": awq("awq_marlin"),
    "AWQ without Marlin": awq("moe_wna16"),
}
IN_VLLM = IN_BOTH_ENGINES | {
    "ModelOpt FP8 channels": _modelopt(
        "modelopt",
        "FP8_PER_CHANNEL_PER_TOKEN",
        partial(fp8, block=(1, 0), store=torch.flatten),
        "fast",
    ),
    "ModelOpt FP8 blocks": _modelopt(
        "modelopt",
        "FP8_PB_WO",
        partial(fp8, block=(128, 128), store=lambda scales: scales[:, None, :, None]),
    ),
}
