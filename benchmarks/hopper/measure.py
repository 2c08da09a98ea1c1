"""Turns a case into a record of times and errors."""

import dataclasses
import re
import statistics
import time
from collections.abc import Callable
from functools import partial

import random_data
import torch
from cases import Case
from timing import Graph, microseconds_per_call
from workloads import Bench, Work

import nybl

FINALISTS = 5
MIB = 2**20


def describe_failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def describe_config(config: nybl.Config) -> str:
    fields = dataclasses.asdict(config).items()
    return " ".join(f"{k}={v}".replace(" ", "") for k, v in fields if v is not None) or "default"


def extra_gpu_bytes(call: Callable[[], object]) -> int:
    """The most memory that `call` holds beyond its operands and its result."""
    if not torch.cuda.is_available():
        return 0
    torch.cuda.reset_peak_memory_stats()
    result = call()  # noqa: F841  (alive, so that it counts on both sides)
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def _least_calls(work: Work) -> int:
    return 32 if work.limit_us < 100 else 8  # Launching a graph has a cost of its own.


def measure(case: Case, work: Work, wanted_rivals: list[str]) -> dict:
    graphs = [Graph(work.call, work.copies, _least_calls(work))]
    error = work.error_of(graphs[0].fresh_result())
    record = {
        "flops": work.flops,
        "bytes": work.bytes,
        "limit_us": work.limit_us,
        "workspace_bytes": extra_gpu_bytes(lambda: work.call(0)),
        "error": error,
        "rivals": {},
    }
    if error > work.tolerance:
        record["failed"] = f"wrong result: error {error:.2e} is above {work.tolerance:g}"
    timed = [record]
    for name in (name for name in case.rivals if name in wanted_rivals):
        entry = record["rivals"][name] = {}
        try:
            rival = work.rivals[name]()
            graph = Graph(rival.call, work.copies, _least_calls(work))
            entry["error"] = work.error_of(rival.finish(graph.fresh_result()))
            if entry["error"] > rival.tolerance:
                raise ArithmeticError(f"wrong result: error {entry['error']:.2e}")
        except Exception as failure:  # A rival that will not run must not cost the other figures.
            entry["failed"] = describe_failure(failure)
        else:
            graphs.append(graph)
            timed.append(entry)
    for entry, microseconds in zip(timed, microseconds_per_call(graphs), strict=True):
        entry["us"] = microseconds
    return record


def compare_configs(work: Work, pattern: str) -> dict:
    """Checks and briefly times each Config, then times the best few beside the default in full."""
    default = Graph(work.call, work.copies, _least_calls(work))
    brief_calls = min(_least_calls(work), max(1, round(300 / work.limit_us)))

    def graph_of(config: nybl.Config | None, calls: int) -> Graph:
        return Graph(partial(work.call, config=config), work.copies, calls, default.pool)

    times, failed = {}, {}
    for config in work.configs():
        if not re.search(pattern, describe_config(config)):
            continue
        try:
            graph = graph_of(config, brief_calls)
            if (error := work.error_of(graph.fresh_result())) > work.tolerance:
                failed[describe_config(config)] = f"wrong result: error {error:.2e}"
            times[config] = microseconds_per_call([graph], replays=3)[0]
        except nybl.Error as failure:
            failed[describe_config(config)] = describe_failure(failure)
    ranked = sorted(times, key=times.get)
    finalists = [graph_of(config, _least_calls(work)) for config in ranked[:FINALISTS]]
    default_us, *final_us = microseconds_per_call([default, *finalists], replays=7)
    times.update(zip(ranked, final_us, strict=False))
    best = sorted(zip(final_us, map(describe_config, ranked), strict=False))
    return {
        "default_us": default_us,
        "default_rank": 1 + sum(microseconds < default_us for microseconds in times.values()),
        "best": {name: microseconds for microseconds, name in best},
        "all": {describe_config(config): times[config] for config in ranked},
        "failed": failed,
    }


def _host_microseconds(call: Callable[[], object], bench: Bench) -> float:
    calls = max(1, 50 // bench.shrink)  # Few enough never to fill the driver's queue.
    batches = []
    for _ in range(21):
        if bench.device == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        batches.append(1e6 * (time.perf_counter() - start) / calls)
    return statistics.median(batches)


def host_time(bench: Bench) -> list[dict]:
    size, device = bench.features(2880), bench.device
    x = random_data.normal(4, size, device=device)
    dense = random_data.weights(size, size, device=device)
    packed = nybl.pack(random_data.weights(size, size, device=device, dtype="mxfp4"))
    ffn = random_data.feed_forward(32, size, size, device=device, dtype="mxfp4", gpt_oss=True)
    ffn = nybl.pack(ffn)
    logits = random_data.router_logits(4, 32, device)
    ids, weights = nybl.route(logits, 4)
    config = nybl.Config(tile_m=16, tile_n=64, tile_k=64)
    calls = {
        "gemm, packed MXFP4": lambda: nybl.gemm(x, packed),
        "gemm, packed MXFP4, with a Config": lambda: nybl.gemm(x, packed, config=config),
        "gemm, BF16": lambda: nybl.gemm(x, dense),
        "torch's linear": lambda: torch.nn.functional.linear(x, dense),
        "route": lambda: nybl.route(logits, 4),
        "moe": lambda: nybl.moe(x, ffn, ids, weights),
    }
    return [
        figure(f"Host time, eager: {name}", _host_microseconds(call, bench), "µs")
        for name, call in calls.items()
    ]


def packing_memory(bench: Bench) -> list[dict]:
    shape = (128, bench.features(5760), bench.features(2880))
    w = random_data.mxfp4(*shape, device=bench.device)
    name = "Extra memory to pack {} × {} × {} MXFP4".format(*shape)
    return [figure(name, extra_gpu_bytes(lambda: nybl.pack(w)) / MIB, "MiB")]


def figure(name: str, value: float, unit: str) -> dict:
    return {"name": name, "value": value, "unit": unit}
