"""An ordinary model on the native back end, for one user: its start-up, its stream, and the steps that check drafts."""

import argparse
import time
from collections.abc import Iterator
from statistics import median

from benchmarks.costs import Run, step_bytes
from benchmarks.direct import build, make_batch
from benchmarks.harness import machine, serve
from benchmarks.streams import lone_streams, seconds_for
from tierserve.bench.workload import Call
from tierserve.model.blocks import Network
from tierserve.model.describe import describe
from tierserve.model.rungs import DTYPES
from tierserve.model.source import open_model

PROMPT, TOKENS = 16, 48
ROWS, STEPS = (1, 2, 3, 5, 8), 15

Row = tuple[str, str, str]  # a measure, its target and its result


def served(network: Network, args: argparse.Namespace) -> Iterator[Row]:
    flags = ["--backend", "native", "--dtype", args.dtype, "--threads", args.threads, "--speculate", "off"]
    with serve(args.model, *flags) as server:
        peak, steady = server.peak_memory(), server.memory()
        yield "From a warm disk to ready", "20 s in int4", f"{server.startup:.1f} s"
        yield (
            "Peak memory over steady",
            "1.3× in int4",
            f"{peak / 1e9:.2f} GB over {steady / 1e9:.2f}: {peak / steady:.2f}×",
        )
        for context, target in ((PROMPT, "85%"), (args.context, "80%")):
            prompt = Call(0, context, 1).prompt_ids()
            seconds_for(server.url, [Call(0, prompt, 1)])  # the rounds then find it in the prefix cache
            read = step_bytes(network, [Run(network.spec.tiers[-1].index, context + TOKENS // 2, 1)], args.dtype)
            ((_, result),) = lone_streams(server.url, [(Call(0, prompt, TOKENS), read)], args.threads, args.rounds)
            yield f"One stream at a context of {context:,}, KV counted", target, result


def drafts(network: Network, args: argparse.Namespace) -> Row:
    """Every row is read out, as when drafts are checked. The sizes take turns."""
    backend, top = build(network, args.dtype, args.threads), network.spec.tiers[-1].index
    backend.forward(make_batch(network.spec, [Run(top, 0, 128)]), None)
    times: dict[int, list[float]] = {rows: [] for rows in ROWS}
    for rows in ROWS * STEPS:
        batch, began = make_batch(network.spec, [Run(top, 128, rows)], every_row=True), time.perf_counter()
        backend.forward(batch, None)
        times[rows].append(time.perf_counter() - began)
    one, *more = map(median, times.values())
    label = f"A step of {', '.join(map(str, ROWS[1:]))} rows against one of 1"
    return label, "5 rows with AVX-512: 1.15× in int8, 1.4× in int4", ", ".join(f"{each / one:.2f}×" for each in more)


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
    print("| Measure | Target | Result |\n| --- | --- | --- |")
    print("|", " | ".join(drafts(network, args)), "|", flush=True)  # first, as it also warms the disk's cache
    for row in served(network, args):
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
