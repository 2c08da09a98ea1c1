"""Measures nybl beside its rivals on a Hopper GPU, and checks every result against float64.

Writes results.json, results.md and, with the layers, layers.png.
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cases
import measure
import plot
import report
import rivals
import torch
import unusual_inputs
from workloads import Bench

import nybl

FIGURES = {
    "host": measure.host_time,
    "pack": measure.packing_memory,
    "inputs": unusual_inputs.figures,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python benchmarks/hopper", description=__doc__)
    add = parser.add_argument
    add(
        "--groups",
        nargs="+",
        help="layers, swiglu, gemm, grouped, sweep, host, pack, inputs, random (default: all)",
    )
    add("--match", default="", metavar="REGEX", help="only the cases whose names match")
    add(
        "--gemm",
        nargs=4,
        action="append",
        default=[],
        metavar=("TYPES", "M", "N", "K"),
        help=f"a shape of your own; TYPES is one of {', '.join(cases.GEMM_TYPES)}",
    )
    add("--real", type=Path, metavar="FILE", help="also time what real_layer.py saved")
    add("--seed", type=int, default=0, help="of the random group's shapes")
    add("--rivals", nargs="+", choices=rivals.NAMES, default=list(rivals.NAMES))
    add("--no-rivals", dest="rivals", action="store_const", const=[])
    add(
        "--configs",
        nargs="?",
        const="",
        metavar="REGEX",
        help="also time every Config, or those that match, as in 'tile_n=128 .*split_k=1'",
    )
    add("--once", action="store_true", help="one eager call of each case, for a profiler")
    add("--out", type=Path, default=Path("build/hopper"), help="the folder for the results")
    add("--resume", action="store_true", help="keep the cases that the folder's results have")
    add("--report", nargs="+", type=Path, metavar="JSON", help="only merge and report these runs")
    add("--dry-run", action="store_true", help="tiny sizes on the CPU, to test the benchmark")
    options = parser.parse_args()

    groups = [*(case.group for case in cases.all_cases()), *FIGURES]
    if options.groups is None:
        options.groups = [] if options.gemm else groups
    for wanted in options.groups:
        if wanted not in groups:
            parser.error(f"there is no group {wanted}")
    for types, *sizes in options.gemm:
        if types not in cases.GEMM_TYPES or not all(size.isdigit() for size in sizes):
            parser.error(f"--gemm takes one of {', '.join(cases.GEMM_TYPES)}, then three sizes")
    if not (options.report or options.dry_run or torch.cuda.is_available()):
        parser.error("no GPU was found")
    return options


def run_case(case: cases.Case, bench: Bench, options: argparse.Namespace, record: dict) -> None:
    work = case.build(bench)
    if options.once:
        record["figures"] = []
        if (error := work.error_of(work.call(0))) > work.tolerance:
            raise ArithmeticError(f"wrong result: error {error:.2e}")
        return
    record["tokens"] = case.tokens
    record.update(measure.measure(case, work, options.rivals))
    if options.configs is not None or case.group == "random":
        record["configs"] = measure.compare_configs(work, options.configs or "")


def run_figures(group: str, bench: Bench, record: dict) -> None:
    record["figures"] = FIGURES[group](bench)


def chosen_jobs(options: argparse.Namespace) -> dict[tuple[str, str], Callable[[dict], None]]:
    bench = Bench("cpu", shrink=64) if options.dry_run else Bench()
    chosen = [c for c in cases.all_cases(options.seed) if c.group in options.groups]
    chosen = [c for c in chosen if re.search(options.match, c.name)]
    chosen += [cases.gemm_case("own", types, *map(int, sizes)) for types, *sizes in options.gemm]
    chosen += [cases.real_case(options.real)] if options.real else []
    # Small cases go first: straight after large ones they run up to 25% slower.
    chosen.sort(key=lambda case: case.tokens > 256)
    jobs = {(case.group, case.name): partial(run_case, case, bench, options) for case in chosen}
    for group in FIGURES:
        if group in options.groups:
            jobs[group, group] = partial(run_figures, group, bench)
    return jobs


def save(results: dict, path: Path) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(results, indent=1, ensure_ascii=False), encoding="utf-8")
    draft.replace(path)


def load(paths: list[Path]) -> dict:
    """A later run's case replaces an earlier one's."""
    runs = [json.loads(path.read_text(encoding="utf-8")) for path in paths]
    if any(run["machine"][0] != runs[0]["machine"][0] for run in runs):
        sys.exit("these runs are from different kinds of card")
    merged = {(case["group"], case["name"]): case for run in runs for case in run["cases"]}
    return {"machine": runs[-1]["machine"], "cases": list(merged.values())}


def tidy_gpu() -> None:
    try:
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > 30e9:  # Memory cannot be reclaimed during a capture.
            torch.cuda.empty_cache()
    except RuntimeError:
        print("The GPU faulted; a new process goes on with the next case.", flush=True)
        os.execv(sys.executable, [sys.executable, *sys.argv, "--resume"])


def run(options: argparse.Namespace) -> dict:
    path = options.out / "results.json"
    card = "a CPU (dry run)" if options.dry_run else torch.cuda.get_device_name()
    results = {"machine": [card, f"nybl {nybl.__version__}", f"torch {torch.__version__}"]}
    results["cases"] = load([path])["cases"] if options.resume and path.exists() else []
    done = {(case["group"], case["name"]) for case in results["cases"]}
    if not options.dry_run:
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    for (group, name), job in chosen_jobs(options).items():
        if (group, name) in done:
            continue
        record = {"group": group, "name": name}
        try:
            job(record)
        except Exception as failure:  # One case must not cost the others.
            record.pop("figures", None)
            record["failed"] = measure.describe_failure(failure)
        results["cases"].append(record)
        save(results, path)
        print(report.progress(record) or f"{group:7}{name}", flush=True)
        if not options.dry_run:
            tidy_gpu()
    return results


def main() -> int:
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    results = load(options.report) if options.report else run(options)
    save(results, options.out / "results.json")
    (options.out / "results.md").write_text(report.markdown(results), encoding="utf-8")
    plot.layers(results, options.out / "layers.png")
    print(*report.summary(results), f"Results are in {options.out}", sep="\n")
    return int(any(report.failures(case) for case in results["cases"]))


if __name__ == "__main__":
    sys.exit(main())
