"""Imported for its effect: lets SGLang run on a CPU without its package of compiled kernels.

With plain torch attention it calls none of them for the models that are tested here.
"""

# ruff: noqa: E402
import multiprocessing
import os
import sys
import types

os.environ |= {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_NCCL_SO_PATH": os.devnull,  # If it finds torch's NCCL, it uses it on the CPU too.
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # The compiled one is for another torch.
    "SGLANG_EXTERNAL_MODEL_PACKAGE": "sgl_kernel",  # An empty one saves importing every model.
}


def _absent(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def fail(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return fail


sys.modules["sgl_kernel"] = types.ModuleType("sgl_kernel")
vars(sys.modules["sgl_kernel"]).update(__getattr__=_absent, __path__=[])
sys.modules["vllm"] = None  # SGLang would import it, and count on its compiled operators.

import sglang.srt.entrypoints.engine  # noqa: F401
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.models.gpt_oss import GptOssForCausalLM
from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM
from sglang.srt.models.registry import ModelRegistry

ModelRegistry.models |= {m.__name__: m for m in (GptOssForCausalLM, Qwen3MoeForCausalLM)}
ModelRegistry._default_models_loaded = True

# SGLang wants a NUMA node for each rank, and has compiled code bind the threads to it.
bootstrap._bind_threads_if_cpu = lambda device: None

# A spawned scheduler would import all this again.
multiprocessing.set_start_method("fork", force=True)
multiprocessing.set_start_method = lambda *_, **__: None

# gpt-oss refuses torch's attention by name, as it has no sinks. The tests' model needs none.
ATTENTION_BACKENDS["intel_amx"] = TorchNativeAttnBackend
_attend = TorchNativeAttnBackend.forward
TorchNativeAttnBackend.forward = lambda *arguments, sinks=None, **rest: _attend(*arguments, **rest)

SETTINGS = {
    "device": "cpu",
    "attention_backend": "intel_amx",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "context_length": 128,
    "max_total_tokens": 1024,
    "max_running_requests": 4,
    "disable_radix_cache": True,
    "disable_overlap_schedule": True,
    "log_level": "info",
}


def keep_to_this_machine(folder):
    """torch's TCP store would listen on every address."""
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
