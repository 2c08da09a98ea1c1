"""Accuracy and speed of a dense model on the CPU, before and after `nybl.accelerate`."""

import argparse
import copy
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from generation import Clock, medians, tokens_per_second
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import nybl

WINDOW, PROMPT_TOKENS, DECODE_STEPS, ROUNDS = 512, 128, 8, 5
VARIANTS = {  # The model's type, and `accelerate`'s arguments.
    "torch FP32": (torch.float32, None),
    "torch BF16": (torch.bfloat16, None),
    "nybl BF16": (torch.bfloat16, {}),
    "nybl MXFP4": (torch.bfloat16, {"quantize": "mxfp4"}),
    "nybl MXFP4, fast": (torch.bfloat16, {"quantize": "mxfp4", "precision": "fast"}),
    "nybl MXFP4, fast, FP32 model": (torch.float32, {"quantize": "mxfp4", "precision": "fast"}),
}


def accuracy(models: dict[str, torch.nn.Module], windows: Tensor) -> dict[str, list[float]]:
    """Perplexity, and the mean relative distance of a token's logits from the first model's."""
    sums = {name: torch.zeros(2) for name in models}
    for window in windows:
        reference = None
        for name, model in models.items():
            logits = model(window[None]).logits[0].float()
            reference = logits if reference is None else reference
            distance = (logits - reference).norm(dim=-1) / reference.norm(dim=-1)
            sums[name] += torch.stack([F.cross_entropy(logits[:-1], window[1:]), distance.mean()])
    means = {name: total / len(windows) for name, total in sums.items()}
    return {name: [float(loss.exp()), float(distance)] for name, (loss, distance) in means.items()}


def speed(
    models: dict[str, torch.nn.Module], prompt: Tensor, clock: Clock
) -> dict[str, list[float]]:
    """The models take turns, since a shared machine's speed drifts."""
    rounds = [
        {
            name: tokens_per_second(model, prompt, DECODE_STEPS, clock)
            for name, model in models.items()
        }
        for _ in range(ROUNDS)
    ]
    return {name: medians([each[name] for each in rounds]) for name in models}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: the Python reference in pydoc_data")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens each")
    parser.add_argument("--only", choices=["accuracy", "speed"])
    parser.add_argument("--cpu-time", action="store_true", help="one thread, on a busy machine")
    options = parser.parse_args()
    clock = time.thread_time if options.cpu_time else time.perf_counter
    if options.cpu_time:
        torch.set_num_threads(1)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < WINDOW * options.windows:
        parser.error(f"the text has only {len(tokens)} tokens")
    windows = tokens[: WINDOW * options.windows].view(-1, WINDOW)

    load = AutoModelForCausalLM.from_pretrained
    originals = {t: load(options.model, dtype=t) for t in (torch.float32, torch.bfloat16)}
    models = {}
    for name, (dtype, arguments) in VARIANTS.items():
        models[name] = originals[dtype]
        if arguments is not None:
            models[name] = copy.deepcopy(originals[dtype])
            report = nybl.accelerate(models[name], progress=False, **arguments)
            if report.left_alone:
                raise SystemExit(str(report))

    print(f"{options.model}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    if options.only != "speed":
        print("\n| Model | Perplexity | Logits' distance from FP32 |\n|---|---|---|")
        for name, (perplexity, distance) in accuracy(models, windows).items():
            print(f"| {name} | {perplexity:.2f} | {distance:.4f} |")
        chat = [{"role": "user", "content": "Why is the sky blue?"}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        for name in ("nybl BF16", "nybl MXFP4"):
            reply = models[name].generate(**inputs, max_new_tokens=32, do_sample=False)
            print(f"\n{name}: {tokenizer.decode(reply[0, inputs.input_ids.shape[1] :])}")
    if options.only != "accuracy":
        print("\n| Model | Prefill, tokens/s | Decode, tokens/s |\n|---|---|---|")
        for name, (prefill, decode) in speed(models, windows[:1, :PROMPT_TOKENS], clock).items():
            print(f"| {name} | {prefill:.0f} | {decode:.1f} |")


if __name__ == "__main__":
    main()
