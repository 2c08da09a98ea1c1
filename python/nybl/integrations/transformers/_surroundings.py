"""Whether anything outside a layer would miss the module, were it replaced."""

import inspect
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from types import CodeType, MethodType
from typing import Any

from torch import nn

from nybl._C import Error
from nybl.integrations.transformers._device_map import device_hook

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, nn.Module)


def sizes_of(module: nn.Module) -> dict[str, Any]:
    """The attributes that the replacement keeps for those who read them."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if type(value) is int or name == "config"}


def _check_hooks(module: nn.Module) -> None:
    for part in module.modules():
        own = MethodType(type(part).forward, part)
        forward = vars(part).get("_old_forward" if device_hook(part) else "forward", own)
        if part._forward_hooks or part._forward_pre_hooks or forward != own:
            raise Error("it has hooks or a patched forward, which would be lost; remove them first")


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType):
            yield from _words(constant)


@cache
def _methods(kind: type) -> list[tuple[str, set[str]]]:
    """Each method that may run after loading, with the attributes that it names."""
    methods = []
    for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and "init" not in name.split("_"):
                code = getattr(inspect.unwrap(function), "__code__", function.__code__)
                methods.append((f"{base.__name__}.{name}", set(_words(code))))
    return methods


def check_replaceable(model: nn.Module, name: str) -> None:
    module, path = model.get_submodule(name), name.split(".")
    _check_hooks(module)
    ancestors = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    depth = max((i for i, a in enumerate(ancestors) if type(a) not in _CONTAINERS), default=None)
    if depth is None:
        return
    holder = type(ancestors[depth])
    if holder.__module__.startswith(("peft.", "torch.")):
        raise Error(
            f"it is wrapped in {holder.__module__}.{holder.__name__}, which holds on to it; "
            "merge an adapter first, or wrap the layer afterwards"
        )
    lost = set(dir(module)) - set(dir(nn.Module())) - set(sizes_of(module))
    for ancestor in ancestors[: depth + 1]:
        for method, words in _methods(type(ancestor)):  # type: ignore[arg-type]
            for word in sorted(words & lost) if path[depth] in words else ():
                if not word.startswith("_") and not hasattr(ancestor, word):
                    raise Error(f"{method} reads its {word}, which would be gone")


def tied_to_others(model: nn.Module, layers: Collection[str]) -> dict[str, str]:
    """Those of `layers` that share a parameter with something that stays, each with its name."""
    aliases = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[id(parameter)].append(name)
    layer_of = {
        name: layer
        for layer in layers
        for name, _ in model.get_submodule(layer).named_parameters(layer, remove_duplicate=False)
    }
    tied: dict[str, str] = {}
    while True:  # A layer that stays may hold others back in turn.
        count = len(tied)
        for names in aliases.values():
            leaving = [name for name in names if name in layer_of and layer_of[name] not in tied]
            if staying := [name for name in names if name not in leaving]:
                tied |= {layer_of[name]: staying[0] for name in leaving}
        if len(tied) == count:
            return tied
