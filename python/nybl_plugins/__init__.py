"""The entry points that vLLM and SGLang call in each of their processes.

They lie outside `nybl`, so that nothing of it is imported unless NYBL_SERVE=1.
"""

import os
from importlib import import_module

_TESTED = {"vLLM": "0.36.0", "SGLang": "1.0.1"}


def complaint(engine: str, error: Exception) -> str:
    return (
        f"NYBL_SERVE=1: this {engine} lacks what nybl needs ({error}). nybl is tested with "
        f"{engine} {_TESTED[engine]}: install that, or unset NYBL_SERVE."
    )


def _register(engine: str) -> None:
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
        raise SystemExit(complaint(engine, error)) from error


def vllm() -> None:
    _register("vLLM")


def sglang() -> None:
    _register("SGLang")
