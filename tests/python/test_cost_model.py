"""The tools that fit Hopper's cost model, on made-up timings."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / "benchmarks" / "cost_model"
BUILD = Path(os.environ.get("NYBL_BUILD", ROOT / "build"))
LIBRARY = BUILD / "benchmarks" / "cost_model" / "libnybl_predict.so"
HEADER = (
    "shape,kind,family,tokens,features,k_blocks,groups,sm_count,is_ragged,previous_bytes,tile,"
    "cluster_m,cluster_n,blocks_per_sm,leaves_room,splits,step,in_cluster,stream_k_splits,"
    "stream_k_tiles,stream_k_cost,is_automatic,calls,us"
)
TILE_128_BY_128 = 12


def output_of(tool, *arguments):
    command = [sys.executable, TOOLS / tool, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_a_seed_decides_the_random_shapes():
    first, again, other = (output_of("shapes.py", 50, "--seed", seed) for seed in (1, 1, 2))
    assert first == again
    assert not set(first.splitlines()[-50:]) & set(other.splitlines())
    assert all(re.fullmatch(r"\w+ \w+( \d+){5}", line) for line in first.splitlines())


@pytest.mark.skipif(not LIBRARY.exists(), reason="needs a build with nvcc and the benchmarks")
def test_the_fit_learns_what_the_estimate_misses(tmp_path):
    # The estimate favours a cluster for these shapes, and this card does not.
    draw = random.Random(0)
    lines = [HEADER]
    for shape in range(101):
        k_blocks = draw.randint(16, 24)
        for cluster_n, us in ((1, 0.4 * k_blocks), (2, 0.5 * k_blocks)):
            work = f"{shape},0,0,1024,2048,{k_blocks},1,132,0,0"
            lines.append(f"{work},{TILE_128_BY_128},1,{cluster_n},1,0,1,4,0,1,0,0,1,16,{us}")
    sweep, fitted = tmp_path / "sweep.csv", tmp_path / "correction.inc"
    sweep.write_text("\n".join(lines))

    report = output_of("fit.py", LIBRARY, sweep, "--steps", 300, "--out", fitted)
    assert re.search(r"Without a correction: +0\.0% of 100 ", report)
    assert re.search(r"Held out: +100\.0% of 10 ", report)

    def outline(path):
        return re.sub(r"-?\d[\d.]*(e[-+]\d+)?", "0", "".join(path.read_text().split()))

    assert outline(fitted) == outline(ROOT / "src/hopper/plan/correction.inc")
