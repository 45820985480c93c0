"""What each type of weight costs in quality on the native back end, against float32, on a text such as WikiText-2.

A GGUF file of the same model can stand beside them. transformers widens its weights and runs them in float32, so it
is spared the rounding of activations and KV that ours pay for.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.costs import Run, weight_bytes
from benchmarks.direct import MAX_ROWS, build, make_batch
from benchmarks.figures import Figure, table
from tierserve.model.blocks import Network
from tierserve.model.describe import describe
from tierserve.model.lineup import DType
from tierserve.model.source import open_model

Logits = Callable[[list[int]], Tensor]  # of every position of a window
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_MODEL_TARGETS = {"bfloat16": (0.002, 0.04), "int8": (0.01, 0.1)}  # the rise in perplexity, and the mean error


class Quality(NamedTuple):
    perplexity: float
    rise: float
    error: float
    kl: float

    def __str__(self) -> str:
        return f"{self.perplexity:.3f} | {self.rise:+.2%} | {self.error:.3f} | {self.kl:.4f}"


def native(network: Network, dtype: DType, threads: int) -> Logits:
    backend, top = build(network, dtype, threads), network.spec.tiers[-1].index

    def chunks(ids: list[int]) -> Iterator[Tensor]:
        for start in range(0, len(ids), MAX_ROWS):
            chunk = ids[start : start + MAX_ROWS]
            batch = make_batch(network.spec, [Run(top, start, len(chunk))], chunk, every_row=True)
            yield backend.forward(batch, None).clone()

    return lambda ids: torch.cat(list(chunks(ids)))


def gguf(path: Path, threads: int) -> Logits:
    """Needs the packages gguf and accelerate."""
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    return lambda ids: model(torch.tensor([ids])).logits[0]


def quality(logits: Logits, windows: list[list[int]], exact: list[Tensor]) -> Quality:
    """`exact` has each window's log-probabilities in float32."""
    sums = torch.zeros(4, dtype=torch.float64)
    for window, wanted in zip(windows, exact, strict=True):
        found, targets = logits(window[:-1]).log_softmax(-1), torch.tensor(window[1:])[:, None]
        own, rise = found.gather(1, targets), (wanted - found).gather(1, targets)
        sums += torch.stack([-own.sum(), rise.sum(), rise.abs().sum(), (wanted.exp() * (wanted - found)).sum()])
    loss, rise_in_loss, error, kl = (sums / sum(map(len, exact))).tolist()
    return Quality(math.exp(loss), math.expm1(rise_in_loss), error, kl)


def targets(model: str, found: dict[str, Quality]) -> Iterator[Figure]:
    for dtype, (rise, error) in SMALL_MODEL_TARGETS.items():
        if model == SMALL_MODEL and dtype in found:
            yield Figure(f"{dtype}: rise in perplexity", found[dtype].rise, at_most=rise, form="{:+.2%}")
            yield Figure(f"{dtype}: mean error", found[dtype].error, at_most=error, form="{:.3f}")
    for name, theirs in found.items():
        if name.endswith("Q4_0") and "int4" in found:
            yield Figure(f"int4: KL, against that of {name}", found["int4"].kl, at_most=theirs.kl, form="{:.4f}")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--dtypes", nargs="*", default=["bfloat16", "int8", "int4"])
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="files of the same model")
    parser.add_argument("--context", type=int, default=512, help="tokens scored in each window")
    parser.add_argument("--windows", type=int, default=16, help="spread evenly; each keeps its logits in memory")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    model = open_model(args.model)
    ids = model.vocabulary.tokenizer.encode(args.text.read_text("utf-8-sig"), add_special_tokens=False).ids
    windows = [ids[start : start + args.context + 1] for start in range(0, len(ids) - 1, args.context)]
    if args.windows < len(windows):
        windows = [windows[index] for index in np.arange(args.windows) * len(windows) // args.windows]

    network = describe(model)
    reference = native(network, "float32", args.threads)
    exact = [reference(window[:-1]).log_softmax(-1) for window in windows]
    del reference
    print(f"{model.name}: {sum(map(len, exact)):,} of {len(ids):,} tokens, in windows of {args.context:,}\n")
    print("| Type | MB that a step reads | Perplexity | Over float32 | Mean error of a log-probability | KL |")
    print("| --- " * 6 + "|")
    found: dict[str, Quality] = {}
    for dtype in args.dtypes:
        size = weight_bytes(network, [Run(network.spec.tiers[-1].index, 0, 1)], dtype)
        found[dtype] = quality(native(network, dtype, args.threads), windows, exact)
        print(f"| {dtype} | {size / 1e6:,.0f} | {found[dtype]} |")
    for path in args.gguf:
        found[path.stem] = quality(gguf(path, args.threads), windows, exact)
        print(f"| {path.stem} | {path.stat().st_size / 1e6:,.0f} | {found[path.stem]} |")
    if figures := list(targets(args.model, found)):
        print(f"\n{table(figures)}")


if __name__ == "__main__":
    main()
