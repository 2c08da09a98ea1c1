"""Makes single expert layers with vLLM's factory."""

import tempfile
from unittest import mock

import torch
import vllm_on_cpu  # noqa: F401
from single_layers import EXPERTS, HIDDEN, TOP_K, WIDTH
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.plugins import load_general_plugins


def make(change=lambda config: None, quantization=lambda: None, **keywords):
    """With `tp_size=2`, this is the second rank's layer."""
    load_general_plugins()
    config = VllmConfig()
    change(config)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "params_dtype": torch.bfloat16}
    second_rank = mock.patch.object(moe_config, "get_tensor_model_parallel_rank", lambda: 1)
    with set_current_vllm_config(config), second_rank:
        if not distributed.model_parallel_is_initialized():
            with tempfile.TemporaryDirectory() as folder:
                distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
                distributed.initialize_model_parallel()
        keywords |= {"quant_config": quantization(), "prefix": "layers.0.mlp.experts"}
        return FusedMoEFactory(EXPERTS, TOP_K, **sizes | keywords).routed_experts


def run(layer, source):
    assert type(layer.quant_method).__name__ == "NyblMoEMethod"
    return layer.forward_modular(source.x.clone(), source.weights, source.ids)
