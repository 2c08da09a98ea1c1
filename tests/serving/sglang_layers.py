"""Makes single expert layers in SGLang."""

import tempfile

import sglang_on_cpu
import torch
import transformers
from sglang.srt import runtime_context
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from single_layers import EXPERTS, HIDDEN, TOP_K, WIDTH


def start(**settings):
    load_plugins()
    with tempfile.TemporaryDirectory() as folder:
        transformers.Qwen3MoeConfig(architectures=["Qwen3MoeForCausalLM"]).save_pretrained(folder)
        sglang_on_cpu.keep_to_this_machine(folder)
        arguments = ServerArgs(model_path=folder, **sglang_on_cpu.SETTINGS | settings)
        ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
        runtime_context.publish(arguments, role="scheduler", ranks=ranks)
        bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=0)
    initialize_moe_config()


def make(server=None, hidden=HIDDEN, width=WIDTH, **keywords):
    if not torch.distributed.is_initialized():
        start(**server or {})
    keywords |= {"params_dtype": torch.bfloat16, "prefix": "layers.0.mlp.experts"}
    return FusedMoE(EXPERTS, hidden, width, layer_id=0, top_k=TOP_K, **keywords)


def run(layer, source):
    assert type(layer.quant_method).__name__ == "NyblMoEMethod"
    return layer(source.x.clone(), StandardTopKOutput(source.weights, source.ids, None))
