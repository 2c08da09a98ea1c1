"""The one way from an operation to the binding: directly, or through an operator for a tracer.

The operators write to outputs that their caller made, so none needs a shape function. Their schema
is not a public interface.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._device import DeviceContext

from nybl import _C
from nybl._autocast import PRODUCTS, autocast
from nybl._flat import Flat, builder
from nybl._gate import refuse_tangent, resolve
from nybl._gradient import forbid_gradient, forbid_traced_gradient
from nybl._outputs import traced_result

_Kernel = Callable[[tuple[Any, ...]], Any]
_OPERATIONS = (*PRODUCTS, "route", "quantize", "dequantize", "pack", "unpack")
_KERNELS: dict[str, _Kernel] = {name: getattr(_C, name) for name in _OPERATIONS}
_SCHEMA = "(Tensor(a!)[] out, Tensor[] inputs, str words, SymInt[] integers, float[] numbers) -> ()"

_is_compiling = torch.compiler.is_dynamo_compiling
_is_jit_tracing = getattr(torch._C, "_is_tracing", bool)  # TorchScript is on its way out.
_in_mode = _C.in_mode
_C.set_hooks(resolve, forbid_gradient)


def call(operation: str, arguments: tuple[Any, ...]) -> Any:
    """`arguments` are as python/binding/operations.h describes them."""
    # torch's dispatcher would take as long as the launch itself, so only tracers go through it.
    if _is_compiling() or _in_mode():
        return _call_in_mode(operation, autocast(operation, arguments))
    return _KERNELS[operation](arguments)


def _call_in_mode(operation: str, arguments: tuple[Any, ...]) -> Any:
    if _is_compiling() or torch._C._len_torch_dispatch_stack() > 0:
        return _call_operator(operation, arguments)
    if torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch):
        return _call_operator(operation, arguments)
    if _is_jit_tracing():
        raise _C.Error(f"{operation}: torch.jit.trace cannot record it; use torch.export")
    modes = _get_current_function_mode_stack()
    if not modes:
        return _KERNELS[operation](arguments)
    if len(modes) == 1 and isinstance(modes[0], DeviceContext):
        with _pop_mode_temporarily():  # A default device only slows the binding's questions.
            return _KERNELS[operation](arguments)
    return _call_operator(operation, arguments)


def _call_operator(operation: str, arguments: tuple[Any, ...]) -> Any:
    out, rest = arguments[0], arguments[1:]
    if operation in PRODUCTS:
        out, rest = traced_result(operation, out, *rest[:3]), (None, *rest[1:])
    flat = Flat(operation)
    flat.words.append("[" + str(len(arguments)))
    flat.add(out)
    written, written_records = len(flat.tensors), len(flat.records)
    for value in rest:
        flat.add(value)
    outs, inputs = flat.tensors[:written], flat.tensors[written:]
    for tensor in flat.tensors:
        refuse_tangent(operation, tensor)
    if outs:  # A list of no problems has none.
        operator = getattr(torch.ops.nybl, operation).default
        operator(outs, inputs, " ".join(flat.words), flat.integers, flat.numbers)
    forbid_traced_gradient(operation, outs, [*flat.tensors, *flat.records[written_records:]])
    return out


def _run_operator(
    kernel: _Kernel,
    outs: list[Tensor],
    inputs: list[Tensor],
    words: str,
    integers: list[int],
    numbers: list[float],
) -> None:
    kernel(builder(words, tuple(integers), tuple(numbers))(chain(outs, inputs)))


_LIBRARY = torch.library.Library("nybl", "FRAGMENT")
for _name, _kernel in _KERNELS.items():
    _LIBRARY.define(_name + _SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(_name, partial(_run_operator, _kernel), "CompositeExplicitAutograd")
    _LIBRARY.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"nybl::{_name}", lambda *arguments: None, lib=_LIBRARY)
