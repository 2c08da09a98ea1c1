"""Imported for its effect: lets vLLM's CUDA wheel run its real engine on a CPU.

That wheel lacks the compiled CPU operators, so those that greedy decoding needs are given here in
plain torch. Scheduler, loaders, models, routers, expert layers and server stay vLLM's own.
"""

import os

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}

from itertools import pairwise

import torch
import torch.nn.functional as F
import vllm.utils.system_utils
import vllm.v1.worker.cpu.standalone_model_runner
import vllm.v1.worker.cpu_worker
from vllm import ModelRegistry, _cpu_ops, triton_utils
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
from vllm.model_executor.models.granitemoe import GraniteMoeForCausalLM
from vllm.model_executor.models.mixtral import MixtralForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.platforms.cpu import CpuPlatform


def _operator(function):
    setattr(_cpu_ops, function.__name__, function)


def _batch(requests, starts):
    """For each request: its place in the batch, its row in the state, and its tokens' slice."""
    spans = [slice(*ends) for ends in pairwise(starts.tolist())]
    return zip(range(len(requests)), requests.tolist(), spans, strict=False)


def _positions(first, span):
    return int(first) + torch.arange(span.stop - span.start)


@_operator
def gather_block_table_cpu(block_table, output, requests, *_):
    output[: len(requests)] = block_table[requests.long()]


@_operator
def compute_slot_mapping_cpu(block_table, slots, requests, starts, positions, size, enabled, pad):
    slots[:] = pad
    if enabled:
        rows = requests.long().repeat_interleave(starts[: len(requests) + 1].diff())
        used = positions[: len(rows)]
        slots[: len(rows)] = block_table[rows, used // size].long() * size + used % size


@_operator
def prepare_prefill_inputs_cpu(input_ids, _, requests, starts, texts, prompt_lengths, computed):
    for _, row, span in _batch(requests, starts):
        if computed[row] < prompt_lengths[row]:
            input_ids[span] = texts[row, _positions(computed[row], span)]


@_operator
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths[:] = 0
    for place, row, span in _batch(requests, starts):
        positions[span] = _positions(computed[row], span)
        lengths[place] = positions[span.stop - 1] + 1


@_operator
def combine_sampled_and_draft_tokens_cpu(input_ids, requests, last, starts, lengths, prompts, *_):
    rows, ends = requests.long(), starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(rows)] > prompts[rows]
    input_ids[ends[decoding]] = last[rows[decoding]].flatten().to(input_ids.dtype)
    return ends


@_operator
def post_update_cpu(requests, computed, last, _bins, sampled, counts, _, starts, texts, lengths):
    for place, row, span in _batch(requests, starts):
        computed[row] += span.stop - span.start
        for token in sampled[place, : counts[place]].tolist():
            texts[row, lengths[row]] = last[row] = token
            lengths[row] += 1


@_operator
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@_operator
def cpu_attn_get_scheduler_metadata(**_):
    return torch.zeros(1)


@_operator
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    (tokens,), size = torch.where(slots >= 0), key_cache.shape[2]
    blocks, places = slots[tokens] // size, slots[tokens] % size
    key_cache[blocks, :, places], value_cache[blocks, :, places] = key[tokens], value[tokens]


@_operator
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, block_table, **given):
    window, sinks = given["sliding_window"], given["s_aux"]
    for place, length, span in _batch(given["seq_lens"], given["query_start_loc"]):
        q = query[span].transpose(0, 1).float()
        first = max(0, length - q.shape[1] - window + 1) if window > 0 else 0
        seen, size = torch.arange(first, length), key_cache.shape[2]
        k, v = (
            cache[block_table[place, seen // size], :, seen % size].transpose(0, 1).float()
            for cache in (key_cache, value_cache)
        )
        age = seen[-q.shape[1] :, None] - seen
        visible = (age >= 0) & (age < (window if window > 0 else length))
        mask = torch.where(visible, 0.0, -torch.inf).expand(len(q), -1, -1)
        if sinks is not None:  # One more key, with a given score and no value.
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
            mask = torch.cat([mask, sinks.float().view(-1, 1, 1).expand(-1, q.shape[1], 1)], -1)
        attended = F.scaled_dot_product_attention(
            q, k, v, mask, scale=given["scale"], enable_gqa=True
        )
        output[span] = attended.transpose(0, 1)


def _silu_experts(out, x, gate_up, down, _gate_up_bias, _down_bias, weights, ids, *_):
    """vLLM's own kernel, for the layers that stay with it."""
    gate, up = (gate_up[ids].float() @ x.float()[:, None, :, None]).chunk(2, dim=2)
    outputs = (down[ids].float() @ (F.silu(gate) * up)).squeeze(-1)
    out[:] = (weights[..., None] * outputs).sum(1)


def _fork():
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


cpu_moe.cpu_fused_moe = _silu_experts
cpu_moe.cpu_prepack_moe_weight = lambda weights, isa: weights
torch.ops._C.init_cpu_memory_env = lambda nodes: None

# On x86 the platform asks for triton-cpu. The runner that it has for other CPUs needs no Triton.
triton_utils.HAS_TRITON = True
CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda cls: True)
CpuPlatform.register_triton_kernel_overrides = classmethod(lambda cls: None)

# A spawned worker, or the process that inspects a model's class, would import all this again.
vllm.utils.system_utils._maybe_force_spawn = _fork
for _model in (GptOssForCausalLM, GraniteMoeForCausalLM, MixtralForCausalLM, Qwen3MoeForCausalLM):
    ModelRegistry.register_model(_model.__name__, _model)

SETTINGS = {
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 26,
    "enable_prefix_caching": False,
    "compilation_config": {"custom_ops": ["none"]},
}
