"""Prints shapes for nybl_plan_sweep: random ones, and perhaps those of known models."""

import argparse
import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

MOST_PRODUCTS = 3e11
MOST_WEIGHTS = 1.5e9
WEIGHTS = {"bf16": 4, "mxfp4": 4, "fp8": 2, "nvfp4": 2, "int4": 2, "mxfp4-fast": 1, "fp8-fast": 1}
LAYERS = (
    (("mxfp4", "nvfp4", "int4"), (2880, 2880, 32, 4)),
    (("mxfp4",), (736, 2880, 128, 4)),
    (("mxfp4", "nvfp4", "int4"), (512, 4096, 256, 6)),
    (("bf16", "fp8"), (768, 2048, 128, 8)),
    (("bf16",), (512, 2048, 512, 10)),
    (("bf16",), (192, 4096, 128, 8)),
    (("fp8",), (256, 7168, 256, 8)),
)


class Shape(NamedTuple):
    operation: str
    weights: str
    tokens: int
    n: int
    k: int
    experts: int = 0
    top_k: int = 0

    def is_quick(self) -> bool:
        elements = (3 if self.operation in ("swiglu", "moe") else 1) * self.n * self.k
        products = elements * self.tokens * max(self.top_k, 1)
        return products <= MOST_PRODUCTS and elements * max(self.experts, 1) <= MOST_WEIGHTS


def model_shapes() -> Iterator[Shape]:
    for tokens in (1, 32, 64, 128):
        yield Shape("swiglu", "bf16", tokens, 3584, 1024)
    yield Shape("swiglu", "bf16", 256, 2048, 2048)
    yield Shape("swiglu", "bf16", 4096, 14336, 4096)
    for tokens in (1, 16, 33, 64, 65, 128, 129, 256, 257, 512, 513, 1024, 1025, 2049, 8192):
        yield Shape("gemm", "mxfp4", tokens, 8192, 8192)
    for formats, sizes in LAYERS:
        for weights, tokens in itertools.product(formats, (16, 64, 128, 1024, 8192)):
            yield Shape("moe", weights, tokens, *sizes)
            if weights in ("mxfp4", "fp8") and tokens >= 1024:
                yield Shape("moe", f"{weights}-fast", tokens, *sizes)
    for sizes in (
        (28672, 4096, 8, 2),
        (1536, 2048, 128, 8),
        (2048, 768, 128, 8),
        (5760, 2880, 32, 4),
        (4096, 7168, 32, 1),
    ):
        for tokens in (16, 512, 4096):
            yield Shape("grouped_gemm", "bf16", tokens, *sizes)


def served_shape(draw: random.Random, weights: str) -> Shape:
    """In the range of served models: large, and often with many experts."""
    tokens = round(2 ** draw.uniform(9 if weights.endswith("-fast") else 4, 13))
    d = 64 * draw.randint(32, 112)
    if draw.random() < 0.3:
        return Shape("gemm", weights, tokens, 64 * draw.randint(32, 192), d)
    h = 32 * round(2 ** draw.uniform(2.5, 6.6))
    experts = draw.choice((32, 64, 128, 128, 256, 512))
    return Shape("moe", weights, tokens, h, d, experts, draw.choice((4, 6, 8, 10)))


def random_shapes(seed: int) -> Iterator[Shape]:
    draw = random.Random(seed)
    while True:
        (operation,) = draw.choices(("gemm", "grouped_gemm", "swiglu", "moe"), (10, 3, 2, 5))
        (weights,) = draw.choices(list(WEIGHTS), list(WEIGHTS.values()))
        tokens = round(2 ** draw.uniform(9 if weights.endswith("-fast") else 0, 13))
        low, high = draw.choices(((4, 8), (2, 9)), (6, 1))[0]
        n, k = (round(2 ** draw.uniform(low, high)) for _ in range(2))
        if draw.random() < 0.4:
            shape = served_shape(draw, weights)
        elif operation in ("gemm", "swiglu"):
            shape = Shape(operation, weights, tokens, 64 * n, 64 * k)
        else:
            experts = draw.choice((8, 16, 32, 64, 128, 256))
            top_k = draw.choice((2, 4, 8) if experts > 16 else (1, 2, 2))
            shape = Shape(operation, weights, tokens, 32 * n, 32 * k, experts, top_k)
        if shape.is_quick():
            yield shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="of random shapes")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--models", action="store_true", help="put those of known models first")
    options = parser.parse_args()
    drawn = random_shapes(options.seed)
    for shape in (
        *(model_shapes() if options.models else ()),
        *(next(drawn) for _ in range(options.count)),
    ):
        print(*shape)


if __name__ == "__main__":
    main()
