"""Sets two engines' results side by side."""

import statistics
from itertools import takewhile
from typing import Any


def agreement(stock: list[Any], ours: list[Any]) -> str:
    """Compares each pair of continuations up to the first token on which they part."""
    differences = [
        abs(theirs[1] - mine[1])
        for texts in zip(stock, ours, strict=True)
        for theirs, mine in takewhile(lambda p: p[0][0] == p[1][0], zip(*texts, strict=True))
    ]
    line = f"{len(differences)} of {sum(map(len, stock))} tokens are the same"
    if differences:
        mean, most = statistics.mean(differences), max(differences)
        line += f"; their log-probabilities differ by {mean:.4f} on average, {most:.4f} at most"
    return line


def table(stock: dict[str, Any], ours: dict[str, Any]) -> str:
    lines = [f"| ms | {stock['kernels']} | {ours['kernels']} | Ratio |", "|---|---|---|---|"]
    for case, theirs in stock["milliseconds"].items():
        mine = ours["milliseconds"][case]
        lines.append(f"| {case} | {theirs:.2f} | {mine:.2f} | {theirs / mine:.2f}× |")
    return "\n".join(lines)
