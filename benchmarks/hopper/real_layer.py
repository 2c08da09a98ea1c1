"""Saves the inputs and first weights of a real model's expert layer, for the benchmark's --real.

python benchmarks/hopper/real_layer.py README.md layer.pt
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS, FEATURES = 512, 8192


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="what the model reads")
    parser.add_argument("out", type=Path)
    parser.add_argument("--layer", type=int, default=12)
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    text = options.text.read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :TOKENS]
    layer = model.model.layers[options.layer].block_sparse_moe
    inputs: list[Tensor] = []
    layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    with torch.no_grad():
        model(ids)
    weights = max(layer.parameters(), key=torch.numel).detach().flatten(0, 1)[:FEATURES]
    with options.out.open("xb") as file:
        torch.save({"x": inputs[0].clone(), "w": weights.clone()}, file)


if __name__ == "__main__":
    main()
