"""The Hopper benchmark, at tiny sizes on the CPU."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cases
import measure
import report
from workloads import Bench

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "hopper"


def test_dry_run(tmp_path):
    groups = ["layers", "swiglu", "gemm", "grouped", "sweep", "host", "pack", "inputs"]
    options = ["--match", "³|=16$|=32$|T=4096", "--rivals", "cublas", "grouped_mm", "gemm_list"]
    command = [
        sys.executable,
        BENCHMARK,
        "--dry-run",
        "--out",
        tmp_path,
        *options,
        "--groups",
        *groups,
    ]
    subprocess.run(command, check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert {case["group"] for case in results["cases"]} == set(groups)
    table = (tmp_path / "results.md").read_text()
    assert table == report.markdown(results)
    assert "did not run" not in table
    assert (tmp_path / "layers.png").stat().st_size > 0


def test_wrong_results_are_reported():
    case = cases.gemm_case("own", "mxfp4", 128, 64, 64)
    work = case.build(Bench("cpu", shrink=64))
    assert not measure.compare_configs(work, "split_k=2")["failed"]
    wrong = replace(work, call=lambda copy, config=None: 1.01 * work.call(copy, config=config))
    assert "wrong result" in measure.measure(case, wrong, [])["failed"]
    assert measure.compare_configs(wrong, "split_k=2")["failed"]
