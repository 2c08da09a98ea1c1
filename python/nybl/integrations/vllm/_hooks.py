"""Where vLLM is made to ask nybl: once for each expert layer, and once for each model."""

import functools
import inspect
import os
from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExpertsModular
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

import nybl
from nybl.integrations._serving import Declined, require_parameters, summary
from nybl.integrations.vllm._choice import method_for
from nybl.integrations.vllm._method import NyblExperts, NyblMoEMethod
from nybl_plugins import complaint

_logger = init_logger("vllm.nybl")  # Under vLLM's, which has the handlers.
_stock_method = RoutedExperts._get_quant_method
_create_model = BaseModelLoader.create_model


def install() -> None:
    require_parameters(_stock_method, "self", "prefix", "quant_config", "moe_config")
    require_parameters(FusedMoEExpertsModular.apply, "self", "output", "hidden_states")
    for ours in (NyblExperts, NyblMoEMethod):
        if inspect.isabstract(ours):
            raise TypeError(f"it asks {ours.__name__} for {sorted(ours.__abstractmethods__)}")
    # vLLM's own way to replace a layer goes by the exact class, and so misses gpt-oss's subclass.
    RoutedExperts._get_quant_method = _get_quant_method
    BaseModelLoader.create_model = _create_and_report
    # These are part of the compile cache's key, and Ray passes them on. A graph that was compiled
    # for another kernel pads the layer's input for that kernel.
    envs.environment_variables["NYBL_SERVE"] = lambda: nybl.__version__
    envs.environment_variables["NYBL_PRECISION"] = lambda: os.environ.get("NYBL_PRECISION")


def _get_quant_method(layer: Any, *arguments: Any) -> Any:
    no_kernel = None
    try:
        stock = _stock_method(layer, *arguments)
    except NotImplementedError as error:  # vLLM has no kernel for the layer here, but nybl may.
        no_kernel = error
        with skip_checkpoint_backend_selection():
            stock = _stock_method(layer, *arguments)
    try:
        return method_for(layer, stock)
    except AttributeError as error:
        raise RuntimeError(complaint("vLLM", error)) from error
    except Declined as reason:
        if no_kernel:
            raise no_kernel from reason
        layer.nybl_declined = str(reason)
        return stock


@functools.wraps(_create_model)
def _create_and_report(*arguments: Any, **keywords: Any) -> Any:
    model = _create_model(*arguments, **keywords)
    layers = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    _logger.info_once(summary("vLLM", layers))
    return model
