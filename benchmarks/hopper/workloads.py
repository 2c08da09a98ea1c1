"""Operands, float64 results and rivals for each kind of work."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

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


def _bytes_of(elements: int, dtype: torch.dtype | str) -> float:
    return elements * (17 / 32 if dtype == "mxfp4" else 2)


def mxfp4_gemm(
    bench: Bench, m: int, n: int, k: int, lowest_scale: int = 124, precision: str = "full"
) -> Work:
    """MXFP4 × MXFP4, both unpacked."""
    m, n, k = bench.tokens(m), bench.features(n), bench.features(k)
    make = partial(random_data.mxfp4, device=bench.device, scales=(lowest_scale, 127))
    x = make(m, k)
    ws = [make(n, k) for _ in range(bench.copies(_bytes_of(n * k, "mxfp4")))]
    rows = bench.sample(m)
    expected = float64.gemm(float64.select(x, rows), ws[0])
    exact = lowest_scale >= 124 and precision == "full"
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
        rivals={"cublas": lambda: rivals.cublas(x, ws), "triton": lambda: rivals.triton(x, ws)},
    )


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


def expert_layer(
    bench: Bench,
    tokens: int,
    experts: int,
    top_k: int,
    d: int,
    h: int,
    gpt_oss: bool = False,
    precision: str = "full",
) -> Work:
    """BF16 experts with their routing given, or gpt-oss's MXFP4 experts with `route` timed too."""
    tokens, d, h = bench.tokens(tokens), bench.features(d), bench.features(h)
    logits = random_data.router_logits(tokens, experts, bench.device)
    ids, weights = float64.route(logits, top_k)
    ids, weights = ids.int().contiguous(), weights.float()
    x = random_data.normal(tokens, d, device=bench.device)
    dtype = "mxfp4" if gpt_oss else torch.bfloat16
    weight_bytes = _bytes_of(3 * len(ids.unique()) * d * h, dtype)
    ffns = [
        random_data.feed_forward(experts, d, h, device=bench.device, dtype=dtype, gpt_oss=gpt_oss)
        for _ in range(bench.copies(weight_bytes))
    ]
    packed = [nybl.pack(ffn) for ffn in ffns]

    def call(copy: int, config: nybl.Config | None = None) -> Tensor:
        routing = nybl.route(logits, top_k) if gpt_oss else (ids, weights)
        return nybl.moe(x, packed[copy], *routing, precision=precision, config=config)

    rival, make = ("humming", rivals.humming_moe) if gpt_oss else ("compile", rivals.compiled_moe)
    rows = bench.sample(tokens)
    return Work(
        call=call,
        configs=lambda: nybl.configs("moe", x, packed[0]),
        copies=len(ffns),
        rows=rows,
        expected=float64.moe(x[rows], ffns[0], ids[rows], weights[rows]),
        tolerance=8e-2 if precision == "fast" else 6e-3,
        flops=6 * tokens * top_k * d * h,
        bytes=weight_bytes + 4 * tokens * d,
        peak_flops=FLOPS_8_BIT if precision == "fast" else FLOPS_16_BIT,
        rivals={rival: lambda: make(x, ffns, ids, weights)},
    )
