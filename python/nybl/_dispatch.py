"""The torch operators, and the choice between them and a direct call of the binding.

Every operator writes to outputs that its caller allocated, so none needs a shape function. They
exist for tracers such as torch.compile; their schemas are not a public interface.
"""

import torch

from nybl import _C


def _operand(name: str) -> str:
    return f"Tensor {name}, Tensor? {name}_scales, str {name}_layout, SymInt[] {name}_shape"


_OUT = "Tensor(a!) out"
_OPTIONS = "str precision, bool batch_invariant, int[] config"
_FFN = (
    f"{_operand('gate')}, {_operand('up')}, {_operand('down')}, Tensor? gate_bias, "
    "Tensor? up_bias, Tensor? down_bias, float alpha, float? limit, float up_offset"
)
SCHEMAS = {
    "gemm": f"{_OUT}, {_operand('x')}, {_operand('w')}, Tensor? bias, {_OPTIONS}",
    "grouped_gemm": (
        f"{_OUT}, {_operand('x')}, {_operand('w')}, Tensor ends, Tensor? bias, {_OPTIONS}"
    ),
    "gemm_list": (
        f"Tensor(a!)[] out, Tensor[] xs, Tensor[] ws, float[] alpha, float[] beta, {_OPTIONS}"
    ),
    "swiglu": f"{_OUT}, Tensor x, {_FFN}, {_OPTIONS}",
    "moe": f"{_OUT}, Tensor x, {_FFN}, Tensor ids, Tensor weights, {_OPTIONS}",
    "route": (
        "Tensor(a!) ids, Tensor(b!) weights, Tensor logits, Tensor? bias, str scoring, "
        "bool normalize, float scale, int groups, int top_groups"
    ),
    "quantize": "Tensor(a!) codes, Tensor(b!) scales, Tensor x, str rounding",
    "dequantize": f"{_OUT}, {_operand('q')}",
    "unpack": f"{_OUT}, Tensor(b!) scales, {_operand('p')}",
}

LIBRARY = torch.library.Library("nybl", "DEF")
_KERNELS = {name: getattr(_C, name) for name in SCHEMAS}

for _name, _schema in SCHEMAS.items():
    LIBRARY.define(f"{_name}({_schema}) -> ()", tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(_name, _KERNELS[_name], "CompositeExplicitAutograd")
    torch.library.register_fake(f"nybl::{_name}", lambda *arguments: None, lib=LIBRARY)

_is_compiling = torch.compiler.is_dynamo_compiling  # Other tracers are dispatch modes.
_active_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_traced() -> bool:
    return _is_compiling() or _active_dispatch_modes() > 0


def launch(operation: str, *arguments: object) -> None:
    # torch's dispatcher would take as long as the launch itself, so only tracers go through it.
    if is_traced():
        with torch.no_grad():
            getattr(torch.ops.nybl, operation).default(*arguments)
    else:
        _KERNELS[operation](*arguments)
