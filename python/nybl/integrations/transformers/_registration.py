"""Connects nybl to transformers, whichever package is imported first.

Importing transformers takes seconds and it may be absent, so nybl waits for the user to do it.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from nybl.integrations.transformers._adapters import checking_adapters
from nybl.integrations.transformers._in_place import (
    checking_on_choice,
    checking_on_load,
    experts_forward,
)
from nybl.integrations.transformers._saving import saving_layers


def _register_experts(module: ModuleType) -> None:
    if hasattr(module, "ExpertsInterface"):  # Older releases have none.
        module.ExpertsInterface.register("nybl", experts_forward)


def _wrap_methods(module: ModuleType) -> None:
    """transformers has no hook at these points. The wrappers pass over models without nybl."""
    base = module.PreTrainedModel
    if hasattr(base, "set_experts_implementation"):
        base.post_init = checking_on_load(base.post_init)
        base.set_experts_implementation = checking_on_choice(base.set_experts_implementation)
    base.load_adapter = checking_adapters(base.load_adapter)
    base.save_pretrained = saving_layers(base.save_pretrained)


_AFTER_IMPORT = {
    "transformers.integrations.moe": _register_experts,
    "transformers.modeling_utils": _wrap_methods,
}


class _RegisterOnImport:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _AFTER_IMPORT else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _AFTER_IMPORT[name](module)

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]


def register_with_transformers() -> None:
    for name, register in _AFTER_IMPORT.items():
        if name in sys.modules:
            register(sys.modules[name])
    sys.meta_path.insert(0, _RegisterOnImport())
