"""Writes a small matrix with each maker's own code, beside what that code decodes it to.

The packages need only be on the path: pip install --no-deps --target DIR auto-gptq==0.7.1
autoawq==0.2.7.post3 nvidia-modelopt==0.49.0 omegaconf antlr4-python3-runtime==4.9.3 "pulp<3"
"""

import importlib.util
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

N, K, GROUP = 32, 96, 32
tensors, configs = {}, {}


def skip_start_up(*packages):
    """Their `__init__` would import all else that they can do, and all that needs."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def keep(name, config, stored, decoded):
    configs[name] = config
    tensors.update({f"{name}.{key}": t.contiguous() for key, t in stored.items()})
    tensors[f"decoded.{name}"] = decoded.contiguous()


def linear_on_a_grid(is_symmetric):
    scales = (torch.rand(N, K // GROUP) / 50 + 0.01).half()
    zeros = torch.full(scales.shape, 8) if is_symmetric else torch.randint(1, 16, scales.shape)
    steps = torch.randint(16, (N, K)) - zeros.repeat_interleave(GROUP, 1)
    linear = torch.nn.Linear(K, N, bias=False, dtype=torch.float16)
    linear.weight.data = steps.half() * scales.repeat_interleave(GROUP, 1)
    return linear, scales, zeros.half()


def write_gptq():
    skip_start_up("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda_old import QuantLinear

    for name, is_symmetric in (("gptq", False), ("gptq-symmetric", True)):
        layer = QuantLinear(4, GROUP, K, N, bias=False)
        layer.pack(*linear_on_a_grid(is_symmetric), None)
        config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": is_symmetric}
        keep(name, config, layer.state_dict(), layer(torch.eye(K, dtype=torch.float16)).T)


def write_awq():
    skip_start_up("awq", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = linear_on_a_grid(False)
    layer = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    decoded = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, GROUP).T
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    keep("awq", config, layer.state_dict(), decoded)


def write_modelopt():
    skip_start_up("modelopt.torch", "modelopt.torch.opt", "modelopt.torch.quantization")
    skip_start_up(*(f"modelopt.torch.quantization.{name}" for name in ("qtensor", "backends")))
    from modelopt.torch.quantization.qtensor.fp8_tensor import FP8QTensor
    from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor

    w = torch.randn(N, K) / 10
    q, scale, second = NVFP4QTensor.quantize(w, 16)
    stored = {"weight": q._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    decoded = q.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
    keep("modelopt-nvfp4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, stored, decoded)
    for algorithm, options in (
        ("FP8", {}),
        ("FP8_PER_CHANNEL_PER_TOKEN", {"axis": 0}),
        ("FP8_PB_WO", {"block_sizes": {-1: GROUP, -2: GROUP}}),
    ):
        q, scale = FP8QTensor.quantize(w, **options)
        config = {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": GROUP}
        stored = {"weight": q._quantized_data, "weight_scale": scale}
        keep(f"modelopt-{algorithm.lower()}", config, stored, q.dequantize(scale=scale, **options))


if __name__ == "__main__":
    torch.manual_seed(0)
    write_gptq()
    write_awq()
    write_modelopt()
    metadata = {"configs": json.dumps(configs)}
    save_file(tensors, Path(__file__).with_name("matrices.safetensors"), metadata)
