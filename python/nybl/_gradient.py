"""Makes a backward pass through any result an error. The forward pass is always allowed."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from nybl._C import Error

# Stands in for the source of a quantised or packed operand, which must not be kept alive.
with torch.inference_mode(False):
    _LOST_SOURCE = torch.zeros((), device="cpu", requires_grad=True)

_is_exporting = getattr(torch.compiler, "is_exporting", bool)  # torch 2.6 has none.


def is_differentiable(operand: object) -> bool:
    if isinstance(operand, Tensor):
        return operand.requires_grad
    return getattr(operand, "_from_differentiable", False)


def _sources(operands: Sequence[object]) -> list[Tensor]:
    return [
        operand if isinstance(operand, Tensor) else _LOST_SOURCE
        for operand in operands
        if is_differentiable(operand)
    ]


def _refuse(operation: str, gradient: Tensor) -> NoReturn:
    raise Error(f"{operation}: nybl is for inference and has no gradients")


class _Refusal(torch.autograd.Function):
    """Ties a finished result to its inputs without touching it."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, operation: str, *inputs: Tensor) -> Tensor:
        ctx.operation = operation
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        _refuse(ctx.operation, gradients[0])


def forbid_gradient(operation: str, result: Tensor, *inputs: object) -> Tensor:
    if result.is_floating_point() and (sources := _sources(inputs)):
        _Refusal.apply(result, operation, *sources)
    return result


# Tracers cannot follow `mark_dirty`, so they get a zero that depends on the inputs. Its backward
# pass is an operator too, as they trace one that may never be run.
def _note_source(ctx: Any, inputs: tuple[str, Tensor], output: Tensor) -> None:
    ctx.operation, source = inputs
    ctx.shape = source.shape


def _refuse_when_run(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
    return None, torch.ops.nybl.refuse_gradient(ctx.operation, gradient).expand(ctx.shape)


def _zero(operation: str, source: Tensor) -> Tensor:
    return source.new_zeros(())


_LIBRARY = torch.library.Library("nybl", "FRAGMENT")
for _name, _kernel in (("zero_without_gradient", _zero), ("refuse_gradient", _refuse)):
    _LIBRARY.define(f"{_name}(str operation, Tensor source) -> Tensor")
    _LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"nybl::{_name}", _zero, lib=_LIBRARY)
torch.library.register_autograd(
    "nybl::zero_without_gradient", _refuse_when_run, setup_context=_note_source, lib=_LIBRARY
)


def forbid_traced_gradient(
    operation: str, results: Sequence[Tensor], inputs: Sequence[object]
) -> None:
    if not torch.is_grad_enabled():
        return
    # Under dynamo, some versions of torch say that they are exporting when they only compile.
    if not torch.compiler.is_dynamo_compiling() and _is_exporting():
        # An exported program would detach the stand-in for a lost source, with a warning.
        inputs = [operand for operand in inputs if isinstance(operand, Tensor)]
    zeros = [torch.ops.nybl.zero_without_gradient(operation, s) for s in _sources(inputs)]
    for result in results:
        for zero in zeros if result.is_floating_point() else []:
            result.sub_(zero)
