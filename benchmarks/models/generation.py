"""Times transformers' own `generate`, step by step."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

Clock = Callable[[], float]


class _Stopwatch:
    """A streamer. `generate` hands it the prompt, then each token once that is on the host."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(self.clock())

    def end(self) -> None:
        pass


def tokens_per_second(
    model: torch.nn.Module, prompt: Tensor, steps: int, clock: Clock = time.perf_counter
) -> tuple[float, float]:
    """Prefill, by the time to the first token, and decode, by the median of the other steps."""
    stopwatch = _Stopwatch(clock)
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=steps + 1,
        min_new_tokens=steps + 1,
        do_sample=False,
        streamer=stopwatch,
    )
    prefill, *decode = (later - earlier for earlier, later in pairwise(stopwatch.times))
    return prompt.numel() / prefill, len(prompt) / statistics.median(decode)


def medians(runs: list[tuple[float, ...]]) -> list[float]:
    return [statistics.median(column) for column in zip(*runs, strict=True)]
