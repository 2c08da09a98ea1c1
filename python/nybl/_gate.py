"""What becomes of a tensor that may not be plain memory holding its own values.

The binding sends each such tensor here, and checks the memory of whatever it then reads.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nybl._C import Error
from nybl._errors import bad_argument


def refuse_tangent(operation: str, tensor: Tensor) -> None:
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise Error(f"{operation}: nybl is for inference and has no gradients, forward or backward")


def resolve(operation: str, name: str, tensor: Tensor, is_written: bool) -> Tensor:
    """A tensor whose memory holds the values of `tensor`."""
    refuse_tangent(operation, tensor)
    if hasattr(tensor, "trigger_wait"):  # The result of a collective, which may still be running.
        tensor = tensor.trigger_wait()
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise bad_argument(operation, name, "a plain tensor", "one that torch.func has wrapped")
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        got = f"a {type(tensor).__name__}, which gives its own meaning to torch's operations"
        raise bad_argument(operation, name, "a plain tensor", got)
    if not tensor.is_neg():
        return tensor
    if is_written:
        raise bad_argument(operation, name, "a plain tensor", "a view that negates its memory")
    return tensor.resolve_neg()
