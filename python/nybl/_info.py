"""What this build can do, and what a call would."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from nybl import _C
from nybl._autocast import autocast
from nybl._config import Config
from nybl._errors import bad_argument
from nybl._feed_forward import moe, require_fp8_weights, swiglu
from nybl._gemm import gemm, gemm_list, grouped_gemm, list_factors
from nybl._operands import values_of
from nybl._outputs import result_shape
from nybl._scaled import FP8


@dataclass(frozen=True)
class Backend:
    name: str
    built: bool
    devices: tuple[torch.device, ...]
    """Those that it can run on."""
    description: str
    """What it found, or why it cannot run."""


def backends() -> list[Backend]:
    """Every back end, also those that this build lacks."""
    return [
        Backend(name, built, tuple(map(torch.device, devices)), description)
        for name, built, devices, description in _C.backends()
    ]


@dataclass(frozen=True)
class Step:
    """One kernel of a call. Names other than "gemm" and the tiers' may change between releases."""

    kernel: str
    """What it does. Every product is a "gemm", and only those have the next three."""
    tier: str
    """The type that it multiplies in: "f32", "bf16", "f16", "fp8" or "int8"."""
    reduction: str
    """Where it adds the splits of K, or "" if it has none."""
    config: Config
    blocks: int
    """Thread blocks, or the CPU's threads."""
    is_conditional: bool
    """Whether the data decide on the device if it does anything."""
    claims_tiles: bool
    """In Hopper's expert layers: whether a block takes each tile when it is ready for one."""
    has_head_start: bool
    """Whether it starts on some experts while the product before still runs."""


_Product = Literal["gemm", "grouped_gemm", "gemm_list", "swiglu", "moe"]
_PRODUCTS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (gemm, grouped_gemm, gemm_list, swiglu, moe)
}


def _name_of(asker: str, op: object) -> str:
    for name, function in _PRODUCTS.items():
        if op in (name, function):
            return name
    raise bad_argument(asker, "op", f"one of {list(_PRODUCTS)}", repr(op))


def _arguments(name: str, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
    """What that call would give the binding."""
    bound = inspect.signature(_PRODUCTS[name]).bind(*arguments, **keywords)
    bound.apply_defaults()
    given = bound.arguments
    out, out_dtype = given.pop("out"), given.pop("out_dtype")
    if name == "gemm_list":
        factors = list_factors(given["xs"], given["ws"], given["alpha"], given["beta"], out)
        given["alpha"], given["beta"] = factors
    elif name == "moe" and isinstance(x := given["x"], FP8):
        require_fp8_weights(given["ffn"])
        given["x"] = x.scales.new_empty(x.shape, dtype=torch.bfloat16)
    return autocast(name, (out, out_dtype, *given.values()))


def explain(op: _Product | Callable[..., Any], /, *arguments: Any, **keywords: Any) -> list[Step]:
    """What `op(*arguments, **keywords)` would launch on the current stream. Nothing runs."""
    name = _name_of("explain", op)
    steps = getattr(_C, f"explain_{name}")(_arguments(name, *arguments, **keywords))
    return [
        Step(kernel, tier, reduction, Config(*config), blocks, *flags)
        for kernel, tier, reduction, config, blocks, *flags in steps
    ]


def configs(op: _Product | Callable[..., Any], x: Any, w: Any) -> list[Config]:
    """The Configs that are valid for `op`, given its first two arguments."""
    name = _name_of("configs", op)
    others, out = [], None
    if name != "gemm_list":
        shape = result_shape(name, x, w)

        def stand_in(*sizes: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
            return values_of(x).new_empty((), dtype=dtype).expand(sizes)  # Only its shape matters.

        if name == "grouped_gemm":
            others = [stand_in(w.shape[0], dtype=torch.int32)]
        elif name == "moe":
            others = [stand_in(*shape[:1], 1, dtype=torch.int32), stand_in(*shape[:1], 1)]
        out = stand_in(*shape)
    found = getattr(_C, f"configs_{name}")(_arguments(name, x, w, *others, out=out))
    return [Config(*fields) for fields in found]
