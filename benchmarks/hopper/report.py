"""The progress lines and Markdown tables, made from the results' JSON alone."""

import statistics

import rivals

DEFAULT_CONFIG_SLACK = 1.1


def _speed_up(case: dict, rival: str | None) -> float | None:
    rival_us = case.get("rivals", {}).get(rival, {}).get("us")
    return rival_us and rival_us / case["us"]


def _rivals(case: dict) -> str:
    return "; ".join(
        f"{rivals.NAMES[name]} {entry['us']:,.1f} ({_speed_up(case, name):.2f}×)"
        if "us" in entry
        else f"{rivals.NAMES[name]} did not run"
        for name, entry in case["rivals"].items()
    )


def _rate(case: dict) -> str:
    tflops, gigabytes = case["flops"] / case["us"] / 1e6, case["bytes"] / case["us"] / 1e3
    return f"{tflops:,.0f} TFLOP/s" if tflops > 300 else f"{gigabytes:,.0f} GB/s"


def _cells(case: dict) -> list[str]:
    if "us" not in case:
        return [case["group"], case["name"], "failed", "", "", ""]
    time = f"{case['us']:,.1f}" + (" WRONG" if "failed" in case else "")
    share = f"{case['limit_us'] / case['us']:.0%}"
    return [case["group"], case["name"], time, _rate(case), share, _rivals(case)]


def failures(case: dict) -> list[str]:
    """nybl's own, which make the run fail."""
    found = [case["failed"]] if "failed" in case else []
    if "failed" in (as_list := case.get("rivals", {}).get("gemm_list", {})):
        found.append(f"gemm_list: {as_list['failed']}")
    return found + [f"{k}: {v}" for k, v in case.get("configs", {}).get("failed", {}).items()]


def progress(case: dict) -> str:
    if "figures" in case:
        return "\n".join(f"{f['name']}: {f['value']:.3g} {f['unit']}" for f in case["figures"])
    group, name, time, *rest = _cells(case)
    lines = [f"{group:8}{name:56}{time:>9} µs  " + " | ".join(cell for cell in rest if cell)]
    lines += [f"        FAILED {failure}" for failure in failures(case)[:3]]
    rival_entries = case.get("rivals", {}).items()
    lines += [f"        {k}: {v['failed']}" for k, v in rival_entries if "failed" in v]
    if configs := case.get("configs"):
        rank = f"{configs['default_rank']} of {len(configs['all'])}"
        lines.append(f"        {configs['default_us']:9.1f} default, rank {rank}")
        shown = list(configs["best"].items())[: 1 if group == "random" else None]
        lines += [f"        {us:9.1f} {config}" for config, us in shown]
    return "\n".join(lines)


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    if not rows:
        return []
    return ["| " + " | ".join(cells) + " |" for cells in (header, ["---"] * len(header), *rows)] + [
        ""
    ]


def _slowdown(case: dict) -> float:
    configs = case["configs"]
    return configs["default_us"] / min([configs["default_us"], *configs["best"].values()])


def _tenfold_growth(sweep: list[dict]) -> list[str]:
    """Time may grow as the tokens do, and tenfold for anything up to ten times the tokens."""
    pairs = [(a, b) for a in sweep for b in sweep if a["tokens"] < b["tokens"] <= 10 * a["tokens"]]
    if not pairs:
        return []
    time = max(b["us"] / a["us"] for a, b in pairs)
    spaces = [b["workspace_bytes"] / max(a["workspace_bytes"], 1) for a, b in pairs]
    return [
        f"With up to ten times the tokens, time grows at most {time:.1f}×, and workspace "
        f"{max(spaces):.1f}×; the largest workspace is "
        f"{max(case['workspace_bytes'] for case in sweep) / 2**20:.1f} MiB."
    ]


def timed(results: dict, group: str) -> list[dict]:
    return [case for case in results["cases"] if case["group"] == group and "us" in case]


def summary(results: dict) -> list[str]:
    lines = []
    if ratios := [r for case in timed(results, "grouped") if (r := _speed_up(case, "grouped_mm"))]:
        mean = statistics.geometric_mean(ratios)
        lines.append(f"Grouped GEMM, geometric mean of {len(ratios)} cases: {mean:.2f}×.")
    if slowdowns := [_slowdown(case) for case in timed(results, "random") if "configs" in case]:
        near = sum(slowdown <= DEFAULT_CONFIG_SLACK for slowdown in slowdowns)
        lines.append(
            f"The default is within 10% of the best Config on {near} of {len(slowdowns)} random "
            f"shapes; at worst it takes {max(slowdowns):.2f}× as long."
        )
    return lines + _tenfold_growth(timed(results, "sweep"))


def markdown(results: dict) -> str:
    cases = [case for case in results["cases"] if "figures" not in case]
    figures = [figure for case in results["cases"] for figure in case.get("figures", [])]
    header = ["Group", "Work", "µs", "Rate", "Share of limit", "Rivals, µs (ratio)"]
    lines = [", ".join(results["machine"]), ""]
    lines += _table(header, [_cells(c) for c in cases if c["group"] not in ("sweep", "random")])
    lines += _table(header[1:], [_cells(c)[1:] for c in cases if c["group"] == "sweep"])
    lines += _table(
        ["Work", "Default, µs", "Over the best", "Best Config"],
        [
            [c["name"], f"{c['configs']['default_us']:,.1f}", f"{_slowdown(c):.2f}×", best]
            for c in cases
            for best in list(c.get("configs", {}).get("best", ()))[:1]
        ],
    )
    lines += _table(
        ["Figure", "Measured"], [[f["name"], f"{f['value']:.3g} {f['unit']}"] for f in figures]
    )
    notes = summary(results)
    notes += [f"{case['name']}: {failure}" for case in cases for failure in failures(case)]
    notes += sorted(
        {
            f"{rivals.NAMES[name]} did not run: {entry['failed']}"
            for case in cases
            for name, entry in case.get("rivals", {}).items()
            if "failed" in entry
        }
    )
    return "\n".join(lines + [f"- {note}" for note in notes]) + "\n"
