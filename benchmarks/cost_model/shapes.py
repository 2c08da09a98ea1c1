"""Prints shapes for nybl_plan_sweep: those of known models, then random ones."""

import argparse
import random
from collections.abc import Iterator
from typing import NamedTuple

MOST_PRODUCTS = 1e12
MOST_WEIGHTS = 1.5e9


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
    for tokens in (2**power for power in range(14)):
        yield Shape("moe", "mxfp4", tokens, 2880, 2880, 32, 4)
        yield Shape("moe", "mxfp4", tokens, 2880, 2880, 128, 4)
        yield Shape("moe", "bf16", tokens, 768, 2048, 128, 8)
    for sizes in (
        (28672, 4096, 8, 2),
        (1536, 2048, 128, 8),
        (2048, 768, 128, 8),
        (5760, 2880, 32, 4),
        (4096, 7168, 32, 1),
    ):
        for tokens in (16, 512, 4096):
            yield Shape("grouped_gemm", "bf16", tokens, *sizes)


def random_shapes(seed: int) -> Iterator[Shape]:
    draw = random.Random(seed)
    while True:
        (operation,) = draw.choices(("gemm", "grouped_gemm", "swiglu", "moe"), (10, 5, 2, 3))
        tokens = round(2 ** draw.uniform(0, 13))
        low, high = draw.choices(((4, 8), (2, 9)), (6, 1))[0]
        n, k = (round(2 ** draw.uniform(low, high)) for _ in range(2))
        if operation in ("gemm", "swiglu"):
            shape = Shape(operation, draw.choice(("bf16", "mxfp4")), tokens, 64 * n, 64 * k)
        else:
            weights = draw.choice(("bf16", "bf16", "mxfp4"))
            experts = draw.choice((8, 16, 32, 64, 128))
            top_k = draw.choice((2, 2, 4, 8) if experts > 16 else (1, 2, 2))
            shape = Shape(operation, weights, tokens, 32 * n, 32 * k, experts, top_k)
        if shape.is_quick():
            yield shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="of random shapes")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    drawn = random_shapes(options.seed)
    for shape in (*model_shapes(), *(next(drawn) for _ in range(options.count))):
        print(*shape)


if __name__ == "__main__":
    main()
