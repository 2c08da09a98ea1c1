"""The picture of whole expert layers, made from the results' JSON alone."""

import math
import re
from collections import defaultdict
from pathlib import Path

import report
import rivals

COLUMNS = 4


def _by_model(results: dict) -> dict[str, list[dict]]:
    models = defaultdict(list)
    for case in sorted(report.timed(results, "layers"), key=lambda case: case["tokens"]):
        if ", fast," not in case["name"] and not re.search("NVFP4|INT4|biases", case["name"]):
            models[case["name"].rpartition(", T=")[0]].append(case)
    return models


def _best_rival(case: dict) -> tuple[float, str] | None:
    ran = [(entry["us"], name) for name, entry in case["rivals"].items() if "us" in entry]
    return min(ran, default=None)


def layers(results: dict, path: Path) -> None:
    """For each model, the share of the card's limit that nybl and the best rival reach."""
    models = _by_model(results)
    if not models:
        return
    from matplotlib.figure import Figure

    rows = math.ceil(len(models) / COLUMNS)
    figure = Figure(figsize=(12, 0.4 + 2.7 * rows), layout="constrained")
    figure.suptitle(f"Expert layers at default precision, {results['machine'][0]}")
    for index, (model, cases) in enumerate(models.items()):
        axes = figure.add_subplot(rows, COLUMNS, index + 1, xscale="log", ylim=(0, 105))
        axes.axhline(100, color="0.4", linestyle="--", linewidth=1)
        ours = [100 * case["limit_us"] / case["us"] for case in cases]
        axes.plot([case["tokens"] for case in cases], ours, "o-", label="nybl")
        if best := [(case, rival) for case in cases if (rival := _best_rival(case))]:
            names = " or ".join(sorted({rivals.NAMES[name] for _, (_, name) in best}))
            theirs = [100 * case["limit_us"] / us for case, (us, _) in best]
            axes.plot([case["tokens"] for case, _ in best], theirs, ".-", label=names)
        axes.set(xlabel="Tokens", ylabel="" if index % COLUMNS else "% of the card's limit")
        axes.set_title(model, fontsize=10)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower center", fontsize=8)
    figure.savefig(path, dpi=100)
