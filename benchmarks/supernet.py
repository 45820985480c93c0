"""A supernet's speed and memory over HTTP on the native back end, against the machine's limits."""

import argparse
from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from benchmarks.costs import Run, operations, step_bytes, weight_bytes
from benchmarks.harness import machine, serve
from benchmarks.roofline import Roofline, measure_roofline
from benchmarks.streams import lone_streams, seconds_for
from tierserve.bench.workload import Call
from tierserve.model.blocks import Network
from tierserve.model.describe import describe
from tierserve.model.rungs import DTYPES
from tierserve.model.source import open_model
from tierserve.model.spec import Tier

PROMPT, LONG_PROMPT, PREFILL = 16, 2000, 512
STREAMS_PER_TIER = 3
SAMPLED_TOKENS = 24  # enough to time a lone stream
KV_CACHE_MB = 512


def call(tier: Tier, prompt: int | Sequence[int] = PROMPT, output: int = SAMPLED_TOKENS) -> Call:
    return Call(0, prompt, output, {"tier": tier.name})


def measure(url: str, network: Network, limits: Roofline, args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    tiers, top = network.spec.tiers, network.spec.tiers[-1]
    streams = [(call(tier), weight_bytes(network, [Run(tier.index, 0, 1)], args.dtype)) for tier in tiers]
    speeds, descriptions = zip(*lone_streams(url, streams, args.threads, args.rounds), strict=True)
    yield from zip((f"One stream at {tier.name}" for tier in tiers), descriptions, strict=True)
    yield f"{tiers[0].name} against {top.name}", f"{speeds[0] / speeds[-1]:.2f}×"

    prompt = call(top, LONG_PROMPT).prompt_ids()
    seconds_for(url, [call(top, prompt, 1)])  # the rounds then find it in the prefix cache
    read = step_bytes(network, [Run(top.index, LONG_PROMPT + SAMPLED_TOKENS // 2, 1)], args.dtype)
    ((_, description),) = lone_streams(url, [(call(top, prompt), read)], args.threads, args.rounds)
    yield f"One stream at a context of {LONG_PROMPT:,}, KV counted", description

    seconds = median(seconds_for(url, [call(top, PREFILL, 1)]) for _ in range(args.rounds))
    rate = operations(network, [Run(top.index, 0, PREFILL)]) / seconds
    peak = limits.operations_per_second.get(args.dtype)
    share = f", {rate / peak:.0%} of peak" if peak else ""
    yield f"Prefill of {PREFILL} tokens", f"{PREFILL / seconds:.0f} tokens/s, {rate / 1e9:.0f} GOP/s{share}"

    groups = [[call(tier, output=args.tokens)] * STREAMS_PER_TIER for tier in tiers]
    everyone = [each for group in groups for each in group]
    times = [(seconds_for(url, everyone), sum(seconds_for(url, group) for group in groups)) for _ in range(args.rounds)]
    shared, apart = len(everyone) * args.tokens / np.median(times, axis=0)
    label = f"{len(everyone)} streams in shared steps, against one tier at a time"
    yield label, f"{shared:.0f} against {apart:.0f} tokens/s: {shared / apart:.2f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random:shell-375m-906m")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=96, help="that each of the shared streams writes")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    args = parser.parse_args()

    network = describe(open_model(args.model))
    limits = measure_roofline(args.threads)
    flags = ["--dtype", args.dtype, "--threads", args.threads, "--kv-cache-mb", KV_CACHE_MB]
    with serve(args.model, "--backend", "native", "--speculate", "off", *flags) as server:
        limits = limits.best(measure_roofline(args.threads))
        print(f"{args.model} in {args.dtype} on {args.threads} threads\n{machine()}\n{limits}\n")
        print("| Measure | Result |\n| --- | --- |")
        for label, result in measure(server.url, network, limits, args):
            print(f"| {label} | {result} |", flush=True)
        spec = network.spec
        weights = weight_bytes(network, [Run(tier.index, 0, 1) for tier in spec.tiers], "bfloat16")
        weights += 2 * spec.vocab_size * spec.tiers[-1].width  # the embedding
        print(
            f"| Peak memory | {server.peak_memory() / 1e9:.2f} GB; the weights take {weights / 1e9:.2f} in bfloat16 |"
        )
        print(f"| Start-up | {server.startup:.1f} s |")


if __name__ == "__main__":
    main()
