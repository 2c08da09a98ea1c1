"""The tools that measure Hopper's cost model."""

import lzma
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / "benchmarks" / "cost_model"
BUILD = Path(os.environ.get("NYBL_BUILD", ROOT / "build"))
SCORE = BUILD / "benchmarks" / "cost_model" / "nybl_plan_score"


def output_of(tool, *arguments):
    command = [sys.executable, TOOLS / tool, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_a_seed_decides_the_random_shapes():
    first, again, other = (output_of("shapes.py", 50, "--seed", seed) for seed in (1, 1, 2))
    assert first == again
    assert not set(first.splitlines()[-50:]) & set(other.splitlines())
    assert all(re.fullmatch(r"\w+ [\w-]+( \d+){5}", line) for line in first.splitlines())


def shares_near_the_best(sweep):
    report = subprocess.run([SCORE], input=sweep, check=True, capture_output=True, text=True)
    found = re.findall(r"(\w+): \d+ products, ([\d.]+)%", report.stdout)
    return {weights: float(share) for weights, share in found}


@pytest.mark.skipif(not SCORE.exists(), reason="needs a build with nvcc and the benchmarks")
def test_the_planner_is_near_the_best_plan_on_shapes_it_was_not_calibrated_on():
    header, *rows = lzma.decompress((TOOLS / "test.csv.xz").read_bytes()).decode().splitlines()
    shares = shares_near_the_best("\n".join([header, *rows]))
    assert {"bf16", "mxfp4", "fp8", "nvfp4", "int4"} <= set(shares)
    assert min(shares.values()) >= 92

    cells = (row.rpartition(",") for row in rows)
    inverted = [f"{plan},{1 / float(us)}" for plan, _, us in cells]
    assert shares_near_the_best("\n".join([header, *inverted]))["all"] < 60
