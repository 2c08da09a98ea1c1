"""Whole models in SGLang's engine, against transformers."""

import pytest
import sglang_on_cpu
from sglang.srt.entrypoints.engine import Engine
from small_models import PROMPTS, STEPS, VOCABULARY, assert_agrees, assert_loopback_only, reports

TAKEN = 'nybl runs 2 of 2 expert layers, at precision "full"'


@pytest.fixture
def start(tmp_path):
    def start(folder, **settings):
        sglang_on_cpu.keep_to_this_machine(tmp_path)
        return Engine(model_path=folder, **sglang_on_cpu.SETTINGS | settings)

    return start


def complete(engine):
    greedy = {"temperature": 0, "max_new_tokens": STEPS, "ignore_eos": True}
    every_token = {"return_logprob": True, "token_ids_logprob": list(range(VOCABULARY))}
    # One at a time, since requests that are sent together are batched as they happen to arrive.
    results = [engine.generate(input_ids=p, sampling_params=greedy, **every_token) for p in PROMPTS]
    steps = [result["meta_info"]["output_token_ids_logprobs"] for result in results]
    return [
        (result["output_ids"], [[logprob for logprob, *_ in step] for step in text])
        for result, text in zip(results, steps, strict=True)
    ]


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_one_rank_and_reload(checkpoint, start, log, kind):
    (first, model), (second, second_model) = (checkpoint(kind, seed, False) for seed in (0, 1))
    engine = start(first)
    before = complete(engine)
    assert_agrees(model, before)
    assert reports(log) == [TAKEN]
    assert_loopback_only()

    assert engine.update_weights_from_disk(second)[0]
    assert_agrees(second_model, complete(engine))
    assert engine.update_weights_from_disk(first)[0]
    assert complete(engine) == before


@pytest.mark.parametrize("kind, expert_ranks", [("qwen3_moe", 2), ("gpt_oss", 1)])
def test_two_ranks(checkpoint, start, log, kind, expert_ranks):
    folder, model = checkpoint(kind, sinks=False)
    engine = start(folder, tp_size=2, ep_size=expert_ranks)
    assert_agrees(model, complete(engine))
    assert reports(log) == [TAKEN, TAKEN]
    assert_loopback_only()
