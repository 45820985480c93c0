"""An ordinary model on the native back end, for one user: its start-up, its stream, and the steps that check drafts."""

import argparse
import time
from collections.abc import Iterator
from statistics import median

from benchmarks.costs import Run, step_bytes
from benchmarks.direct import build, make_batch
from benchmarks.figures import TIMES, Figure, table
from benchmarks.harness import machine, serve
from benchmarks.streams import lone_streams, seconds_for
from tierserve.bench.workload import Call
from tierserve.model.blocks import Network
from tierserve.model.describe import describe
from tierserve.model.rungs import DTYPES
from tierserve.model.source import open_model

PROMPT, TOKENS = 16, 48
ROWS, STEPS = (1, 2, 3, 5, 8), 15
FIVE_ROWS = {"int8": 1.15, "int4": 1.4}  # the most that their step may take against one row's, with AVX-512


def served(network: Network, args: argparse.Namespace) -> Iterator[Figure]:
    flags = ["--backend", "native", "--dtype", args.dtype, "--threads", args.threads, "--speculate", "off"]
    with serve(args.model, *flags) as server:
        peak, steady = server.peak_memory(), server.memory()
        most = 20 if args.dtype == "int4" else None
        yield Figure("From a warm disk to ready", server.startup, at_most=most, form="{:.1f} s")
        text = f"{peak / 1e9:.2f} GB over {steady / 1e9:.2f}: {peak / steady:.2f}×"
        yield Figure("Peak memory over steady", peak / steady, at_most=1.3, form=TIMES, text=text)
        for context, target in ((PROMPT, 0.85), (args.context, 0.8)):
            prompt = Call(0, context, 1).prompt_ids()
            seconds_for(server.url, [Call(0, prompt, 1)])  # the rounds then find it in the prefix cache
            read = step_bytes(network, [Run(network.spec.tiers[-1].index, context + TOKENS // 2, 1)], args.dtype)
            (stream,) = lone_streams(server.url, [(Call(0, prompt, TOKENS), read)], args.threads, args.rounds)
            yield stream.figure(f"One stream at a context of {context:,}, KV counted", target)


def drafts(network: Network, args: argparse.Namespace) -> Iterator[Figure]:
    """Every row is read out, as when drafts are checked. The sizes take turns."""
    backend, top = build(network, args.dtype, args.threads), network.spec.tiers[-1].index
    backend.forward(make_batch(network.spec, [Run(top, 0, 128)]), None)
    times: dict[int, list[float]] = {rows: [] for rows in ROWS}
    for rows in ROWS * STEPS:
        batch, began = make_batch(network.spec, [Run(top, 128, rows)], every_row=True), time.perf_counter()
        backend.forward(batch, None)
        times[rows].append(time.perf_counter() - began)
    wide = "avx512f" in str(machine()["instructions"])
    for rows in ROWS[1:]:
        ratio, most = median(times[rows]) / median(times[1]), FIVE_ROWS.get(args.dtype) if wide and rows == 5 else None
        yield Figure(f"A step of {rows} rows against one of 1", ratio, at_most=most, form=TIMES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--dtype", choices=DTYPES, default="int4")
    parser.add_argument("--context", type=int, default=4000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="the median is reported")
    args = parser.parse_args()

    network = describe(open_model(args.model))
    print(f"{args.model} in {args.dtype} on {args.threads} threads\n{machine()}\n")
    steps = list(drafts(network, args))  # first, as it also warms the disk's cache
    print(table([*served(network, args), *steps]))


if __name__ == "__main__":
    main()
