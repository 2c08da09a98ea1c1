"""Whether nybl takes a layer, how it runs it, and the line that tells the user."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

import nybl

Precision = Literal["full", "fast"]
Rows = Literal["halves", "alternate", "no gate"]


class Declined(Exception):
    """A layer stays with the engine. The message completes "... layers with"."""


@dataclass(frozen=True)
class Activation:
    kind: str
    rows: Rows = "halves"
    """How gate and up share the engine's first matrix."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `FeedForward`."""


def decline_if(reasons: Mapping[str, object]) -> None:
    """Raises the first reason that holds."""
    for reason, holds in reasons.items():
        if holds:
            raise Declined(reason)


def check_device(dtype: torch.dtype) -> None:
    """Both engines build a model under the default device that it will run on."""
    device = torch.empty(0).device
    backends = [backend for backend in nybl.backends() if backend.name in ("cpu", "hopper")]
    if not any(device in backend.devices for backend in backends):
        hopper = next(backend for backend in backends if backend.name == "hopper")
        raise Declined(f"device {device} (Hopper back end: {hopper.description})")
    if dtype not in (torch.bfloat16, torch.float16):
        raise Declined(f"{dtype} activations")


def chosen_precision(checkpoint_asks_for_fp8: bool = False) -> Precision:
    match os.environ.get("NYBL_PRECISION", ""):
        case "":
            return "fast" if checkpoint_asks_for_fp8 else "full"
        case "full":
            return "full"
        case "fast":
            return "fast"
        case other:
            raise ValueError(f'NYBL_PRECISION: expected "full" or "fast", got {other!r}')


def require_parameters(function: Callable[..., Any], *names: str) -> None:
    """Fails at start-up if an engine's function is not the one that the plug-in was written for."""
    found = tuple(inspect.signature(function).parameters)
    if found[: len(names)] != names:
        raise TypeError(f"{function.__qualname__} takes {found}, not {names}")


def summary(engine: str, layers: Sequence[Any]) -> str:
    """One line on a model's expert layers, from what the plug-in noted on each."""
    precisions, reasons = set(), Counter[str]()
    for layer in layers:
        if experts := getattr(layer.quant_method, "nybl_experts", None):
            precisions.add(f'"{experts.precision}"')
        else:
            method = type(layer.quant_method).__name__
            reasons[getattr(layer, "nybl_declined", f"the format of {method}")] += 1
    line = f"nybl runs {len(layers) - reasons.total()} of {len(layers)} expert layers"
    if precisions:
        line += f", at precision {' and '.join(sorted(precisions))}"
    if reasons:
        kept = ", ".join(f"{count} with {reason}" for reason, count in reasons.items())
        line += f"; {engine} keeps {kept}"
    return line
