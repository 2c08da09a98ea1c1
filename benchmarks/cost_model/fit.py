"""Fits the cost model's correction to the times from nybl_plan_sweep."""

import argparse
import ctypes
import textwrap
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

CORRECTION = Path(__file__).parents[2] / "src/hopper/plan/correction.inc"
CYCLES_PER_MICROSECOND = 1755
TRAITS, UNITS = 30, 64
CONTESTS_PER_STEP = 64


def read_sweeps(paths: list[Path]) -> np.ndarray:
    tables = [np.genfromtxt(path, delimiter=",", names=True, invalid_raise=False) for path in paths]
    # A sweep that was stopped ends within a shape.
    return np.concatenate([table[table["shape"] < table["shape"][-1]] for table in tables])


class Timings:
    """A row for each contest, which is one product of one shape, and a column for each plan."""

    def __init__(self, table: np.ndarray, library: Path) -> None:
        names = table.dtype.names
        rows = np.stack([table[name] for name in names[: names.index("is_automatic")]], axis=1)
        rows = rows.astype(np.int32)
        model = np.empty((len(rows), 2 + TRAITS))
        predict = ctypes.CDLL(str(library.resolve())).predict
        predict(rows.ctypes, ctypes.c_int64(len(rows)), model.ctypes)

        starts = np.flatnonzero(np.diff(2 * table["shape"] + table["family"], prepend=-1))
        sizes = np.diff(starts, append=len(rows))[:, None]
        columns = np.arange(sizes.max())
        self._rows = torch.tensor(starts[:, None] + np.minimum(columns, sizes - 1))
        self.exists = torch.tensor(columns < sizes)

        def grid(values: np.ndarray) -> Tensor:
            return torch.tensor(np.ascontiguousarray(values))[self._rows].float()

        best = grid(table["us"]).amin(1, keepdim=True)
        self.lost = grid(table["us"]) / best - 1
        self.estimated, self.built_in = (
            grid(model[:, column]) / CYCLES_PER_MICROSECOND / best for column in (0, 1)
        )
        self.is_automatic = (grid(table["is_automatic"]) == 1) & self.exists
        self.is_layer = grid(table["family"] + table["previous_bytes"]) > 0
        self.is_held_out = torch.tensor(table["shape"][starts] % 10 == 9)
        self.traits = torch.tensor(model[:, 2:]).float()

    def corrected(self, network: "Network", contests: Tensor) -> Tensor:
        exists = self.exists[contests]
        factors = network(self.traits[self._rows[contests][exists]])
        return self.estimated[contests] * torch.ones(exists.shape).masked_scatter(exists, factors)

    def loss(self, predicted: Tensor, contests: Tensor) -> Tensor:
        """The time lost by a softened choice, plus the errors in predicting the better plans."""
        lost = self.lost[contests]
        chance = (-predicted / 0.02).masked_fill(~self.is_automatic[contests], -np.inf).softmax(1)
        penalty = lost + 4 * (lost - 0.06).clamp(0, 0.15)  # A few percent go unnoticed.
        weight = (-lost / 0.2).masked_fill(~self.exists[contests], -np.inf).softmax(1)
        error = predicted - lost - 1
        # A layer's time includes its other kernels, so there only differences count.
        ignored = torch.where(self.is_layer[contests], 1, 0.7)
        error = error - ignored * (weight * error).sum(1, keepdim=True)
        squares = torch.nn.functional.huber_loss(error, 0 * error, reduction="none", delta=0.1)
        return (chance * penalty + 40 * weight * squares).sum(1).mean()

    def summary(self, predicted: Tensor, contests: Tensor) -> str:
        chosen = predicted.masked_fill(~self.is_automatic[contests], np.inf).argmin(1, keepdim=True)
        lost = self.lost[contests].gather(1, chosen)
        return (
            f"{(lost <= 0.1).float().mean():.1%} of {len(lost)} within 10% of their best plan, "
            f"{lost.mean():.1%} lost on average and {lost.max():.0%} at most"
        )


class Network(torch.nn.Module):
    """As in correction.cpp, but with its inputs scaled for training."""

    def __init__(self, traits: Tensor) -> None:
        super().__init__()
        self.lowest, self.highest = traits.aminmax(dim=0)
        self.mean, self.scale = traits.mean(0), 1 / traits.std(0).clamp(min=0.01)
        self.hidden, self.output = torch.nn.Linear(TRAITS, UNITS), torch.nn.Linear(UNITS, 1)

    def units(self, traits: Tensor) -> Tensor:
        return self.hidden((traits - self.mean) * self.scale)

    def forward(self, traits: Tensor) -> Tensor:
        return (torch.tanh(self.output(self.units(traits).relu())[:, 0] / 5) / 2).exp()

    def source(self) -> str:
        def numbers(values: Tensor) -> str:
            return ", ".join(f"{value:.4g}" for value in values.flatten().tolist())

        ranges = torch.stack([self.lowest, self.highest], dim=1)
        inputs = zip(ranges, (self.hidden.weight * self.scale).T, strict=True)
        parts = [
            "// Written by benchmarks/cost_model/fit.py.",
            "{{{",
            *(f"{{{numbers(limits)}, {{{numbers(weights)}}}}}," for limits, weights in inputs),
            "}},",
            f"{{{numbers(self.units(self.lowest))}}},",
            f"{{{numbers(self.output.weight / 5)}}},",
            f"{numbers(self.output.bias / 5)}}}",
        ]
        return "".join(textwrap.fill(part, 100, break_on_hyphens=False) + "\n" for part in parts)


def fit(timings: Timings, contests: Tensor, steps: int) -> Network:
    torch.manual_seed(0)
    network = Network(timings.traits)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for _ in range(steps):
        batch = contests[torch.randint(len(contests), (CONTESTS_PER_STEP,))]
        optimizer.zero_grad()
        timings.loss(timings.corrected(network, batch), batch).backward()
        optimizer.step()
        schedule.step()
    return network.requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="libnybl_predict.so")
    parser.add_argument("sweeps", type=Path, nargs="+", help="CSV files")
    parser.add_argument("--steps", type=int, default=20000, help="0 only judges the library")
    parser.add_argument("--out", type=Path, default=CORRECTION)
    options = parser.parse_args()

    timings = Timings(read_sweeps(options.sweeps), options.library)
    every = torch.arange(len(timings.lost))
    print("Without a correction:", timings.summary(timings.estimated, every))
    print("With the library's:  ", timings.summary(timings.built_in, every))
    if options.steps == 0:
        return
    seen, unseen = every[~timings.is_held_out], every[timings.is_held_out]
    network = fit(timings, seen, options.steps)
    print("Fitted:              ", timings.summary(timings.corrected(network, seen), seen))
    print("Held out:            ", timings.summary(timings.corrected(network, unseen), unseen))
    options.out.write_text(network.source(), encoding="utf-8")


if __name__ == "__main__":
    main()
