"""Times torch's FP32 product once for each byte read. nybl_cpu_benchmark starts this."""

import os
import struct
import sys
import time

# Idle OpenMP threads spin for a while, and would take cores from the other process.
SETTLE_SECONDS = 0.03


def main() -> None:
    # Under OMP_PROC_BIND this process inherits one core, which torch would notice on import.
    parent_threads = map(int, os.listdir(f"/proc/{os.getppid()}/task"))
    os.sched_setaffinity(0, {core for id_ in parent_threads for core in os.sched_getaffinity(id_)})
    import torch

    m, n, k, threads = map(int, sys.argv[1:])
    torch.set_num_threads(threads)
    x, w, out = torch.randn(m, k), torch.randn(n, k), torch.empty(m, n)
    while sys.stdin.buffer.read(1):
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        torch.mm(x, w.T, out=out)
        seconds = time.perf_counter() - start
        time.sleep(SETTLE_SECONDS)
        sys.stdout.buffer.write(struct.pack("d", seconds))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
