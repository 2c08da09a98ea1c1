"""Other libraries doing the same work. Whatever they can prepare ahead is not timed."""

from collections.abc import Callable
from dataclasses import dataclass

import float64
import torch
import torch.nn.functional as F
from torch import Tensor

import nybl

NAMES = {
    "cublas": "cuBLAS BF16",
    "grouped_mm": "torch._grouped_mm",
    "gemm_list": "nybl.gemm_list",
    "compile": "torch.compile",
    "triton": "Triton dot_scaled",
    "humming": "Humming",
    "vllm": "vLLM's Triton layer",
}

Routing = tuple[Tensor, Tensor]
"""The ids and the weights of one call."""


@dataclass
class Contender:
    call: Callable[[int], Tensor]
    """Takes the number of a copy of the weights."""
    finish: Callable[[Tensor], Tensor] = lambda result: result
    """Untimed work that makes the result comparable."""
    tolerance: float = 2e-2
    """Rivals round more often than nybl; this only shows that they do the same work."""


def cublas(x: float64.Matrix, ws: list[float64.Matrix]) -> Contender:
    dense_x = float64.decode(x, torch.bfloat16)
    dense_ws = [float64.decode(w, torch.bfloat16) for w in ws]
    return Contender(lambda copy: F.linear(dense_x, dense_ws[copy]))


def triton(x: nybl.MXFP4, ws: list[nybl.MXFP4]) -> Contender:
    from triton_rival import scaled_gemm

    return Contender(lambda copy: scaled_gemm(x, ws[copy]))


def grouped_mm(x: Tensor, ws: list[Tensor], ends: Tensor) -> Contender:
    return Contender(lambda copy: torch._grouped_mm(x, ws[copy].mT, offs=ends))


def gemm_list(x: Tensor, ws: list[Tensor], sizes: list[int]) -> Contender:
    def call(copy: int) -> Tensor:
        out = x.new_empty(len(x), ws[copy].shape[1])
        nybl.gemm_list(x.split(sizes), ws[copy].unbind(), out=out.split(sizes))
        return out

    return Contender(call)


def _swiglu(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = F.linear(x, gate_up).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down)


def _sort_by_expert(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows in the order of their experts, each expert's end, and each choice's row."""
    sorted_ids, order = ids.flatten().sort()
    every_expert = torch.arange(experts, device=x.device, dtype=ids.dtype)
    ends = torch.searchsorted(sorted_ids, every_expert, right=True, out_int32=True)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return x[order // ids.shape[1]], ends, rows.view(ids.shape)


def _combine(sorted_y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return (sorted_y[rows] * weights[..., None]).sum(1).to(sorted_y.dtype)


def _moe(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    sorted_x, ends, rows = _sort_by_expert(x, ids, len(down))
    gate, up = torch._grouped_mm(sorted_x, gate_up.mT, offs=ends).chunk(2, -1)
    return _combine(torch._grouped_mm(F.silu(gate) * up, down.mT, offs=ends), rows, weights)


def _stacked(ffns: list[nybl.FeedForward]) -> list[tuple[Tensor, Tensor]]:
    return [(torch.cat([ffn.gate, ffn.up], -2), ffn.down) for ffn in ffns]


def _compiled(layer: Callable, inputs: list[tuple], ffns: list[nybl.FeedForward]) -> Contender:
    torch.compiler.reset()  # Otherwise it would give up specialising after a few shapes.
    compiled = torch.compile(layer, fullgraph=True, dynamic=False)
    matrices = _stacked(ffns)
    return Contender(lambda copy: compiled(*inputs[copy], *matrices[copy % len(ffns)]))


def compiled_swiglu(x: Tensor, ffns: list[nybl.FeedForward]) -> Contender:
    return _compiled(_swiglu, [(x,)] * len(ffns), ffns)


def compiled_moe(x: Tensor, ffns: list[nybl.FeedForward], routings: list[Routing]) -> Contender:
    return _compiled(_moe, [(x, *routing) for routing in routings], ffns)


def vllm_moe(x: Tensor, ffns: list[nybl.FeedForward], routings: list[Routing]) -> Contender:
    """Against FP8 weights it rounds the activations to FP8."""
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    def both(ffn: nybl.FeedForward, part: str) -> tuple[Tensor, Tensor]:
        gate, up, down = (getattr(w, part) for w in (ffn.gate, ffn.up, ffn.down))
        return torch.cat([gate, up], -2), down

    is_fp8 = isinstance(ffns[0].down, nybl.FP8)
    matrices = [both(ffn, "values") for ffn in ffns] if is_fp8 else _stacked(ffns)
    configs = [
        fp8_w8a8_moe_quant_config(*both(ffn, "scales"), block_shape=[128, 128]) if is_fp8 else None
        for ffn in ffns
    ]

    def call(copy: int) -> Tensor:
        (ids, weights), which = routings[copy], copy % len(ffns)
        return fused_experts(x, *matrices[which], weights, ids, quant_config=configs[which])

    return Contender(call, tolerance=8e-2) if is_fp8 else Contender(call)


def _humming_layer(matrices: list[nybl.MXFP4], biases: list[Tensor | None]) -> torch.nn.Module:
    """One layer whose output features are those of all the `matrices`."""
    from humming.layer import HummingLayer

    tensors = {
        "weight": torch.cat([w.codes for w in matrices], -2),
        "weight_scale": torch.cat([w.scales for w in matrices], -2),
    }
    if biases := [bias for bias in biases if bias is not None]:
        tensors["bias"] = torch.cat(biases, -1)
    *experts, n, k = matrices[0].shape
    with matrices[0].device:
        layer = HummingLayer(
            shape_n=n * len(matrices),
            shape_k=k,
            weight_config={"quant_method": "mxfp4"},
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=experts[0] if experts else None,
            has_bias=bool(biases),
            torch_dtype=torch.bfloat16,
        )
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def humming_gemm(x: Tensor, ws: list[nybl.MXFP4]) -> Contender:
    layers = [_humming_layer([w], []) for w in ws]
    return Contender(lambda copy: layers[copy](x))


def humming_moe(x: Tensor, ffns: list[nybl.FeedForward], routings: list[Routing]) -> Contender:
    """Only its two grouped GEMMs are timed, so any layer built on them takes longer."""
    firsts = [_humming_layer([f.gate, f.up], [f.gate_bias, f.up_bias]) for f in ffns]
    seconds = [_humming_layer([f.down], [f.down_bias]) for f in ffns]
    sorts = [_sort_by_expert(x, ids, ffns[0].down.shape[0]) for ids, _ in routings]
    layouts = [F.pad(ends, (1, 0)).long() for _, ends, _ in sorts]
    sorted_x, _, rows = sorts[0]

    def multiply(layers: list[torch.nn.Module], rows: Tensor, copy: int) -> Tensor:
        config = {"gemm_type": "grouped_contiguous"}
        return layers[copy % len(ffns)](rows, expert_layout=layouts[copy], compute_config=config)

    gate, up = multiply(firsts, sorted_x, 0).float().chunk(2, -1)
    hidden = float64.activate(gate, up, ffns[0]).to(x.dtype)

    def call(copy: int) -> Tensor:
        multiply(firsts, sorted_x, copy)
        return multiply(seconds, hidden, copy)

    return Contender(call, lambda sorted_y: _combine(sorted_y, rows, routings[0][1]))
