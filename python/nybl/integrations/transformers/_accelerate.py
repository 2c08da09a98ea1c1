"""Swaps a model's feed-forward layers for nybl's."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import nn

from nybl import _formats
from nybl._C import Error
from nybl._config import Precision
from nybl._errors import bad_argument
from nybl._feed_forward import moe
from nybl._layers import Experts, Layer, SwiGLU, check_precision
from nybl._operands import FeedForward
from nybl._outputs import FLOATS
from nybl.integrations.transformers import _recognize

# What models call their feed-forward layers, so that those of other kinds can be reported.
_LAYER_NAMES = ("mlp", "experts", "ffn", "feed_forward")


@dataclass
class Report:
    """What `accelerate` did, by the modules' names."""

    swapped: list[str] = field(default_factory=list)
    left_alone: dict[str, str] = field(default_factory=dict)
    """The reason for each."""

    def __str__(self) -> str:
        lines = [f"nybl swapped {len(self.swapped)} layers and left {len(self.left_alone)} alone"]
        for reason in dict.fromkeys(self.left_alone.values()):
            first, *others = (name for name, why in self.left_alone.items() if why == reason)
            lines.append(f"  {first}{f' and {len(others)} more' if others else ''}: {reason}")
        return "\n".join(lines)


def _is_known(module: nn.Module) -> bool:
    return isinstance(module, Layer) or _recognize.is_dense(module) or _recognize.is_experts(module)


def _candidates(model: nn.Module) -> list[str]:
    """Names only: a reference to a module would keep its weights alive after the swap."""
    names: list[str] = []
    for name, module in model.named_modules(remove_duplicate=False):
        if names and name.startswith(f"{names[-1]}."):
            continue
        named_as_one = name.rpartition(".")[2] in _LAYER_NAMES
        if _is_known(module) or (named_as_one and not any(map(_is_known, module.modules()))):
            names.append(name)
    return names


def _check_replaceable(module: nn.Module) -> None:
    if isinstance(module, Layer):
        raise Error("it is already nybl's")
    if not _is_known(module):
        raise Error(f"{type(module).__name__} is neither a SwiGLU block nor gated experts")
    for part in module.modules():
        if part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part):
            raise Error("it has hooks, which would be lost")
    for parameter in module.parameters():
        if type(parameter) is not nn.Parameter or parameter.dtype not in FLOATS:
            raise Error(f"it has weights of {type(parameter).__name__}, {parameter.dtype}")
        if parameter.device.type not in ("cpu", "cuda"):
            raise Error(f"its weights are on device {parameter.device}")


def _try_experts(ffn: FeedForward, like: torch.Tensor) -> None:
    """Raises now, while the original is still in place, if this device or type is unsupported."""
    x = like.new_zeros(1, ffn.down.shape[1])
    moe(x, ffn, x.new_zeros((1, 1), dtype=torch.int32), x.new_ones(1, 1))


def _replacement(module: nn.Module, quantize: str | None, precision: Precision) -> Layer:
    _check_replaceable(module)
    dense = _recognize.is_dense(module)
    ffn = _recognize.dense_weights(module) if dense else _recognize.expert_weights(module)
    if quantize:
        ffn = ffn.map(_formats.quantize)
    layer = (SwiGLU if dense else Experts)(ffn, precision)
    if not dense:
        _try_experts(layer.ffn, next(module.parameters()))
    return layer.train(module.training)


@torch.no_grad()
def accelerate(
    model: nn.Module,
    quantize: Literal["mxfp4"] | None = None,
    *,
    precision: Precision = "full",
    progress: bool = True,
) -> Report:
    """Swaps SwiGLU blocks and expert layers for nybl's, in place and a layer at a time.

    The result says what was left alone, and why. With `progress`, that and a progress bar are also
    written to stderr. The model can then no longer be trained, or saved as a state dict.
    """
    from tqdm.auto import tqdm

    if not isinstance(model, nn.Module):
        raise bad_argument("accelerate", "model", "a torch.nn.Module", type(model))
    if _is_known(model):
        raise bad_argument("accelerate", "model", "a module that holds layers", "a single layer")
    if quantize not in (None, "mxfp4"):
        raise bad_argument("accelerate", "quantize", "None or 'mxfp4'", repr(quantize))
    check_precision("accelerate", precision)

    report = Report()
    bar = tqdm(_candidates(model), desc="nybl", unit="layer", disable=not progress)
    for name in bar:
        parent, _, child = name.rpartition(".")
        try:
            layer = _replacement(model.get_submodule(name), quantize, precision)
        except Error as reason:
            report.left_alone[name] = str(reason)
        else:
            setattr(model.get_submodule(parent), child, layer)
            report.swapped.append(name)
    if progress:
        bar.write(str(report), file=bar.fp)
    return report
