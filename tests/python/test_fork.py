"""A child forked after torch ran on its threads can use nybl, whenever nybl was imported."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, torch
{before}
torch.set_num_threads(2)
x, w = torch.ones(2, 64), torch.ones(4096, 64)
w.add_(1)  # Large enough to start OpenMP's threads.
if os.fork() == 0:
    signal.alarm(120)
    import nybl
    os._exit(0 if nybl.gemm(x, w)[1].tolist() == [128] * 4096 else 1)
raise SystemExit(os.wait()[1] != 0)
"""


@pytest.mark.parametrize("before", ["import nybl", ""], ids=["imported before", "imported after"])
def test_a_forked_child_runs(before):
    if not before and "gVisor" in subprocess.getoutput("dmesg"):
        pytest.skip("gVisor does not tell a process that it was forked")
    subprocess.run([sys.executable, "-c", PROGRAM.format(before=before)], check=True)
