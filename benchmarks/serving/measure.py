"""Starts one vLLM engine in this process, and times it."""

import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from random_models import SHAPES, write_config
from vllm import LLM, SamplingParams

CONTEXT, STEPS, BATCH, PREFILL = 128, 96, 32, 8192
_request_ids = itertools.count()


def start(model: str, layers: int | None = None, **settings: Any) -> LLM:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # So that single steps can be timed.
    defaults = {
        "skip_tokenizer_init": True,
        "max_model_len": PREFILL + 64,
        "max_num_batched_tokens": PREFILL,
        "max_num_seqs": BATCH,
        "enable_prefix_caching": False,
        "compilation_config": {"cudagraph_capture_sizes": [1, BATCH]},
    }
    if model not in SHAPES:
        return LLM(model, **defaults | settings)
    with tempfile.TemporaryDirectory() as folder:
        write_config(model, Path(folder), layers)
        return LLM(folder, load_format="random", **defaults | settings)


def prompts(llm: LLM, count: int, length: int) -> list[dict[str, list[int]]]:
    random = torch.Generator().manual_seed(count)
    tokens = torch.randint(llm.model_config.get_vocab_size(), (count, length), generator=random)
    return [{"prompt_token_ids": row} for row in tokens.tolist()]


def greedy(tokens: int, **more: Any) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **more)


def decode_seconds(llm: LLM, batch: int) -> float:
    """Of one step, away from the start and the end, where the batch is not full."""
    engine, finished = llm.llm_engine, []
    for prompt in prompts(llm, batch, CONTEXT):
        engine.add_request(f"decode-{next(_request_ids)}", prompt, greedy(STEPS))
    while engine.has_unfinished_requests():
        if engine.step():
            finished.append(time.perf_counter())
    steady = finished[8:-4]
    return (steady[-1] - steady[0]) / (len(steady) - 1)


def prefill_seconds(llm: LLM, length: int) -> float:
    prompt = prompts(llm, 1, length)
    begin = time.perf_counter()
    llm.generate(prompt, greedy(1), use_tqdm=False)
    return time.perf_counter() - begin


def milliseconds(llm: LLM, repeats: int = 3) -> dict[str, float]:
    """Medians, after one run that is not counted."""
    cases = {
        "Decode, batch 1": (decode_seconds, 1),
        f"Decode, batch {BATCH}": (decode_seconds, BATCH),
        f"Prefill, {PREFILL:,} tokens": (prefill_seconds, PREFILL),
    }
    return {
        name: 1e3 * statistics.median([seconds(llm, size) for _ in range(1 + repeats)][1:])
        for name, (seconds, size) in cases.items()
    }


def continuations(llm: LLM, batch: list[Any]) -> list[list[tuple[int, float]]]:
    """For each prompt, eight greedy tokens with their log-probabilities."""
    results = llm.generate(batch, greedy(8, logprobs=0), use_tqdm=False)
    steps = [result.outputs[0].logprobs for result in results]
    return [[(t, p.logprob) for step in text for t, p in step.items()] for text in steps]


def expert_kernels(llm: LLM) -> str:
    model = llm.llm_engine.model_executor.driver_worker.get_model()
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    kernels = (getattr(method, "moe_kernel", None) for method in methods)
    return ", ".join(sorted({type(kernel.fused_experts).__name__ for kernel in kernels if kernel}))


def measure(model: str, layers: int | None, settings: dict[str, Any]) -> dict[str, Any]:
    llm = start(model, layers, **settings)
    return {
        "kernels": expert_kernels(llm),
        "continuations": continuations(llm, prompts(llm, BATCH, CONTEXT)),
        "milliseconds": milliseconds(llm),
    }
