"""Operands, float64 results and rivals for each kind of work."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import float64
import random_data
import rivals
import torch
from rivals import Contender
from torch import Tensor

import nybl

# What an H100 80GB HBM3 reaches at best: a plain read, and cuBLAS in BF16 and FP8.
READ_BYTES_PER_SECOND = 3.15e12
READ_START_SECONDS = 2.2e-6
H100_NOMINAL_BYTES_PER_SECOND = 3.352e12
FLOPS_16_BIT = 856e12
FLOPS_8_BIT = 1526e12

COLD_BYTES = 200e6
SAMPLED_ROWS = 16
BF16_GEMM_ERROR = 3e-3  # Rounding the result to BF16 alone gives 1.7e-3.


def _read_bytes_per_second() -> float:
    """The H100's rate, scaled by this card's memory clock and bus."""
    if not torch.cuda.is_available():
        return READ_BYTES_PER_SECOND
    card = torch.cuda.get_device_properties(0)
    nominal = 2e3 * card.memory_clock_rate * card.memory_bus_width / 8
    return READ_BYTES_PER_SECOND * float(nominal) / H100_NOMINAL_BYTES_PER_SECOND


@dataclass(frozen=True)
class Bench:
    device: str = "cuda"
    shrink: int = 1
    """Divides every size, so that the benchmark itself can be tested on a CPU."""

    def features(self, size: int) -> int:
        return size if self.shrink == 1 else max(64, size // self.shrink // 32 * 32)

    def tokens(self, count: int) -> int:
        return math.ceil(count / self.shrink)

    def copies(self, weight_bytes: float) -> int:
        """How many sets of weights must take turns for the L2 cache to be cold."""
        return math.ceil(COLD_BYTES / weight_bytes) if self.shrink == 1 else 2

    def sample(self, rows: int) -> Tensor:
        spread = torch.linspace(0, rows - 1, min(rows, SAMPLED_ROWS), device=self.device)
        return spread.round().long()


@dataclass
class Work:
    call: Callable[..., Tensor]
    """Takes the number of a copy of the weights, and optionally `config`."""
    configs: Callable[[], list[nybl.Config]]
    copies: int
    rows: Tensor
    expected: Tensor
    """Those `rows` of the result for copy 0."""
    tolerance: float
    flops: int
    bytes: float
    peak_flops: float = FLOPS_16_BIT
    rivals: dict[str, Callable[[], Contender]] = field(default_factory=dict)

    @property
    def limit_us(self) -> float:
        reading = READ_START_SECONDS + self.bytes / _read_bytes_per_second()
        return 1e6 * max(reading, self.flops / self.peak_flops)

    def error_of(self, result: Tensor) -> float:
        if not result.isfinite().all():
            return math.inf
        return float64.worst_row_error(result[self.rows], self.expected)


def _bytes_of(elements: float, dtype: torch.dtype | str) -> float:
    return elements * {"mxfp4": 4.25, "nvfp4": 4.5, "int4": 4.5, "fp8": 8}.get(dtype, 16) / 8


def _mxfp4_product(
    bench: Bench, x: nybl.MXFP4, plain: list[nybl.MXFP4], ws: list, precision: str, exact: bool
) -> Work:
    """nybl multiplies by `ws`, and the rivals by `plain`, which has the same values."""
    (m, k), n = x.shape, plain[0].shape[0]
    rows = bench.sample(m)
    expected = float64.gemm(float64.select(x, rows), plain[0])
    return Work(
        call=lambda copy, config=None: nybl.gemm(x, ws[copy], precision=precision, config=config),
        configs=lambda: nybl.configs("gemm", x, ws[0]),
        copies=len(ws),
        rows=rows,
        expected=expected.bfloat16() if exact else expected,
        tolerance=0 if exact else BF16_GEMM_ERROR,
        flops=2 * m * n * k,
        bytes=_bytes_of((m + n) * k, "mxfp4") + 2 * m * n,
        peak_flops=FLOPS_8_BIT if exact or precision == "fast" else FLOPS_16_BIT,
        rivals={
            "cublas": lambda: rivals.cublas(x, plain),
            "triton": lambda: rivals.triton(x, plain),
        },
    )


def mxfp4_gemm(
    bench: Bench, m: int, n: int, k: int, lowest_scale: int = 124, precision: str = "full"
) -> Work:
    """MXFP4 × MXFP4, both unpacked."""
    m, n, k = bench.tokens(m), bench.features(n), bench.features(k)
    make = partial(random_data.mxfp4, device=bench.device, scales=(lowest_scale, 127))
    x = make(m, k)
    ws = [make(n, k) for _ in range(bench.copies(_bytes_of(n * k, "mxfp4")))]
    exact = lowest_scale >= 124 and precision == "full"
    return _mxfp4_product(bench, x, ws, ws, precision, exact)


def real_gemm(bench: Bench, m: int, n: int, k: int, path: Path) -> Work:
    """MXFP4 × packed MXFP4, from what real_layer.py saved, repeated to size."""
    m, n, k = bench.tokens(m), bench.features(n), bench.features(k)
    saved = torch.load(path, map_location=bench.device, weights_only=True)

    def tiled(part: Tensor, rows: int) -> nybl.MXFP4:
        repeats = (math.ceil(rows / len(part)), math.ceil(k / part.shape[1]))
        return nybl.quantize(part.repeat(repeats)[:rows, :k])

    x, w = tiled(saved["x"], m), tiled(saved["w"], n)
    packed = [nybl.pack(w) for _ in range(bench.copies(_bytes_of(n * k, "mxfp4")))]
    work = _mxfp4_product(bench, x, [w] * len(packed), packed, "full", exact=False)
    return replace(work, peak_flops=FLOPS_8_BIT)  # Nearly all real rows fit INT8.


def gemm(bench: Bench, m: int, n: int, k: int, dtype: torch.dtype | str = "mxfp4") -> Work:
    """BF16 × packed weights."""
    m, n, k = bench.tokens(m), bench.features(n), bench.features(k)
    x = random_data.normal(m, k, device=bench.device)
    copies = bench.copies(_bytes_of(n * k, dtype))
    ws = [random_data.weights(n, k, device=bench.device, dtype=dtype) for _ in range(copies)]
    packed = [nybl.pack(w) for w in ws]
    rows = bench.sample(m)
    work = Work(
        call=lambda copy, **options: nybl.gemm(x, packed[copy], **options),
        configs=lambda: nybl.configs("gemm", x, packed[0]),
        copies=copies,
        rows=rows,
        expected=float64.gemm(x[rows], ws[0]),
        tolerance=BF16_GEMM_ERROR,
        flops=2 * m * n * k,
        bytes=_bytes_of(n * k, dtype) + 2 * m * (n + k),
        rivals={"cublas": lambda: rivals.cublas(x, ws)},
    )
    if dtype == "mxfp4":
        work.rivals["humming"] = lambda: rivals.humming_gemm(x, ws)
    return work


def grouped_gemm(bench: Bench, tokens: int, experts: int, top_k: int, n: int, k: int) -> Work:
    """BF16, on the same unpacked weights as its rival."""
    tokens, n, k = bench.tokens(tokens), bench.features(n), bench.features(k)
    ids, _ = float64.route(random_data.router_logits(tokens, experts, bench.device), top_k)
    sizes = ids.flatten().bincount(minlength=experts)
    ends = sizes.cumsum(0).int()
    m = tokens * top_k
    x = random_data.normal(m, k, device=bench.device)
    weight_bytes = 2 * int(sizes.count_nonzero()) * n * k
    copies = bench.copies(weight_bytes)
    ws = [random_data.weights(experts, n, k, device=bench.device) for _ in range(copies)]
    rows = bench.sample(m)
    return Work(
        call=lambda copy, config=None: nybl.grouped_gemm(x, ws[copy], ends, config=config),
        configs=lambda: nybl.configs("grouped_gemm", x, ws[0]),
        copies=copies,
        rows=rows,
        expected=float64.grouped_gemm(x[rows], ws[0], float64.groups_of(rows, ends)),
        tolerance=BF16_GEMM_ERROR,
        flops=2 * m * n * k,
        bytes=weight_bytes + 2 * m * (n + k),
        rivals={
            "grouped_mm": lambda: rivals.grouped_mm(x, ws, ends),
            "gemm_list": lambda: rivals.gemm_list(x, ws, sizes.tolist()),
        },
    )


def swiglu(bench: Bench, m: int, d: int, h: int) -> Work:
    m, d, h = bench.tokens(m), bench.features(d), bench.features(h)
    x = random_data.normal(m, d, device=bench.device)
    weight_bytes = 6 * d * h
    copies = bench.copies(weight_bytes)
    ffns = [random_data.feed_forward(d, h, device=bench.device) for _ in range(copies)]
    packed = [nybl.pack(ffn) for ffn in ffns]
    rows = bench.sample(m)
    return Work(
        call=lambda copy, config=None: nybl.swiglu(x, packed[copy], config=config),
        configs=lambda: nybl.configs("swiglu", x, packed[0]),
        copies=copies,
        rows=rows,
        expected=float64.swiglu(x[rows], ffns[0]),
        tolerance=4e-3,
        flops=6 * m * d * h,
        bytes=weight_bytes + 4 * m * d,
        rivals={"compile": lambda: rivals.compiled_swiglu(x, ffns)},
    )


@dataclass(frozen=True)
class Layer:
    experts: int
    top_k: int
    d: int
    h: int
    dtype: torch.dtype | str = torch.bfloat16
    gpt_oss: bool = False
    """With its biases and clamps, and with `route` timed too."""


def expert_layer(bench: Bench, tokens: int, layer: Layer, precision: str = "full") -> Work:
    """Each call of a graph has a routing of its own, as the layers of a model do."""
    tokens, d, h = bench.tokens(tokens), bench.features(layer.d), bench.features(layer.h)
    calls = 2 if bench.shrink > 1 else 32 if tokens == 1 else 8
    logits = random_data.router_logits(calls * tokens, layer.experts, bench.device).split(tokens)
    routings = [float64.route(each, layer.top_k) for each in logits]
    routings = [(ids.int().contiguous(), weights.float()) for ids, weights in routings]
    x = random_data.normal(tokens, d, device=bench.device)
    used = statistics.mean(len(ids.unique()) for ids, _ in routings)
    weight_bytes = _bytes_of(3 * used * d * h, layer.dtype)
    make = partial(random_data.feed_forward, dtype=layer.dtype, gpt_oss=layer.gpt_oss)
    copies = min(calls, bench.copies(weight_bytes))
    ffns = [make(layer.experts, d, h, device=bench.device) for _ in range(copies)]
    packed = [nybl.pack(ffn) for ffn in ffns]

    def call(copy: int, config: nybl.Config | None = None) -> Tensor:
        routing = nybl.route(logits[copy], layer.top_k) if layer.gpt_oss else routings[copy]
        return nybl.moe(x, packed[copy % copies], *routing, precision=precision, config=config)

    rows = bench.sample(tokens)
    makers = {
        "humming": rivals.humming_moe,
        "vllm": rivals.vllm_moe,
        "compile": rivals.compiled_moe,
    }
    return Work(
        call=call,
        configs=lambda: nybl.configs("moe", x, packed[0]),
        copies=calls,
        rows=rows,
        expected=float64.moe(x[rows], ffns[0], *(part[rows] for part in routings[0])),
        tolerance=8e-2 if precision == "fast" else 6e-3,
        flops=6 * tokens * layer.top_k * d * h,
        bytes=weight_bytes + 4 * tokens * d,
        peak_flops=FLOPS_8_BIT if precision == "fast" else FLOPS_16_BIT,
        rivals={name: partial(maker, x, ffns, routings) for name, maker in makers.items()},
    )
