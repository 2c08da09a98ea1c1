"""Granite 3.1 1B through nybl: a reply, its perplexity, and one expert layer against float64.

python examples/real_model.py                            # downloads the model, 2.7 GB
python examples/real_model.py --save layer.safetensors   # also keeps the layer, 27 MB
python examples/real_model.py --load layer.safetensors   # needs neither network nor transformers
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

import nybl

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "What is the capital of Australia, and why was it built where it is?"
LAYER = "model.layers.12.block_sparse_moe.experts"
MATRICES = ("gate", "up", "down")
BOUND = 6e-3  # docs/precision.md, for `moe` in BF16.


def reply(model: Any, tokenizer: Any, length: int) -> dict[str, Tensor]:
    """Prints it, and returns one layer's MXFP4 weights with the prompt's tokens and routing."""
    experts, calls = model.get_submodule(LAYER), []
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    with experts.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
        tokens = model.generate(**prompt, max_new_tokens=length, do_sample=False)
    print(f"{QUESTION}\n> {tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :])}")

    layer, ffn = dict(zip(("x", "ids", "weights"), calls[0], strict=True)), nybl.unpack(experts.ffn)
    for name in MATRICES:
        matrix = getattr(ffn, name)
        q = matrix if isinstance(matrix, nybl.MXFP4) else nybl.quantize(matrix)
        layer[f"{name}.codes"], layer[f"{name}.scales"] = q.codes, q.scales
    return layer


def perplexity(model: Any, tokens: Tensor) -> float:
    logits = model(tokens[None], use_cache=False).logits[0].float()
    return float(F.cross_entropy(logits[:-1], tokens[1:]).exp())


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """In float64, without nybl."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()
    values = torch.cat([magnitudes, -magnitudes])[nibbles]
    return values * torch.exp2(scales.double() - 127).repeat_interleave(32, -1)


def worst_error(layer: dict[str, Tensor], device: str) -> float:
    x, ids, weights = layer["x"], layer["ids"], layer["weights"]
    matrices = [nybl.MXFP4(layer[f"{m}.codes"], layer[f"{m}.scales"]) for m in MATRICES]
    ffn = nybl.pack(nybl.FeedForward(*matrices).to(device))
    result = nybl.moe(x.to(device), ffn, ids.to(device), weights.to(device)).cpu()

    expected = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(ffn.down.shape[0]):
        gate, up, down = (decode(q.codes[expert], q.scales[expert]) for q in matrices)
        tokens, choices = torch.where(ids == expert)
        rows = x[tokens].double()
        outputs = (F.silu(rows @ gate.T) * (rows @ up.T)) @ down.T
        expected.index_add_(0, tokens, outputs * weights[tokens, choices, None].double())
    return float(((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def run_model(options: argparse.Namespace) -> dict[str, Tensor]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = nybl.from_pretrained(MODEL, quantize=None if options.bf16 else "mxfp4")
    print(f"{MODEL} on the CPU, in {model.get_memory_footprint() / 1e9:.2f} GB")
    layer = reply(model, tokenizer, options.reply_tokens)
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    tokens = tokenizer(text, truncation=True, max_length=options.tokens, return_tensors="pt")
    tokens = tokens.input_ids[0]
    print(f"Perplexity on {len(tokens)} tokens: {perplexity(model, tokens):.2f}")
    return layer


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--bf16", action="store_true", help="do not quantise the model")
    parser.add_argument("--text", type=Path, help="default: the Python reference in pydoc_data")
    parser.add_argument("--tokens", type=int, default=1024, help="of the text, for the perplexity")
    parser.add_argument("--reply-tokens", type=int, default=48)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", default=default, help="for the layer")
    parser.add_argument("--save", metavar="FILE")
    parser.add_argument("--load", metavar="FILE")
    options = parser.parse_args()

    layer = load_file(options.load) if options.load else run_model(options)
    if options.save:
        save_file({name: tensor.contiguous() for name, tensor in layer.items()}, options.save)
    error = worst_error(layer, options.device)
    print(
        f"{LAYER} in MXFP4 on {options.device}, {len(layer['x'])} tokens: "
        f"the worst row is {error:.1e} from float64"
    )
    if not error <= BOUND:
        raise SystemExit(f"that is above {BOUND}")


if __name__ == "__main__":
    main()
