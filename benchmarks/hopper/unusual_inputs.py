"""Ordinary inputs that could take a slow route, each against the nearest usual one."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import float64
import random_data
import torch
import torch.nn.functional as F
import workloads
from measure import figure
from timing import Graph, microseconds_per_call
from torch import Tensor
from workloads import Bench

import nybl

Call = Callable[[int], Tensor]
"""Takes the number of a copy of the weights."""
Pairing = tuple[str, Call, Call, int]
"""A name, the input, what it is held against, and the copies."""
COPIES = 6


def _gemm(x: float64.Matrix, ws: list) -> Call:
    return lambda copy: nybl.gemm(x, ws[copy])


def _invariant(bench: Bench, m: int, n: int) -> Pairing:
    work = workloads.gemm(bench, m, n, 8192)
    name = f"batch_invariant against the default, BF16 × MXFP4, M={m}, N={n}, K=8192"
    return name, partial(work.call, batch_invariant=True), work.call, work.copies


def _small(bench: Bench) -> Iterator[Pairing]:
    size, device = bench.features(8192), bench.device
    make = partial(random_data.mxfp4, size, size, device=device)
    x = random_data.normal(16, size, device=device)
    plain = [make() for _ in range(COPIES)]
    packed = [nybl.pack(w) for w in plain]
    q = nybl.quantize(x)
    name = "Unpacked against packed weights, MXFP4 × MXFP4, M=16, N=K=8192"
    yield name, _gemm(q, plain), _gemm(q, packed), COPIES
    large = [nybl.pack(make(scales=(125, 128))) for _ in range(COPIES)]
    name = "Scale bytes 125..128 against 124..127, BF16 × MXFP4, M=16, N=K=8192"
    yield name, _gemm(x, large), _gemm(x, packed), COPIES
    int4 = [random_data.weights(size, size, device=device, dtype="int4") for _ in range(COPIES)]
    int4 = [nybl.pack(nybl.INT4(w.codes, w.scales.half())) for w in int4]
    name = "BF16 against FP16 activations, INT4 with FP16 scales, M=16, N=K=8192"
    yield name, _gemm(x, int4), _gemm(x.half(), int4), COPIES
    yield from (_invariant(bench, 1, n) for n in (8192, 1024))


def _large(bench: Bench) -> Iterator[Pairing]:
    size, device = bench.features(8192), bench.device
    floats = [random_data.normal(size, size, device=device) for _ in range(2)]
    codes = [nybl.quantize(each) for each in floats]
    for name, call in (
        ("quantize", lambda copy: nybl.quantize(floats[copy]).codes),
        ("dequantize", lambda copy: nybl.dequantize(codes[copy], torch.bfloat16)),
    ):
        yield f"{name} against a copy, 8192² BF16", call, lambda copy: floats[copy].clone(), 2

    size = bench.features(4096)
    x = random_data.normal(bench.tokens(2048), size, device=device)
    make = partial(random_data.weights, device=device)
    packed = [nybl.pack(make(size, size, dtype="mxfp4")) for _ in range(COPIES)]
    name = "FP16 against BF16 activations, MXFP4 weights, M=2048, N=K=4096"
    yield name, _gemm(x.half(), packed), _gemm(x, packed), COPIES
    views = [make(size, size + 1)[:, 1:] for _ in range(COPIES)]
    name = "Unaligned BF16 weights against cuBLAS on the same, M=2048, N=K=4096"
    yield name, _gemm(x, views), lambda copy: F.linear(x, views[copy]), COPIES
    yield from (_invariant(bench, m, n) for m in (256, 4096) for n in (8192, 1024))


def _route(bench: Bench, tokens: int) -> dict:
    logits = random_data.router_logits(bench.tokens(tokens), 512, bench.device)
    (us,) = microseconds_per_call([Graph(lambda _: nybl.route(logits, 10)[1], 1, 32)])
    return figure(f"route, the top 10 of 512 experts, T={tokens}", us, "µs")


def _compare(name: str, unusual: Call, usual: Call, copies: int) -> dict:
    us, usual_us = microseconds_per_call([Graph(call, copies, 24) for call in (unusual, usual)])
    return figure(f"{name} ({us:,.1f} µs)", usual_us / us, "×")


def figures(bench: Bench) -> list[dict]:
    if bench.device == "cuda":
        time.sleep(3)  # Straight after large products, small ones run up to 25% slower.
    found = [_route(bench, tokens) for tokens in (1, 8192)]
    return found + [_compare(*pairing) for part in (_small, _large) for pairing in part(bench)]
