"""gpt-oss-20b with random weights: transformers' BF16 default, then nybl with MXFP4 experts.

The BF16 model needs a card with 60 GB.
"""

import argparse

import torch
from generation import medians, tokens_per_second
from transformers import AutoModelForCausalLM, GptOssConfig

import nybl

GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}  # The rest is as in the 120b.
TINY = {
    "num_hidden_layers": 2,
    "num_local_experts": 8,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 8,
    "vocab_size": 256,
}
WORKLOADS = ((1, 1024), (8, 128))  # Sequences, and tokens in each prompt.
DECODE_STEPS, ROUNDS = 16, 5
LAYER_ERROR = 2e-2  # transformers rounds to BF16 after every step of the layer.


def random_model(sizes: dict[str, int], device: str) -> torch.nn.Module:
    """Its experts' values fit MXFP4, as a real checkpoint's do, so both runs are one model."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(GptOssConfig(**sizes), dtype=torch.bfloat16)
    for layer in model.model.layers:
        for weight in (layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj):
            rounded = nybl.dequantize(nybl.quantize(weight.mT.contiguous()), weight.dtype)
            weight.copy_(rounded.mT)
    return model.eval()


def measure(name: str, model: torch.nn.Module, prompts: list[torch.Tensor]) -> None:
    on_gpu = model.device.type == "cuda"
    for prompt in prompts:
        tokens_per_second(model, prompt, 2)  # Warms up.
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        runs = [tokens_per_second(model, prompt, DECODE_STEPS) for _ in range(ROUNDS)]
        peak = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else float("nan")
        prefill, decode = medians(runs)
        work = " × ".join(map(str, prompt.shape))
        print(f"| {name} | {work} | {prefill:,.0f} | {decode:.1f} | {peak:.1f} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="a tiny model on the CPU")
    dry_run = parser.parse_args().dry_run
    if not (dry_run or torch.cuda.is_available()):
        parser.error("no GPU was found")
    device = "cpu" if dry_run else "cuda"
    model = random_model(TINY if dry_run else GPT_OSS_20B, device)
    config = model.config
    prompts = [
        torch.randint(config.vocab_size, (sequences, 8 if dry_run else length), device=device)
        for sequences, length in WORKLOADS
    ]
    x = torch.randn(1, 64, config.hidden_size, device=device, dtype=torch.bfloat16)
    expected = [layer.mlp(x)[0].float() for layer in model.model.layers]

    card = "CPU" if dry_run else torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, {model.num_parameters() / 1e9:.1f}B parameters")
    print("| Model | Prompts | Prefill, tokens/s | Decode, tokens/s | Peak memory, GB |")
    print("|---|---|---|---|---|")
    measure(f"transformers BF16 ({config._experts_implementation})", model, prompts)
    report = nybl.accelerate(model, "mxfp4", progress=False)
    if report.left_alone:
        raise SystemExit(str(report))
    measure("nybl MXFP4", model, prompts)

    errors = [
        (layer.mlp(x)[0] - before).norm(dim=-1) / before.norm(dim=-1)
        for layer, before in zip(model.model.layers, expected, strict=True)
    ]
    worst = torch.cat(errors).max()
    print(f"\nEach expert layer is within {worst:.1e} of transformers' in every row.")
    if not worst <= LAYER_ERROR:
        raise SystemExit(f"that is above {LAYER_ERROR}")


if __name__ == "__main__":
    main()
