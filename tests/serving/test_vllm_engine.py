"""Whole models in vLLM's engine, against transformers."""

import json
import multiprocessing
import os
import socket
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers
import vllm_on_cpu
from huggingface_hub import snapshot_download
from small_models import (
    PROMPTS,
    STEPS,
    VOCABULARY,
    assert_agrees,
    assert_loopback_only,
    expected_logprobs,
    reports,
)
from vllm import LLM, SamplingParams, envs

import nybl

KINDS = ["qwen3_moe", "gpt_oss"]
TAKEN = 'nybl runs 2 of 2 expert layers, at precision "full"'


def start(folder, **settings):
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # For `apply_model`.
    defaults = {"skip_tokenizer_init": True, "max_logprobs": VOCABULARY}
    return LLM(folder, **vllm_on_cpu.SETTINGS | defaults | settings)


def complete(llm):
    greedy = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, logprobs=VOCABULARY)
    results = llm.generate([{"prompt_token_ids": p} for p in PROMPTS], greedy, use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    return [
        (list(o.token_ids), [[step[i].logprob for i in range(VOCABULARY)] for step in o.logprobs])
        for o in outputs
    ]


def layers(model):
    return [module for module in model.modules() if "RoutedExperts" in type(module).__name__]


def shard(model):
    """[experts, width, hidden] of what nybl runs on this rank."""
    return tuple(layers(model)[0].quant_method.nybl_experts.ffn.up.shape)


def weight_format(model):
    return layers(model)[-1].quant_method.nybl_experts.ffn.up.format


def addresses(model):
    return [p.data_ptr() for layer in layers(model) for p in layer.parameters()]


@pytest.mark.parametrize("kind, dtype", [*((k, "bfloat16") for k in KINDS), (KINDS[0], "float16")])
def test_one_rank(checkpoint, log, kind, dtype):
    folder, model = checkpoint(kind)
    assert_agrees(model, complete(start(folder, dtype=dtype)))
    assert reports(log) == [TAKEN]


@pytest.mark.parametrize(
    "kind, by_expert, shards",
    [
        ("qwen3_moe", False, [(8, 40, 128), (8, 40, 128)]),
        ("qwen3_moe", True, [(4, 80, 128), (4, 80, 128)]),
        ("gpt_oss", False, [(6, 64, 128), (6, 32, 128)]),
        ("gpt_oss", True, [(3, 96, 128), (3, 96, 128)]),
    ],
)
def test_two_ranks(checkpoint, log, kind, by_expert, shards):
    folder, model = checkpoint(kind)
    llm = start(folder, tensor_parallel_size=2, enable_expert_parallel=by_expert)
    assert llm.apply_model(shard) == shards
    assert_agrees(model, complete(llm))
    assert reports(log) == [TAKEN]
    assert_loopback_only()


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("kind", KINDS)
def test_reload(checkpoint, kind, mode):
    os.environ["VLLM_RELOAD_MODE"] = mode
    (first, _), (second, second_model) = checkpoint(kind), checkpoint(kind, seed=1)
    llm = start(first)
    before, places = complete(llm), llm.apply_model(addresses)

    llm.collective_rpc("reload_weights", kwargs={"weights_path": second})
    assert_agrees(second_model, complete(llm))
    assert llm.apply_model(addresses) == places

    llm.collective_rpc("reload_weights", kwargs={"weights_path": first})
    assert complete(llm) == before
    assert llm.apply_model(addresses) == places


def test_block_fp8_on_two_ranks_and_a_reload(checkpoint, log):
    os.environ |= {"VLLM_RELOAD_MODE": "direct", "NYBL_PRECISION": "full"}
    (first, model), (second, second_model) = (checkpoint("qwen3_moe in FP8", s) for s in (0, 1))
    llm = start(first, tensor_parallel_size=2)
    assert llm.apply_model(shard) == [(4, 192, 128)] * 2
    assert llm.apply_model(weight_format) == ["fp8"] * 2
    assert_agrees(model, complete(llm))
    assert reports(log) == [TAKEN]

    places = llm.apply_model(addresses)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": second})
    assert_agrees(second_model, complete(llm))
    assert llm.apply_model(addresses) == places


@pytest.mark.parametrize(
    "kind, format, skip",
    [
        *(("qwen3_moe to quantise", format, []) for format in ("mxfp4", "fp8", "nvfp4", "int4")),
        ("qwen3_moe to quantise", "int4", ["*.0"]),
        ("qwen3_moe with a dense layer", "fp8", []),  # vLLM has no other for dense ones here.
        ("granitemoe", "mxfp4", []),
        ("granitemoe", "nvfp4", ["*.0"]),
        ("mixtral", "fp8", ["*.0"]),
        ("gpt_oss", "mxfp4", []),
        ("qwen3_moe in FP8", "fp8", []),
    ],
)
@pytest.mark.filterwarnings("ignore:.*would misread")
def test_what_nybl_saved(checkpoint, log, tmp_path, kind, format, skip):
    os.environ["NYBL_PRECISION"] = "full"
    saved = nybl.from_pretrained(checkpoint(kind)[0], format, skip=skip, progress=False)
    saved.save_pretrained(tmp_path / "saved")
    saved.save_pretrained(tmp_path / "rounded", dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "rounded").float()
    llm = start(str(tmp_path / "saved"))
    assert llm.apply_model(weight_format) == [format]
    assert_agrees(model, complete(llm))
    assert reports(log) == [TAKEN.replace("2", "1") if "dense" in kind else TAKEN]


def test_a_layer_that_stays_with_vllm(checkpoint, log):
    folder, model = checkpoint("qwen3_moe")
    assert_agrees(model, complete(start(folder, dtype="float32")))
    assert reports(log) == [
        "nybl runs 0 of 2 expert layers; vLLM keeps 2 with torch.float32 activations"
    ]


def test_switched_off(checkpoint, log):
    del os.environ["NYBL_SERVE"]
    folder, model = checkpoint("qwen3_moe")
    assert_agrees(model, complete(start(folder)))
    assert "nybl_plugins" in sys.modules
    assert "nybl.integrations.vllm" not in sys.modules
    assert "NYBL_SERVE" not in envs.compile_factors()
    assert not reports(log)


def test_compiled_graphs_are_not_shared_with_stock():
    from vllm.plugins import load_general_plugins

    stock = envs.compile_factors()
    load_general_plugins()
    assert envs.compile_factors().keys() - stock.keys() == {"NYBL_SERVE", "NYBL_PRECISION"}


def test_the_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks/serving")
    import measure
    import report

    measure.SHAPES["gpt-oss-20b"] |= {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 128}
    measure.SHAPES["gpt-oss-20b"] |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    measure.CONTEXT, measure.STEPS, measure.BATCH, measure.PREFILL = 4, 16, 2, 64
    result = measure.measure("gpt-oss-20b", 1, vllm_on_cpu.SETTINGS)
    assert result["kernels"] == "NyblExperts"
    assert report.table(result, result).count("| 1.00× |") == 3
    texts = result["continuations"]
    parted = [texts[0], [(token + (i == 3), p - 0.5) for i, (token, p) in enumerate(texts[1])]]
    assert report.agreement(texts, parted).startswith("11 of 16 tokens are the same")
    assert report.agreement(texts, parted).endswith("0.5000 at most")


def _serve(folder, port):
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", "serve", folder, "--host=127.0.0.1", f"--port={port}"]
    sys.argv += ["--skip-tokenizer-init", "--enforce-eager", "--max-model-len=128"]
    sys.argv += ["--kv-cache-memory-bytes=67108864", '--compilation-config={"custom_ops":["none"]}']
    main()


def test_vllm_serve(checkpoint, log):
    folder, model = checkpoint("qwen3_moe")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = multiprocessing.get_context("fork").Process(target=_serve, args=(folder, port))
    server.start()
    while "Application startup complete" not in log.read_text():
        assert server.is_alive()
        time.sleep(0.2)
    assert_loopback_only()

    body = {"prompt": PROMPTS[0], "max_tokens": STEPS, "temperature": 0, "ignore_eos": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body | {"return_token_ids": True}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        tokens = json.load(reply)["choices"][0]["token_ids"]
    assert len(tokens) == STEPS
    assert_greedy(model, PROMPTS[0], tokens)
    assert reports(log) == [TAKEN]


def assert_greedy(model, prompt, tokens):
    """Each token is transformers' choice after those before it, or nearly tied with that."""
    logprobs = expected_logprobs(model, prompt, tokens)
    behind = logprobs.amax(-1) - logprobs[range(len(tokens)), tokens]
    print("behind transformers' choice by", behind)
    assert behind.max() <= 0.25
    assert (behind == 0).float().mean() >= 0.8


def test_granite_gives_the_text_of_transformers(log):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    llm = start(folder, skip_tokenizer_init=False)
    prompts = ["The capital of France is", "def fibonacci(n):", "Water boils at"]
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=STEPS), use_tqdm=False)
    assert reports(log) == ['nybl runs 24 of 24 expert layers, at precision "full"']
    assert "Paris" in results[0].outputs[0].text
    # In BF16, transformers' own log-probabilities are off by more than a near tie.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for result in results:
        assert_greedy(model, result.prompt_token_ids, list(result.outputs[0].token_ids))
