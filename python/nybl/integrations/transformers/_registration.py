"""Gives transformers the experts implementation "nybl", whichever package is imported first.

Importing transformers takes seconds and it may be absent, so nybl waits for the user to do it.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nybl._feed_forward import moe
from nybl.integrations.transformers._recognize import expert_weights, up_offset_of

_REGISTRY_MODULE = "transformers.integrations.moe"


def _experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    return moe(hidden_states, expert_weights(experts), top_k_index, top_k_weights)


def _register(module: ModuleType) -> None:
    if hasattr(module, "ExpertsInterface"):  # Older releases have none.
        # Not a decorator, since it imports torch's compiler, which transformers does anyway.
        torch.compiler.assume_constant_result(up_offset_of)
        module.ExpertsInterface.register("nybl", _experts_forward)


class _RegisterOnImport:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _REGISTRY_MODULE else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]


def register_with_transformers() -> None:
    if _REGISTRY_MODULE in sys.modules:
        _register(sys.modules[_REGISTRY_MODULE])
    else:
        sys.meta_path.insert(0, _RegisterOnImport())
