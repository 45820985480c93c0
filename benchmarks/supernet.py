"""A supernet's speed and memory over HTTP on the native back end, against the machine's limits."""

import argparse
from collections.abc import Iterator, Sequence

import uvloop

from benchmarks.costs import operations, step_bytes, weight_bytes
from benchmarks.direct import Run
from benchmarks.harness import machine, serve
from benchmarks.roofline import Roofline, measure_roofline
from benchmarks.streams import seconds_for
from tierserve.backends.base import DType
from tierserve.bench.load import replay
from tierserve.bench.wire import Target
from tierserve.bench.workload import Call
from tierserve.model.blocks import Network
from tierserve.model.describe import describe
from tierserve.model.source import open_model

PROMPT, LONG_PROMPT, PREFILL = 16, 2000, 512
STREAMS_PER_TIER = 3
SAMPLED_TOKENS = 24  # enough to time a lone stream
KV_CACHE_MB = 512


def token_seconds(url: str, call: Call) -> float:
    """The time from one streamed token to the next."""
    (result,) = uvloop.run(replay(Target(url), [call]))
    if result.per_token is None:
        raise RuntimeError(f"A stream failed: {result.error}")
    return result.per_token


def measure(
    url: str, network: Network, dtype: DType, limits: Roofline, args: argparse.Namespace
) -> Iterator[tuple[str, str]]:
    tiers, top = network.spec.tiers, network.spec.tiers[-1]

    def call(tier: str, prompt: int | Sequence[int] = PROMPT, output: int = SAMPLED_TOKENS) -> Call:
        return Call(0, prompt, output, {"tier": tier})

    def pace(seconds: float, bytes_read: int) -> str:
        rate = bytes_read / seconds
        return f"{1 / seconds:.1f} tokens/s, {rate / 1e9:.1f} GB/s: {rate / limits.bytes_per_second:.0%} of bandwidth"

    rounds = [[token_seconds(url, call(tier.name)) for tier in tiers] for _ in range(args.rounds)]
    paces = [min(seconds) for seconds in zip(*rounds, strict=True)]
    for tier, seconds in zip(tiers, paces, strict=True):
        yield f"One stream at {tier.name}", pace(seconds, weight_bytes(network, [Run(tier.index, 0, 1)], dtype))
    yield f"{tiers[0].name} against {top.name}", f"{paces[-1] / paces[0]:.2f}×"

    # Later rounds find the prompt in the prefix cache.
    long = call(top.name, call(top.name, LONG_PROMPT).prompt_ids())
    seconds = min(token_seconds(url, long) for _ in range(args.rounds))
    read = step_bytes(network, [Run(top.index, LONG_PROMPT + SAMPLED_TOKENS // 2, 1)], dtype)
    yield f"One stream at a context of {LONG_PROMPT:,}, KV counted", pace(seconds, read)

    seconds = min(seconds_for(url, [call(top.name, PREFILL, 1)]) for _ in range(args.rounds))
    rate, peak = operations(network, [Run(top.index, 0, PREFILL)]) / seconds, limits.operations_per_second.get(dtype)
    share = f": {rate / peak:.0%} of peak" if peak else ""
    yield f"Prefill of {PREFILL} tokens", f"{PREFILL / seconds:.0f} tokens/s, {rate / 1e9:.0f} GOP/s{share}"

    groups = [[call(tier.name, output=args.tokens)] * STREAMS_PER_TIER for tier in tiers]
    everyone = [each for group in groups for each in group]
    times = [(seconds_for(url, everyone), sum(seconds_for(url, group) for group in groups)) for _ in range(args.rounds)]
    shared, apart = (len(everyone) * args.tokens / min(seconds) for seconds in zip(*times, strict=True))
    label = f"{len(everyone)} streams in shared steps, against one tier at a time"
    yield label, f"{shared:.0f} against {apart:.0f} tokens/s: {shared / apart:.2f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random:shell-375m-906m")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "int8"], default="bfloat16")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=96, help="that each of the shared streams writes")
    parser.add_argument("--rounds", type=int, default=3, help="the best is reported")
    args = parser.parse_args()

    network = describe(open_model(args.model))
    limits = measure_roofline(args.threads)
    print(f"{args.model} in {args.dtype} on {args.threads} threads\n{machine()}\n{limits}\n")
    flags = ["--dtype", args.dtype, "--threads", args.threads, "--kv-cache-mb", KV_CACHE_MB]
    with serve(args.model, "--backend", "native", "--speculate", "off", *flags) as server:
        print("| Measure | Result |\n| --- | --- |")
        for label, result in measure(server.url, network, args.dtype, limits, args):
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
