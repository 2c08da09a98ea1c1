"""Times torch's `linear` once for each line read. nybl_cpu_benchmark starts this."""

import functools
import os
import struct
import sys
import time

# Idle OpenMP threads spin for a while, and would take cores from the other process.
SETTLE_SECONDS = 0.08
# Threads that have slept take a while to find a core each.
WARM_UP_SECONDS = 0.05


def main() -> None:
    # Under OMP_PROC_BIND this process inherits one core, which torch would notice on import.
    parent_threads = map(int, os.listdir(f"/proc/{os.getppid()}/task"))
    os.sched_setaffinity(0, {core for id_ in parent_threads for core in os.sched_getaffinity(id_)})
    import torch

    torch.set_num_threads(int(sys.argv[1]))

    @functools.lru_cache(maxsize=2)
    def weights(dtype: torch.dtype, n: int, k: int, cycled_bytes: int) -> list[torch.Tensor]:
        w = torch.randn(n, k, dtype=dtype)
        return [w.clone() for _ in range(cycled_bytes // w.nbytes + 1)]

    for line in sys.stdin:
        name, *numbers = line.split()
        m, n, k, cycled_bytes, least_calls = map(int, numbers)
        x = torch.randn(m, k, dtype=getattr(torch, name))
        copies = weights(x.dtype, n, k, cycled_bytes)
        calls = [copies[i % len(copies)] for i in range(max(len(copies), least_calls))]
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        while time.perf_counter() - start < WARM_UP_SECONDS:
            for w in calls:
                torch.nn.functional.linear(x, w)
        start = time.perf_counter()
        for w in calls:
            torch.nn.functional.linear(x, w)
        seconds = (time.perf_counter() - start) / len(calls)
        time.sleep(SETTLE_SECONDS)
        sys.stdout.buffer.write(struct.pack("d", seconds))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
