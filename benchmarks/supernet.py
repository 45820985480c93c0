"""A supernet's speed and memory over HTTP on the native back end, against the machine's limits."""

import argparse
from collections.abc import Iterator, Sequence
from math import isnan, nan
from statistics import median

import numpy as np

from benchmarks.costs import Run, operations, step_bytes, weight_bytes
from benchmarks.figures import TIMES, Figure, table
from benchmarks.harness import Server, machine, serve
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
# The target for memory is this share of the weights' size in bfloat16, and an allowance in GB.
WEIGHT_SHARES, ALLOWANCE = {"bfloat16": 1, "int8": 0.55}, 1.5


def call(tier: Tier, prompt: int | Sequence[int] = PROMPT, output: int = SAMPLED_TOKENS) -> Call:
    return Call(0, prompt, output, {"tier": tier.name})


def measure(url: str, network: Network, limits: Roofline, args: argparse.Namespace) -> Iterator[Figure]:
    tiers, top = network.spec.tiers, network.spec.tiers[-1]
    streams = [(call(tier), weight_bytes(network, [Run(tier.index, 0, 1)], args.dtype)) for tier in tiers]
    alone = lone_streams(url, streams, args.threads, args.rounds)
    yield from (stream.figure(f"One stream at {tier.name}", 0.8) for tier, stream in zip(tiers, alone, strict=True))
    ratio = alone[0].tokens_per_second / alone[-1].tokens_per_second
    yield Figure(f"{tiers[0].name} against {top.name}", ratio, at_least=2.2, form=TIMES)

    prompt = call(top, LONG_PROMPT).prompt_ids()
    seconds_for(url, [call(top, prompt, 1)])  # the rounds then find it in the prefix cache
    read = step_bytes(network, [Run(top.index, LONG_PROMPT + SAMPLED_TOKENS // 2, 1)], args.dtype)
    (stream,) = lone_streams(url, [(call(top, prompt), read)], args.threads, args.rounds)
    yield stream.figure(f"One stream at a context of {LONG_PROMPT:,}, KV counted", 0.7)

    seconds = median(seconds_for(url, [call(top, PREFILL, 1)]) for _ in range(args.rounds))
    rate = operations(network, [Run(top.index, 0, PREFILL)]) / seconds
    share = rate / limits.operations_per_second.get(args.dtype, nan)
    text = f"{PREFILL / seconds:.0f} tokens/s, {rate / 1e9:.0f} GOP/s" + (
        "" if isnan(share) else f", {share:.0%} of peak"
    )
    target = 0.7 if args.dtype == "bfloat16" else None
    yield Figure(f"Prefill of {PREFILL} tokens", share, target, form="{:.0%}", text=text)

    groups = [[call(tier, output=args.tokens)] * STREAMS_PER_TIER for tier in tiers]
    everyone = [each for group in groups for each in group]
    times = [(seconds_for(url, everyone), sum(seconds_for(url, group) for group in groups)) for _ in range(args.rounds)]
    shared, apart = len(everyone) * args.tokens / np.median(times, axis=0)
    label = f"{len(everyone)} streams in shared steps, against one tier at a time"
    text = f"{shared:.0f} against {apart:.0f} tokens/s: {shared / apart:.2f}×"
    yield Figure(label, shared / apart, at_least=2, form=TIMES, text=text)


def footprint(server: Server, network: Network, dtype: str) -> Iterator[Figure]:
    spec = network.spec
    embedding = 2 * spec.vocab_size * spec.tiers[-1].width
    weights = (weight_bytes(network, [Run(tier.index, 0, 1) for tier in spec.tiers], "bfloat16") + embedding) / 1e9
    most = weights * WEIGHT_SHARES[dtype] + ALLOWANCE if dtype in WEIGHT_SHARES else None
    name = f"Peak memory; the weights are {weights:.2f} GB in bfloat16"
    yield Figure(name, server.peak_memory() / 1e9, at_most=most, form="{:.2f} GB")
    yield Figure("Start-up", server.startup, form="{:.1f} s")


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
        print(table([*measure(server.url, network, limits, args), *footprint(server, network, args.dtype)]))


if __name__ == "__main__":
    main()
