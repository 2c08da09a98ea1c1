"""Where SGLang is made to ask nybl: once for each expert layer, and once for each model."""

import inspect
import logging
import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from nybl.integrations._serving import Declined, require_parameters, summary
from nybl.integrations.sglang._choice import METHODS, method_for
from nybl.integrations.sglang._method import NyblMoEMethod
from nybl_plugins import complaint

_logger = logging.getLogger("sglang.nybl")


def install() -> None:
    if inspect.isabstract(NyblMoEMethod):
        raise TypeError(f"it asks NyblMoEMethod for {sorted(NyblMoEMethod.__abstractmethods__)}")
    # A runner back end of nybl's own would not do: SGLang's methods only choose among theirs.
    for method in METHODS:
        target = f"sglang.srt.layers.quantization.{method}.create_weights"
        _hook(target, _create_weights, HookType.AROUND, "self", "layer", "num_experts")
    _hook("sglang.srt.model_loader.loader._initialize_model", _report, HookType.AFTER)


def _hook(target: str, hook: Callable[..., Any], kind: Any, *parameters: str) -> None:
    require_parameters(pkgutil.resolve_name(target), *parameters)  # SGLang would only log it.
    HookRegistry.register(target, hook, kind)


def _create_weights(create: Any, stock: Any, layer: Any, *sizes: Any, **keywords: Any) -> None:
    """The first use that a layer makes of its method, and so the time to change it."""
    # A method may also be called by one that wraps it.
    if isinstance(layer, FusedMoE) and layer.quant_method is stock:
        try:
            method = method_for(layer, stock, keywords["weight_loader"])
        except AttributeError as error:
            raise RuntimeError(complaint("SGLang", error)) from error
        except Declined as reason:
            layer.nybl_declined = str(reason)
        else:
            del layer.quant_method  # The stock one may be a Module, which only a Module replaces.
            layer.quant_method = method
            layer.scheme = None  # The loader would transpose weights for it.
            method.create_weights(layer, **keywords)
            return
    create(stock, layer, *sizes, **keywords)


def _report(model: Any, *arguments: Any, **keywords: Any) -> None:
    layers = [module for module in model.modules() if isinstance(module, FusedMoE)]
    _logger.info(summary("SGLang", layers))
