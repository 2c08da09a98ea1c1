"""What is measured, and the speed that each case should reach."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import workloads
from workloads import Bench, Work

Target = dict[str, float]
"""{"us": the most microseconds} or {"ratio": the least ratio of the first rival's time to ours}."""


def us(microseconds: float) -> Target:
    return {"us": round(microseconds, 1)}


def ratio(speed_up: float) -> Target:
    return {"ratio": speed_up}


@dataclass
class Case:
    row: str
    name: str
    tokens: int
    workload: Callable[..., Work]
    arguments: tuple
    """The workload's, after the bench and the tokens."""
    rivals: tuple[str, ...]
    required: Target | None = None
    aim: Target | None = None

    def build(self, bench: Bench) -> Work:
        torch.manual_seed(0)
        return self.workload(bench, self.tokens, *self.arguments)


def _row_a() -> Iterator[Case]:
    for row, lowest, precision, rivals, required, aim in (
        ("A1", 124, "full", ("cublas", "triton"), 1.5, 1.8),
        ("A2", 117, "fast", ("cublas",), 1.5, 1.8),
        ("A3", 117, "full", ("cublas",), 0.85, 1.0),
    ):
        name = f"MXFP4 × MXFP4 8192³, scales {lowest}..127, {precision}"
        work = (workloads.mxfp4_gemm, (8192, 8192, lowest, precision))
        yield Case(row, name, 8192, *work, rivals, ratio(required), ratio(aim))


def _mxfp4_weights(row: str, m: int, *targets: Target) -> Case:
    name = f"BF16 × MXFP4, N=K=8192, M={m}"
    return Case(row, name, m, workloads.gemm, (8192, 8192), ("cublas", "humming"), *targets)


def _row_b() -> Iterator[Case]:
    yield _mxfp4_weights("B1", 1, us(17), us(14.5))
    yield _mxfp4_weights("B1", 16, us(17), us(14.5))
    yield _mxfp4_weights("B2", 64, us(24), us(18))
    yield _mxfp4_weights("B2", 256, us(58), us(48))
    yield _mxfp4_weights("B3", 8192, ratio(0.92), ratio(1.03))


def _row_c() -> Iterator[Case]:
    shapes = {  # E, top_k, N, K
        "Mixtral gate/up": (8, 2, 28672, 4096),
        "Qwen3-30B gate/up": (128, 8, 1536, 2048),
        "Qwen3-30B down": (128, 8, 2048, 768),
        "gpt-oss-20b gate/up": (32, 4, 5760, 2880),
        "DeepSeek-V3, one rank of 8": (32, 1, 4096, 7168),
    }
    for model, shape in shapes.items():
        for tokens in (16, 512, 4096):
            rivals = ("grouped_mm", "gemm_list") if tokens == 4096 else ("grouped_mm",)
            name = f"{model}, T={tokens}"
            yield Case("C", name, tokens, workloads.grouped_gemm, shape, rivals, ratio(0.97))


def _row_d() -> Iterator[Case]:
    for row, m, d, h, required, aim in (
        *(("D1", m, 1024, 3584, 1.2, 1.55) for m in (1, 32, 64, 128)),
        ("D2", 256, 2048, 2048, 1.1, 1.4),
        ("D2", 4096, 4096, 14336, 1.0, 1.1),
    ):
        name = f"SwiGLU, D={d}, H={h}, M={m}"
        yield Case(
            row, name, m, workloads.swiglu, (d, h), ("compile",), ratio(required), ratio(aim)
        )


def _row_e() -> Iterator[Case]:
    for row, tokens, precision, required, aim in (
        ("E1", 1, "full", 38, 25),
        ("E1", 16, "full", 130, 107),
        ("E1", 128, "full", 195, 150),
        ("E1", 1024, "full", 450, 320),
        ("E1", 8192, "full", 2800, 2350),
        ("E2", 8192, "fast", 2100, 1450),
    ):
        name = f"gpt-oss-20b layer, {precision}, T={tokens}"
        work = (workloads.expert_layer, (32, 4, 2880, 2880, True, precision))
        rivals = ("humming",) if precision == "full" else ()
        yield Case(row, name, tokens, *work, rivals, us(required), us(aim))


def _row_f() -> Iterator[Case]:
    for tokens, floor_us in ((1, 27), (16, 204), (128, 366), (1024, 384), (8192, 825)):
        name = f"Qwen3-30B-A3B layer, T={tokens}"
        work = (workloads.expert_layer, (128, 8, 2048, 768))
        yield Case("F", name, tokens, *work, ("compile",), ratio(1.2), us(floor_us / 0.92))


def _sweep() -> Iterator[Case]:
    """Just past each power of two is where a cliff would be."""
    counts = {2**power + extra for power in range(14) for extra in (0, 1)}
    for m in sorted(counts | {24, 48, 96, 192, 384, 768, 16384}):
        yield _mxfp4_weights("sweep", m)


def _random_shapes(seed: int) -> Iterator[Case]:
    generator = random.Random(seed)
    for index in range(30):
        m = round(2 ** generator.uniform(0, 13))
        n, k = (64 * round(2 ** generator.uniform(4, 8)) for _ in range(2))
        if index % 5 == 4:
            experts, n, k = generator.choice((8, 16, 64)), n // 2, k // 2
            name = f"grouped BF16, E={experts}, T={m}, N={n}, K={k}"
            yield Case("random", name, m, workloads.grouped_gemm, (experts, 2, n, k), ())
        else:
            yield gemm_case("random", "mxfp4" if index % 2 else "bf16", m, n, k)


GEMM_TYPES = {
    "bf16": ("BF16 × BF16", workloads.gemm, (torch.bfloat16,)),
    "mxfp4": ("BF16 × MXFP4", workloads.gemm, ()),
    "both-mxfp4": ("MXFP4 × MXFP4", workloads.mxfp4_gemm, ()),
}


def gemm_case(row: str, types: str, m: int, n: int, k: int) -> Case:
    label, workload, rest = GEMM_TYPES[types]
    rivals = () if row == "random" else ("cublas",)
    return Case(row, f"{label}, M={m}, N={n}, K={k}", m, workload, (n, k, *rest), rivals)


def all_cases(seed: int = 0) -> list[Case]:
    rows = (_row_a, _row_b, _row_c, _row_d, _row_e, _row_f, _sweep)
    return [*(case for row in rows for case in row()), *_random_shapes(seed)]
