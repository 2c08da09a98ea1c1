"""Times transformers' own `generate`, step by step."""

import statistics
import time
from itertools import pairwise

import torch
from torch import Tensor


class _Clock:
    """A streamer. `generate` hands it the prompt, then each token once that is on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def tokens_per_second(model: torch.nn.Module, prompt: Tensor, steps: int) -> tuple[float, float]:
    """Prefill, by the time to the first token, and decode, by the median of the other steps."""
    clock = _Clock()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=steps + 1,
        min_new_tokens=steps + 1,
        do_sample=False,
        streamer=clock,
    )
    prefill, *decode = (later - earlier for earlier, later in pairwise(clock.times))
    return prompt.numel() / prefill, len(prompt) / statistics.median(decode)


def medians(runs: list[tuple[float, ...]]) -> list[float]:
    return [statistics.median(column) for column in zip(*runs, strict=True)]
