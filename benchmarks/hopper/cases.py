"""What is measured, in groups that can be run alone."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import workloads
from workloads import Bench, Layer, Work


@dataclass
class Case:
    group: str
    name: str
    tokens: int
    workload: Callable[..., Work]
    arguments: tuple
    """The workload's, after the bench and the tokens."""
    rivals: tuple[str, ...]

    def build(self, bench: Bench) -> Work:
        torch.manual_seed(0)
        return self.workload(bench, self.tokens, *self.arguments)


LAYERS = {
    "gpt-oss-20b": Layer(32, 4, 2880, 2880, "mxfp4"),
    "gpt-oss-20b with biases, clamps and route": Layer(32, 4, 2880, 2880, "mxfp4", gpt_oss=True),
    "gpt-oss-120b, one rank of 4": Layer(128, 4, 2880, 736, "mxfp4"),
    "DeepSeek-V4-Flash, one rank of 4": Layer(256, 6, 4096, 512, "mxfp4"),
    "gpt-oss-20b in NVFP4": Layer(32, 4, 2880, 2880, "nvfp4"),
    "gpt-oss-20b in INT4": Layer(32, 4, 2880, 2880, "int4"),
    "DeepSeek-V4-Flash in NVFP4, one rank of 4": Layer(256, 6, 4096, 512, "nvfp4"),
    "DeepSeek-V4-Flash in INT4, one rank of 4": Layer(256, 6, 4096, 512, "int4"),
    "DeepSeek-V3 in FP8, one rank of 8": Layer(256, 8, 7168, 256, "fp8"),
    "Qwen3-30B in FP8": Layer(128, 8, 2048, 768, "fp8"),
    "Qwen3-30B": Layer(128, 8, 2048, 768),
    "Qwen3-Next": Layer(512, 10, 2048, 512),
    "Qwen3-235B, one rank of 8": Layer(128, 8, 4096, 192),
}
LAYER_RIVALS = {"mxfp4": ("humming",), "fp8": ("vllm",), torch.bfloat16: ("vllm", "compile")}


def _layers() -> Iterator[Case]:
    for model, layer in LAYERS.items():
        rivals = LAYER_RIVALS.get(layer.dtype, ())
        for tokens in (1, 16, 128, 1024, 8192):
            name = f"{model}, T={tokens}"
            yield Case("layers", name, tokens, workloads.expert_layer, (layer,), rivals)
        for tokens in (1024, 8192) if layer.dtype in ("mxfp4", "fp8") else ():
            name = f"{model}, fast, T={tokens}"
            yield Case("layers", name, tokens, workloads.expert_layer, (layer, "fast"), rivals)


def _swiglu() -> Iterator[Case]:
    small = [(m, 1024, 3584) for m in (1, 32, 64, 128)]
    for m, d, h in (*small, (256, 2048, 2048), (4096, 4096, 14336)):
        name = f"SwiGLU, D={d}, H={h}, M={m}"
        yield Case("swiglu", name, m, workloads.swiglu, (d, h), ("compile",))


def _mxfp4_weights(group: str, m: int) -> Case:
    name = f"BF16 × MXFP4, N=K=8192, M={m}"
    return Case(group, name, m, workloads.gemm, (8192, 8192), ("cublas", "humming"))


def _gemm() -> Iterator[Case]:
    yield from (_mxfp4_weights("gemm", m) for m in (1, 16, 64, 256, 8192))
    for lowest, precision, rivals in (
        (124, "full", ("cublas", "triton")),
        (117, "fast", ("cublas",)),
        (117, "full", ("cublas",)),
    ):
        name = f"MXFP4 × MXFP4 8192³, scales {lowest}..127, {precision}"
        arguments = (8192, 8192, lowest, precision)
        yield Case("gemm", name, 8192, workloads.mxfp4_gemm, arguments, rivals)


def real_case(path: Path) -> Case:
    name = "MXFP4 × MXFP4 8192³, a real layer's operands, full"
    return Case("gemm", name, 8192, workloads.real_gemm, (8192, 8192, path), ("cublas",))


def _grouped() -> Iterator[Case]:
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
            yield Case("grouped", name, tokens, workloads.grouped_gemm, shape, rivals)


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
    "fp8": ("BF16 × FP8", workloads.gemm, ("fp8",)),
    "nvfp4": ("BF16 × NVFP4", workloads.gemm, ("nvfp4",)),
    "int4": ("BF16 × INT4", workloads.gemm, ("int4",)),
    "both-mxfp4": ("MXFP4 × MXFP4", workloads.mxfp4_gemm, ()),
}


def gemm_case(group: str, types: str, m: int, n: int, k: int) -> Case:
    label, workload, rest = GEMM_TYPES[types]
    rivals = () if group == "random" else ("cublas",)
    return Case(group, f"{label}, M={m}, N={n}, K={k}", m, workload, (n, k, *rest), rivals)


def all_cases(seed: int = 0) -> list[Case]:
    groups = (_layers, _swiglu, _gemm, _grouped, _sweep)
    return [*(case for group in groups for case in group()), *_random_shapes(seed)]
