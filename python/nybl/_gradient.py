"""Makes a backward pass through any result an error. The forward pass is always allowed."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from nybl._C import Error, any_differentiable
from nybl._dispatch import LIBRARY

# Stands in for the source of a quantised or packed operand, which must not be kept alive.
_LOST_SOURCE = torch.zeros((), device="cpu", requires_grad=True)

_is_compiling = torch.compiler.is_dynamo_compiling


def _refuse(operation: str, gradient: Tensor) -> NoReturn:
    raise Error(f"{operation}: nybl is for inference and has no gradients")


# An operator, so that torch.compile can trace a backward pass that may never be run.
LIBRARY.define("refuse_gradient(str operation, Tensor gradient) -> Tensor")
LIBRARY.impl("refuse_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake(
    "nybl::refuse_gradient", lambda operation, gradient: gradient.new_empty(()), lib=LIBRARY
)


class _Refusal(torch.autograd.Function):
    """Ties a finished result to its inputs without touching it."""

    @staticmethod
    def forward(ctx: Any, operation: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.operation = operation
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        _refuse(ctx.operation, gradients[0])


class _TracedRefusal(torch.autograd.Function):
    """A zero that depends on `source`, since torch.compile cannot trace `mark_dirty`."""

    @staticmethod
    def forward(ctx: Any, operation: str, source: Tensor) -> Tensor:
        ctx.operation = operation
        ctx.shape = source.shape
        return source.new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, torch.ops.nybl.refuse_gradient(ctx.operation, gradient).expand(ctx.shape)


def is_differentiable(operand: object) -> bool:
    if isinstance(operand, Tensor):
        return operand.requires_grad
    return getattr(operand, "_from_differentiable", False)


def forbid_gradient(operation: str, result: Tensor, *inputs: object) -> Tensor:
    if not torch.is_grad_enabled():
        return result
    # Every call pays for this test, and the binding makes it in a third of the time.
    if not _is_compiling() and not any_differentiable(result, *inputs):
        return result
    sources = [
        operand if isinstance(operand, Tensor) else _LOST_SOURCE
        for operand in inputs
        if is_differentiable(operand)
    ]
    if not sources and not result.requires_grad:
        return result
    if torch.compiler.is_compiling():
        for source in sources:
            result.sub_(_TracedRefusal.apply(operation, source))
    else:
        _Refusal.apply(operation, result, *sources)
    return result
