"""What bfloat16 and int8 cost in quality on the native back end, against float32, on a text such as WikiText-2."""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from benchmarks.direct import MAX_ROWS, Run, build, make_batch
from tierserve.model.blocks import Network
from tierserve.model.describe import describe
from tierserve.model.lineup import DType
from tierserve.model.source import open_model


def log_probabilities(network: Network, dtype: DType, threads: int, windows: list[list[int]]) -> Tensor:
    """Of each token after the first of its window, at the top tier."""
    backend, top = build(network, dtype, threads), network.spec.tiers[-1].index
    found = []
    for window in tqdm(windows, desc=dtype, disable=None, leave=False):
        for start in range(0, len(window) - 1, MAX_ROWS):
            ids = window[start : start + MAX_ROWS + 1]
            batch = make_batch(network.spec, [Run(top, start, len(ids) - 1)], ids[:-1], every_row=True)
            for logits, target in zip(backend.forward(batch, None), ids[1:], strict=True):
                found.append(float(logits[target] - logits.logsumexp(0)))
    return torch.tensor(found, dtype=torch.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=1024, help="tokens scored in each window")
    parser.add_argument("--windows", type=int, help="score only this many, spread evenly through the text")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    model = open_model(args.model)
    ids = model.vocabulary.tokenizer.encode(args.text.read_text("utf-8-sig"), add_special_tokens=False).ids
    windows = [ids[start : start + args.context + 1] for start in range(0, len(ids) - 1, args.context)]
    if args.windows and args.windows < len(windows):
        windows = [windows[index] for index in np.arange(args.windows) * len(windows) // args.windows]

    network = describe(model)
    exact = log_probabilities(network, "float32", args.threads, windows)
    print(f"{model.name}: {len(exact):,} of {len(ids):,} tokens, in windows of {args.context:,}\n")
    print("| Type | Perplexity | Rise | Mean error of a log-probability |\n| --- | --- | --- | --- |")
    print(f"| float32 | {math.exp(-exact.mean()):.3f} | | |")
    for dtype in ("bfloat16", "int8"):
        found = log_probabilities(network, dtype, args.threads, windows)
        rise, error = math.expm1((exact - found).mean()), (found - exact).abs().mean()
        print(f"| {dtype} | {math.exp(-found.mean()):.3f} | {rise:+.2%} | {error:.3f} |", flush=True)


if __name__ == "__main__":
    main()
