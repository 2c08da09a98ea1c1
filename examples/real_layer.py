"""MXFP4 products on a real model's feed-forward weights, with the activations of a real prompt.

python examples/real_layer.py                            # downloads the model, 270 MB
python examples/real_layer.py --save layer.safetensors   # also keeps one layer
python examples/real_layer.py --load layer.safetensors   # needs neither network nor transformers
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import nybl

PROMPT = (
    "A lighthouse keeper on a remote island notices that the lamp has begun to turn more slowly "
    "each night. She has a tool box, a radio that only receives, and enough oil for eleven days. "
    "The supply boat comes every three weeks, and it last called on the 4th of March. Explain, "
    "step by step, what could be wrong with the mechanism, how she could find the cause, and what "
    "she should do first. Then write a short Python function that takes the date of the last "
    "delivery and returns the number of days that she must go without oil."
)
INPUT_OF = {"gate": "x", "up": "x", "down": "h"}
TIERS = {"INT8": 3, "FP8": 14}  # The widest span of scale bytes in a row that each holds exactly.
KERNEL_ERROR = 2e-5

Layer = dict[str, Tensor]
"""The three matrices, and the activations `x` and `h` that reach them."""


def run_model(name: str) -> list[Layer]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    layers = []
    for block in model.model.layers:
        layer: Layer = {}
        layers.append(layer)
        for matrix, activations in INPUT_OF.items():
            linear = getattr(block.mlp, f"{matrix}_proj")
            layer[matrix] = linear.weight.bfloat16()
            linear.register_forward_pre_hook(
                lambda _, args, to=layer, key=activations: to.update({key: args[0][0].bfloat16()})
            )
    chat = [{"role": "user", "content": PROMPT}]
    model(**AutoTokenizer.from_pretrained(name).apply_chat_template(chat, return_tensors="pt"))
    return layers


def microseconds(call: Callable[[], Tensor]) -> float:
    on_gpu = call().is_cuda
    calls = 20 if on_gpu else 1
    if on_gpu:  # Products this small take less time than Python does to launch them.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(calls):
                call()
    times = []
    for _ in range(21):
        start = time.perf_counter()
        if on_gpu:
            graph.replay()
            torch.cuda.synchronize()
        else:
            call()
        times.append(1e6 * (time.perf_counter() - start) / calls)
    return statistics.median(times)


def exact(operand: Tensor | nybl.MXFP4) -> Tensor:
    return (operand if isinstance(operand, Tensor) else nybl.dequantize(operand)).double()


def row_errors(result: Tensor, expected: Tensor) -> Tensor:
    return (result - expected).norm(dim=-1) / expected.norm(dim=-1)


def multiply(layer: Layer, device: str) -> bool:
    """Kernel error is against float64 on the quantised operands; quantisation error is theirs."""
    print("matrix  M × N × K         mode           kernel error  quantisation error  µs")
    correct = True
    for matrix, activations in INPUT_OF.items():
        x, w = layer[activations].to(device), layer[matrix].to(device)
        quantized_w = nybl.quantize(w)
        packed = nybl.pack(quantized_w)
        for mode, operand in (("BF16 × MXFP4", x), ("MXFP4 × MXFP4", nybl.quantize(x))):
            ideal = exact(operand) @ exact(quantized_w).T
            kernel = row_errors(nybl.gemm(operand, packed, out_dtype=torch.float32), ideal).max()
            quantization = row_errors(ideal, exact(x) @ exact(w).T).mean()
            duration = microseconds(lambda x=operand, w=packed: nybl.gemm(x, w))
            shape = f"{len(x)} × {len(w)} × {w.shape[1]}"
            print(
                f"{matrix:8}{shape:18}{mode:15}{kernel:<14.1e}{quantization:<20.3f}{duration:.1f}"
            )
            correct &= bool(kernel <= KERNEL_ERROR)
    return correct


def spans(matrix: Tensor) -> Tensor:
    """Each row's largest minus its smallest scale byte, blocks of zeros not counted."""
    q = nybl.quantize(matrix)
    zeros = (q.codes & 0x77).unflatten(-1, (-1, 16)).amax(-1) == 0
    scales = q.scales.int()
    widths = scales.masked_fill(zeros, 0).amax(-1) - scales.masked_fill(zeros, 255).amin(-1)
    return widths.clamp(min=0)


def print_tiers(layers: list[Layer]) -> None:
    print(f"\nShare that fits each tier, over {len(layers)} layer(s); BF16 holds the rest")
    print(f"{'':18}{'INT8 rows':11}{'FP8 rows':11}{'INT8 whole':12}{'FP8 whole':11}widest span")
    for kind, names in (("weights", ("gate", "up", "down")), ("activations", ("x", "h"))):
        for name in names:
            by_layer = [spans(layer[name]) for layer in layers]
            rows, widest = torch.cat(by_layer), torch.stack([each.max() for each in by_layer])
            shares = [(s <= most).float().mean() for s in (rows, widest) for most in TIERS.values()]
            cells = "{:<11.2%}{:<11.2%}{:<12.0%}{:<11.0%}".format(*shares)
            print(f"{f'{kind}, {name}':18}{cells}{rows.max()}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layer", type=int, help="the one to multiply (default: the middle one)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", metavar="FILE")
    parser.add_argument("--load", metavar="FILE")
    options = parser.parse_args()

    layers = [load_file(options.load)] if options.load else run_model(options.model)
    index = len(layers) // 2 if options.layer is None else options.layer
    if not 0 <= index < len(layers):
        parser.error(f"--layer must be from 0 to {len(layers) - 1}")
    if options.save:
        save_file(layers[index], options.save)
    print(f"{options.load or f'{options.model}, layer {index}'}, on {options.device}")
    correct = multiply(layers[index], options.device)
    print_tiers(layers)
    if not correct:
        raise SystemExit(f"a kernel error is above {KERNEL_ERROR}")


if __name__ == "__main__":
    main()
