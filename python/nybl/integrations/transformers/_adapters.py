"""transformers' `load_adapter`, which would pass over the part of an adapter that has no place."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from nybl._C import Error
from nybl._layers import Layer
from nybl.integrations.transformers._layout import no_place_for


def checking_adapters(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def load_adapter(model: Any, *arguments: Any, **options: Any) -> Any:
        layers = [f"{name}." for name, module in model.named_modules() if isinstance(module, Layer)]
        before = set(getattr(model, "peft_config", ()))
        faults = load(model, *arguments, **options)
        for key in sorted(faults.unexpected_keys) if layers else ():
            if key.startswith(tuple(layers)):
                model.delete_adapter(list(model.peft_config.keys() - before))
                raise Error(f"load_adapter: {no_place_for(key)}")
        return faults

    return load_adapter
