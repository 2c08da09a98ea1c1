"""Times CUDA graphs against each other. The card's speed drifts, so they take turns."""

import math
import random
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

REPLAYS = 21


class Graph:
    """A run of calls that cycles through the copies of the weights. A CPU simply repeats them."""

    def __init__(
        self, call: Callable[[int], Tensor], copies: int, least_calls: int, pool: object = None
    ) -> None:
        self.calls = copies * math.ceil(least_calls / copies)
        self._call, self._copies = call, copies
        self._result = call(0)  # Rivals compile and allocate in their first call.
        self.on_gpu = self._result.is_cuda
        self.pool = None
        if self.on_gpu:
            # torch.cuda.graph would empty the allocator's cache, which outlasts the timing.
            self._graph = torch.cuda.CUDAGraph()
            self._graph.capture_begin(pool)
            try:
                self._run()
            finally:
                self._graph.capture_end()
            self.pool = self._graph.pool()

    def _run(self) -> None:
        # Backwards, so that the result that is kept and checked is that of copy 0.
        for index in reversed(range(self.calls)):
            self._result = None
            self._result = self._call(index % self._copies)

    def replay(self) -> None:
        if self.on_gpu:
            self._graph.replay()
        else:
            self._run()

    def fresh_result(self) -> Tensor:
        self._result.fill_(math.nan)
        self.replay()
        return self._result


class _HostClock:
    def record(self) -> None:
        self.seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "_HostClock") -> float:
        return 1e3 * (later.seconds - self.seconds)


def microseconds_per_call(graphs: list[Graph], replays: int = REPLAYS) -> list[float]:
    on_gpu = graphs[0].on_gpu
    # At the power limit a graph's time depends on the one before it, by as much as 8%.
    shuffler = random.Random(0)
    rounds = range(replays if on_gpu else 1)
    turns = [graph for _ in rounds for graph in shuffler.sample(graphs, len(graphs))]
    marks = [
        torch.cuda.Event(enable_timing=True) if on_gpu else _HostClock()
        for _ in range(len(turns) + 1)
    ]
    graphs[-1].replay()  # Keeps the card busy while the first timed replay is queued.
    marks[0].record()
    for graph, mark in zip(turns, marks[1:], strict=True):
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    times = {graph: [] for graph in graphs}
    for graph, start, end in zip(turns, marks, marks[1:], strict=False):
        times[graph].append(1e3 * start.elapsed_time(end) / graph.calls)
    return [statistics.median(times[graph]) for graph in graphs]
