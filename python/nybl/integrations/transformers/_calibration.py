"""Records what reaches a model's layers, and rounds each so as to keep its outputs on that."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nybl._errors import bad_argument
from nybl._feed_forward import swiglu
from nybl._layers import StackedExperts, SwiGLU
from nybl._operands import FeedForward, Quantized
from nybl.integrations.transformers._gptq import round_with_feedback
from nybl.integrations.transformers._recognize import Recipe
from nybl.integrations.transformers._rows import Rows, move_rows

Batch = Tensor | Mapping[str, Any]
Call = tuple[Tensor, Tensor, Tensor]
"""x [T, D], and ids and weights [T, top_k], in host memory. A dense block is expert 0."""

FEWEST_TOKENS = 32
_ELEMENTS_AT_ONCE = 2**25
_TOKENS_AT_ONCE = 4096


def _as_call(recipe: Recipe, experts: int, x: Tensor, *routing: Tensor) -> Call:
    x = x.reshape(-1, x.shape[-1])
    if routing:
        return x, routing[0].reshape(len(x), -1), routing[1].reshape(len(x), -1)
    ids = torch.arange(len(x), device=x.device)[:, None]
    if recipe.layer is StackedExperts:
        x, ids = x[x.any(-1)], ids[x.any(-1)] // (len(x) // experts)
    return x, ids * (recipe.layer is not SwiGLU), torch.ones_like(ids)


def record(
    operation: str, model: nn.Module, recipes: Mapping[str, Recipe], batches: Iterable[Batch]
) -> dict[int, list[Call]]:
    """Runs the model on every batch. The result is by the ids of the layers' modules."""
    calls: dict[int, list[Call]] = {}
    mask: Any = None

    def note(recipe: Recipe, module: nn.Module, given: Any, keywords: dict[str, Any]) -> None:
        arguments = [*given, *(keywords[name] for name in recipe.argument_names[len(given) :])]
        experts = len(module.get_parameter(recipe.layout.matrices[-1]))
        call = [part.to("cpu", copy=True) for part in _as_call(recipe, experts, *arguments)]
        if isinstance(mask, Tensor) and mask.numel() == arguments[0].shape[:-1].numel():
            call = [part[mask.flatten().cpu() != 0] for part in call]  # Not the padding.
        calls[id(module)].append((call[0], call[1], call[2]))

    def placed(value: Any) -> Any:
        device = next(model.parameters()).device
        return value.to(device) if isinstance(value, Tensor) and device.type != "meta" else value

    batch = None
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for name, recipe in recipes.items():
            if id(module := model.get_submodule(name)) not in calls:
                calls[id(module)] = []
                hook = module.register_forward_pre_hook(partial(note, recipe), with_kwargs=True)
                undo.enter_context(hook)
        for batch in [batches] if isinstance(batches, Tensor | Mapping) else batches:
            if isinstance(batch, Mapping):
                mask = batch.get("attention_mask")
                model(**{key: placed(value) for key, value in batch.items()})
            elif isinstance(batch, Tensor):
                mask = None
                model(placed(batch))
            else:
                expected = "batches of tokens, as tensors or as the model's keyword arguments"
                raise bad_argument(operation, "calibration", expected, type(batch))
    if batch is None:
        raise bad_argument(operation, "calibration", "at least one batch", "none")
    return calls


def _activate(ffn: FeedForward, both: Tensor) -> Tensor:
    """What reaches down, from gate's and up's results, by a block that only passes them on."""
    width = 32
    dtype = torch.float32 if both.is_cpu else torch.bfloat16
    halves = [half.flatten() for half in both.to(dtype).chunk(1 + (ffn.gate is not None), 1)]
    count = len(halves[0])
    x = torch.cat([F.pad(half, (0, -count % width)).view(-1, width) for half in halves], 1)
    picks = torch.eye(x.shape[1], dtype=dtype, device=x.device).split(width)
    gate = None if ffn.gate is None else picks[0]
    biases: dict[str, Any] = dict.fromkeys(("gate_bias", "up_bias", "down_bias"))
    passing = replace(ffn, gate=gate, up=picks[-1], down=picks[0].T, **biases)
    return swiglu(x, passing)[:, :width].flatten()[:count].view(len(both), -1).float()


def _damp(hessian: Tensor, tokens: int) -> None:
    """The fewer the tokens for each column, the less of the Hessian is more than chance."""
    hessian.diagonal().add_(hessian.diagonal().mean() * (0.01 + 0.4 * len(hessian) / tokens))


def _hessians(ffn: FeedForward, x: Tensor, weights: Tensor) -> list[Tensor]:
    """Of one expert's gate and up, and of its down. A token counts as its routing weight says."""
    parts: list[Any] = [(ffn.gate, ffn.gate_bias), (ffn.up, ffn.up_bias)][ffn.gate is None :]
    both = torch.cat([matrix for matrix, _ in parts]).float()
    bias = torch.cat([both.new_zeros(len(m)) if b is None else b.float() for m, b in parts])
    sums = [both.new_zeros(size, size) for size in ffn.down.shape]
    for rows, shares in zip(x.split(_TOKENS_AT_ONCE), weights.split(_TOKENS_AT_ONCE), strict=True):
        rows, shares = rows.to(both), shares.to(both)[:, None]
        for total, inputs in zip(
            sums, (rows, _activate(ffn, F.linear(rows, both, bias))), strict=True
        ):
            weighted = inputs * shares
            total.addmm_(weighted.T, weighted)
    for total in sums:
        _damp(total, len(x))
    return sums


def _improve(floats: list[Tensor], plain: list[Rows], experts: list[int], hessians: Tensor) -> None:
    """Overwrites the codes of some experts, in matrices that have the same input."""
    chosen = move_rows(lambda parts: {"": torch.cat([p[experts] for p in parts], 1)}, plain)[""]
    codes = round_with_feedback(torch.cat([w[experts] for w in floats], 1), chosen, hessians)
    for rows, part in zip(plain, codes.chunk(len(plain), 1), strict=True):
        rows.parts[0][experts] = part


def calibrate(ffn: FeedForward, rounded: Mapping[str, Quantized], calls: list[Call]) -> list[int]:
    """Overwrites the codes of `rounded`, which has `ffn`'s float matrices by their names.

    It returns the experts that it left as they were, for want of tokens.
    """
    plain = {role: Rows.of(q) for role, q in rounded.items()}
    if len(ffn.down.shape) == 2:
        ffn = ffn.map(lambda matrix: matrix[None], lambda bias: bias[None])
        plain = {r: Rows(q.scheme, tuple(p[None] for p in q.parts)) for r, q in plain.items()}
    count, d, h = ffn.down.shape
    if not calls:
        return list(range(count))
    x, ids, weights = (torch.cat(parts) for parts in zip(*calls, strict=True))
    seen = [e for e in range(count) if (ids == e).sum() >= FEWEST_TOKENS]
    at_once = max(1, _ELEMENTS_AT_ONCE // (d + h) ** 2)
    for experts in (seen[start : start + at_once] for start in range(0, len(seen), at_once)):
        hessians = []
        for expert in experts:
            tokens, slots = torch.where(ids == expert)
            pick = partial(torch.select, dim=0, index=expert)
            hessians.append(_hessians(ffn.map(pick, pick), x[tokens], weights[tokens, slots]))
        for index, roles in enumerate(([role for role in plain if role != "down"], ["down"])):
            floats, rows = [getattr(ffn, role) for role in roles], [plain[role] for role in roles]
            _improve(floats, rows, experts, torch.stack([pair[index] for pair in hessians]))
    return [expert for expert in range(count) if expert not in seen]
