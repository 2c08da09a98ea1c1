"""Swaps a model's feed-forward layers for nybl's."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from nybl import _formats
from nybl._C import Error
from nybl._config import Precision
from nybl._errors import bad_argument
from nybl._feed_forward import moe, swiglu
from nybl._layers import Layer, check_precision
from nybl._operands import FeedForward, Quantized
from nybl.integrations.transformers._calibration import Batch, Call, calibrate, record
from nybl.integrations.transformers._device_map import hand_over, read_weight
from nybl.integrations.transformers._layout import MATRICES
from nybl.integrations.transformers._recognize import Recipe, find_layers, is_known, recognize
from nybl.integrations.transformers._schemes import BITS, Format, round_to
from nybl.integrations.transformers._surroundings import check_replaceable, sizes_of, tied_to_others


@dataclass
class Report:
    """What `accelerate` did, by the modules' names."""

    swapped: list[str] = field(default_factory=list)
    left_alone: dict[str, str] = field(default_factory=dict)
    """The reason for each."""
    uncalibrated: dict[str, list[int]] = field(default_factory=dict)
    """Experts that saw too few tokens in calibration. A dense block counts as expert 0."""

    def __str__(self) -> str:
        lines = [f"nybl swapped {len(self.swapped)} layers and left {len(self.left_alone)} alone"]
        for reason in dict.fromkeys(self.left_alone.values()):
            first, *others = (name for name, why in self.left_alone.items() if why == reason)
            lines.append(f"  {first}{f' and {len(others)} more' if others else ''}: {reason}")
        if count := sum(map(len, self.uncalibrated.values())):
            lines.append(
                f"  {count} experts or blocks saw too few tokens, and were rounded plainly"
            )
        return "\n".join(lines)


def _try(ffn: FeedForward, dtype: torch.dtype) -> None:
    """Raises now, while the original is still in place, if this device or type is unsupported."""
    x = torch.zeros(1, ffn.down.shape[-2], dtype=dtype, device=ffn.down.device)
    if len(ffn.down.shape) == 2:
        swiglu(x, ffn)
    else:
        moe(x, ffn, x.new_zeros((1, 1), dtype=torch.int32), x.new_ones(1, 1))


class Swapper:
    """Decides about every layer first, and then replaces them one at a time.

    It keeps names and ids, since a reference to a module would keep its weights alive.
    """

    def __init__(
        self,
        operation: str,
        quantize: Format | None,
        skip: Iterable[str],
        precision: Precision,
        calibration: Iterable[Batch] | None = None,
    ) -> None:
        if quantize not in (None, *BITS):
            raise bad_argument(operation, "quantize", f"one of {[None, *BITS]}", repr(quantize))
        if calibration is not None and quantize is None:
            raise bad_argument(operation, "quantize", "a format to calibrate for", "None")
        check_precision(operation, precision)
        self.operation, self.quantize, self.precision = operation, quantize, precision
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.calibration = calibration
        self.quantized: dict[str, dict[str, Quantized]] = {}
        """For a layer, the gate, up and down to take in place of its own."""
        self.refused: dict[str, str] = {}
        """Layers to leave alone, with the reason."""
        self._calls: dict[int, list[Call]] = {}
        self._uncalibrated: dict[str, list[int]] = {}
        self._layers: dict[int, Layer] = {}
        self._matrices: WeakValueDictionary[object, _formats.Packed] = WeakValueDictionary()

    def _skipped(self, names: list[str]) -> set[str]:
        skipped: set[str] = set()
        for pattern in self.skip:
            matches = {name for name in names if fnmatchcase(f"{name}.", f"{pattern}.*")}
            if not matches:
                expected = f"names of feed-forward layers or of what holds them, as in {names[:1]}"
                raise bad_argument(self.operation, "skip", expected, repr(pattern))
            skipped |= matches
        return skipped

    def plan(self, model: nn.Module) -> dict[str, Recipe | str]:
        """Each feed-forward layer's recipe, or the reason to leave it alone."""
        names = find_layers(model)
        skipped = self._skipped(names)
        plan: dict[str, Recipe | str] = dict.fromkeys(names, "it is named in `skip`")
        for name in (name for name in names if name not in skipped):
            try:
                plan[name] = recognize(model.get_submodule(name))
                check_replaceable(model, name)
            except Error as reason:
                plan[name] = str(reason)
        recognized = [name for name in names if isinstance(plan[name], Recipe)]
        for name, other in tied_to_others(model, recognized).items():
            plan[name] = f"its weights are tied to {other}, which stays"
        return plan

    def _round(self, ffn: FeedForward, module: nn.Module, name: str) -> dict[str, Any]:
        if name in self.quantized or not self.quantize:
            return self.quantized.get(name, {})
        floats = {role: matrix for role in MATRICES if (matrix := getattr(ffn, role)) is not None}
        rounded = round_to(self.quantize, floats)
        if (calls := self._calls.pop(id(module), None)) is not None:
            with torch.autocast(ffn.down.device.type, enabled=False):
                if experts := calibrate(ffn, rounded, calls):
                    self._uncalibrated[name] = experts
        return rounded

    def _pack(self, module: nn.Module, name: str, recipe: Recipe) -> FeedForward:
        layout = recipe.layout
        ffn = recipe.feed_forward({key: read_weight(module, key) for key in layout.names})
        ffn = replace(ffn, **self._round(ffn, module, name))
        packed: dict[str, Any] = {}
        for role, index in (("gate", 0), ("up", -2), ("down", -1)):
            if (matrix := getattr(ffn, role)) is None:
                continue
            source = (id(module.get_parameter(layout.matrices[index])), role, layout)
            matrix = self._matrices.get(source, matrix)  # Tied parameters are packed once.
            packed[role] = self._matrices[source] = _formats.pack(matrix)
        return replace(ffn, **packed)

    def _replacement(self, module: nn.Module, name: str, recipe: Recipe) -> Layer:
        layer = recipe.layer(self._pack(module, name, recipe), self.precision)
        _try(layer.ffn, next(module.parameters()).dtype)
        layer.layout, layer.argument_names = recipe.layout, recipe.argument_names
        vars(layer).update({k: v for k, v in sizes_of(module).items() if not hasattr(layer, k)})
        hand_over(module, layer)
        return layer.train(module.training)

    @torch.no_grad()
    def swap(self, model: nn.Module, progress: bool) -> Report:
        from tqdm.auto import tqdm

        plan, report = self.plan(model) | self.refused, Report()
        if self.calibration is not None:
            recipes = {name: each for name, each in plan.items() if isinstance(each, Recipe)}
            self._calls = record(self.operation, model, recipes, self.calibration)
        ids = {name: id(model.get_submodule(name)) for name in plan}
        bar = tqdm(plan.items(), desc="nybl", unit="layer", disable=not progress)
        for name, recipe in bar:
            try:
                if isinstance(recipe, str):
                    raise Error(recipe)
                if ids[name] not in self._layers:  # A block may have several names.
                    layer = self._replacement(model.get_submodule(name), name, recipe)
                    self._layers[ids[name]] = layer
            except Error as reason:
                report.left_alone[name] = str(reason)
            else:
                parent, _, child = name.rpartition(".")
                setattr(model.get_submodule(parent), child, self._layers[ids[name]])
                report.swapped.append(name)
                self.quantized.pop(name, None)
                if name in self._uncalibrated:
                    report.uncalibrated[name] = self._uncalibrated[name]
        if progress:
            bar.write(str(report), file=bar.fp)
        return report


def accelerate(
    model: nn.Module,
    quantize: Format | None = None,
    *,
    skip: Iterable[str] = (),
    calibration: Iterable[Batch] | None = None,
    precision: Precision = "full",
    progress: bool = True,
) -> Report:
    """Swaps dense blocks and expert layers for nybl's, in place and a layer at a time.

    A layer is swapped only if nybl's gave the same results in a trial. `skip` names layers to
    leave, or modules that hold them, and takes wildcards. `calibration` has batches of tokens, or
    of the model's keyword arguments, for rounding with GPTQ's error feedback. The result says what
    was left alone, and why. With `progress`, that and a progress bar are also written to stderr.
    """
    if not isinstance(model, nn.Module):
        raise bad_argument("accelerate", "model", "a torch.nn.Module", type(model))
    if is_known(model):
        raise bad_argument("accelerate", "model", "a module that holds layers", "a single layer")
    return Swapper("accelerate", quantize, skip, precision, calibration).swap(model, progress)
