"""What each format costs a model in accuracy and memory, with and without calibration. Linux only.

Each row is measured in a process of its own. Calibration sees the start of the text, and the
perplexity is that of its middle. Rows are printed as they finish.
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer

import nybl

WINDOW = 512
FORMATS = ["fp8", "nvfp4", "int4", "mxfp4"]


def anonymous_bytes() -> int:
    """Not the weights that are mapped from a file, which the system can drop."""
    found = re.search(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def with_peak(load: Callable[[], Any]) -> tuple[Any, int]:
    samples, done = [anonymous_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(anonymous_bytes())

    threading.Thread(target=sample, daemon=True).start()
    result = load()
    done.set()
    return result, max(*samples, anonymous_bytes()) - samples[0]


def accuracy(model: Any, windows: Tensor, folder: Path) -> tuple[float, float]:
    """Perplexity, and the mean KL divergence from the first model that was given `folder`."""
    sums = torch.zeros(2)
    for index, window in enumerate(windows):
        ours = model(window[None], use_cache=False).logits[0].float().log_softmax(-1)
        if not (file := folder / f"{index}.pt").exists():
            torch.save(ours, file)
        divergence = F.kl_div(ours, torch.load(file), reduction="batchmean", log_target=True)
        sums += torch.stack([F.nll_loss(ours[:-1], window[1:]), divergence]) / len(windows)
    return float(sums[0].exp()), float(sums[1])


def check_saving(model: Any, prompt: Tensor) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        again = nybl.from_pretrained(folder, progress=False)
        if not torch.equal(again(prompt).logits, model(prompt).logits):
            raise RuntimeError("the saved model has other logits")


def measure(
    options: argparse.Namespace, unseen: Tensor, folder: Path, format: Any, seen: Tensor | None
) -> None:
    torch.set_grad_enabled(False)
    batches = None if seen is None else [{"input_ids": seen, "logits_to_keep": 1}]
    start = time.process_time()
    # Most CPUs are slow at torch's BF16, so nybl runs the experts in calibration too.
    more: dict[str, Any] = {"experts_implementation": "nybl"} if batches else {}
    model, peak = with_peak(
        partial(
            nybl.from_pretrained, options.model, format, calibration=batches, progress=False, **more
        )
    )
    seconds = time.process_time() - start
    if model.nybl_report.left_alone:
        raise RuntimeError(str(model.nybl_report))
    if format and seen is None:
        check_saving(model, unseen[:1, :4])
    size = model.get_memory_footprint()
    perplexity, divergence = accuracy(model.float(), unseen, folder)
    plainly = sum(map(len, model.nybl_report.uncalibrated.values()))
    calibrated = "No" if seen is None else f"All but {plainly}"
    print(
        f"| {(format or 'floats').upper()} | {calibrated} | {perplexity:.2f} | {divergence:.4f} | "
        f"{size / 1e9:.2f} | {peak / 1e9:.2f} | {seconds:.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--text", type=Path, help="default: the Python reference in pydoc_data")
    parser.add_argument("--windows", type=int, default=2, help=f"of {WINDOW} tokens each")
    parser.add_argument("--calibration-windows", type=int, default=4)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--jobs", type=int, default=1, help="rows to measure at once")
    options = parser.parse_args()

    text = options.text.read_text() if options.text else "\n\n".join(topics.values())
    text = "\n\n".join(dict.fromkeys(text.split("\n\n")))  # No paragraph may be in both parts.
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < 2 * WINDOW * max(options.windows, options.calibration_windows):
        parser.error(f"the text has only {len(tokens)} tokens")
    seen = tokens[: WINDOW * options.calibration_windows].view(-1, WINDOW)
    unseen = tokens[len(tokens) // 2 :][: WINDOW * options.windows].view(-1, WINDOW)

    print(f"{options.model}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| Format | Calibrated | Perplexity | KL | Size, GB | Peak, GB | Loading, CPU s |")
    print("|---|---|---|---|---|---|---|", flush=True)
    rows = [(format, batch) for batch in (seen, None) for format in options.formats]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["nybl.integrations.transformers._quantizer"])
    with (
        tempfile.TemporaryDirectory() as folder,
        context.Pool(options.jobs, maxtasksperchild=1) as pool,
    ):
        run = partial(measure, options, unseen, Path(folder))
        pool.apply(run, (None, None))
        pool.starmap(run, rows, chunksize=1)


if __name__ == "__main__":
    main()
