"""The entry points that vLLM and SGLang call in each of their processes.

They lie outside `nybl`, so that nothing of it is imported unless NYBL_SERVE=1.
"""

import os
from importlib import import_module


def _register(engine: str, tested: str) -> None:
    if os.environ.get("NYBL_SERVE") != "1":
        return
    # Exits, because SGLang logs a plug-in's exception and goes on without it.
    try:
        import_module("nybl.integrations._serving").chosen_precision()
    except (ImportError, ValueError) as error:
        raise SystemExit(f"NYBL_SERVE=1: {error}") from error
    try:
        import_module(f"nybl.integrations.{engine.lower()}").register()
    except (ImportError, AttributeError, TypeError) as error:
        raise SystemExit(
            f"NYBL_SERVE=1: this {engine} lacks what nybl needs ({error}). nybl is tested with "
            f"{engine} {tested}: install that, or unset NYBL_SERVE."
        ) from error


def vllm() -> None:
    _register("vLLM", tested="0.36.0")


def sglang() -> None:
    _register("SGLang", tested="1.0.1")
