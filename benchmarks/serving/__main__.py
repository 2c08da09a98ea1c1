"""Times a model on one GPU in vLLM, first stock and then with nybl, and compares their outputs."""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import report
from measure import SHAPES, measure


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks/serving", description=__doc__)
    parser.add_argument(
        "model", help=f"a folder or a Hugging Face name; for random weights, {' or '.join(SHAPES)}"
    )
    parser.add_argument("--layers", type=int, help="of a model with random weights")
    parser.add_argument("--engine", type=json.loads, default={}, help="keywords of LLM, as JSON")
    args = parser.parse_args()
    if args.layers is not None and args.model not in SHAPES:
        parser.error("--layers needs a model with random weights")

    results = []
    for switch in "01":
        os.environ["NYBL_SERVE"] = switch
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results.append(process.submit(measure, args.model, args.layers, args.engine).result())
    stock, ours = results
    if "NyblExperts" not in ours["kernels"]:
        sys.exit("nybl ran no layer. vLLM's log says why, unless nybl is not installed beside it.")
    print(report.table(stock, ours))
    print(report.agreement(stock["continuations"], ours["continuations"]))


if __name__ == "__main__":
    main()
