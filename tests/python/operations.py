"""One small call of every operation, for the tests that must hold for them all."""

from dataclasses import dataclass

import pytest
import torch
from random_data import feed_forward, mxfp4, normal, weights

import nybl

D, H, E = 96, 160, 4


@dataclass
class Call:
    function: object
    """Takes the activations, [T, D], and returns a list of tensors."""
    operator: str


def _ids(x):
    return (torch.arange(2 * x.shape[0], device=x.device) * 3 % (E + 1) - 1).view(-1, 2)


def make_call(name, device):
    dense, experts = weights(H, D, device=device), weights(E, H, D, device=device)
    quantized = mxfp4(H, D, device=device)
    packed = nybl.pack(quantized)
    packed_dense = nybl.pack(dense)
    packed_experts = nybl.pack(mxfp4(E, H, D, device=device))
    bias = normal(H, device=device)
    ends = torch.tensor([1, 1, 3, 4], dtype=torch.int32, device=device)
    ffn = feed_forward(D, H, device=device)
    packed_ffn = nybl.pack(feed_forward(D, H, device=device, dtype="mxfp4", gpt_oss=True))
    layer = feed_forward(E, D, H, device=device)
    packed_layer = nybl.pack(feed_forward(E, D, H, device=device, dtype="mxfp4", gpt_oss=True))

    def as_fp8(x):
        return nybl.quantize(x, format="fp8", block=(1, 128))

    # Made only for the calls that need them.
    fp8 = int4_ffn = None
    if name == "gemm/fp8":
        fp8 = nybl.quantize(dense, format="fp8", block=(32, 64))
    elif name == "moe/fp8":
        fp8 = nybl.pack(layer.map(lambda w: nybl.quantize(w, format="fp8")))
    elif name == "unpack/scaled":
        int4_ffn = nybl.pack(ffn.map(lambda w: nybl.quantize(w, format="int4", zeros=True)))
    functions = {
        "gemm": lambda x: [nybl.gemm(x, dense, bias)],
        "gemm/batched": lambda x: [nybl.gemm(x[None], quantized, out_dtype=torch.float32)],
        "gemm/packed": lambda x: [nybl.gemm(x, packed, batch_invariant=True)],
        "gemm/mxfp4": lambda x: [nybl.gemm(nybl.quantize(x), quantized, precision="fast")],
        "gemm/out": lambda x: [nybl.gemm(x, packed_dense, out=x.new_empty(H, x.shape[0]).T)],
        "grouped_gemm": lambda x: [nybl.grouped_gemm(x, experts, ends)],
        "grouped_gemm/packed": lambda x: [nybl.grouped_gemm(x, packed_experts, ends)],
        "gemm_list": lambda x: nybl.gemm_list([x, x[:2]], [dense, dense[:8]], alpha=[2, 0.5]),
        "gemm_list/beta": lambda x: nybl.gemm_list(
            [x], [dense], beta=2, out=[x.new_ones(x.shape[0], H)]
        ),
        "swiglu": lambda x: [nybl.swiglu(x, ffn, config=nybl.Config(16, 64, 64))],
        "swiglu/packed": lambda x: [nybl.swiglu(x, packed_ffn)],
        "moe": lambda x: [nybl.moe(x, layer, _ids(x), x[:, :2])],
        "moe/packed": lambda x: [nybl.moe(x, packed_layer, *nybl.route(x[:, :E], 2))],
        "route": lambda x: list(nybl.route(x, 3, "sigmoid", scale=2.5, groups=4, top_groups=2)),
        "quantize": lambda x: [nybl.dequantize(nybl.quantize(x, "rceil"))],
        "dequantize": lambda x: [nybl.dequantize(nybl.quantize(x[None]), torch.bfloat16)],
        "unpack": lambda x: [nybl.gemm(x, nybl.unpack(packed)), nybl.unpack(packed_dense)],
        "gemm/fp8": lambda x: [nybl.gemm(as_fp8(x[None]), fp8)],
        "moe/fp8": lambda x: [nybl.moe(as_fp8(x), fp8, _ids(x), x[:, :2])],
        "quantize/scaled": lambda x: [
            nybl.dequantize(nybl.quantize(x[None, None], format="nvfp4")),
            nybl.dequantize(nybl.quantize(x, format="int4", zeros=True)),
        ],
        "unpack/scaled": lambda x: [
            nybl.swiglu(x, int4_ffn),
            nybl.gemm(x, nybl.unpack(int4_ffn.up)),
        ],
    }
    return Call(functions[name], name.partition("/")[0])


every_operation = pytest.mark.parametrize(
    "name",
    [
        *("gemm", "gemm/batched", "gemm/packed", "gemm/mxfp4", "gemm/out"),
        *("grouped_gemm", "grouped_gemm/packed", "gemm_list", "gemm_list/beta"),
        *("swiglu", "swiglu/packed", "moe", "moe/packed", "route"),
        *("quantize", "dequantize", "unpack"),
        *("gemm/fp8", "moe/fp8", "quantize/scaled", "unpack/scaled"),
    ],
)
