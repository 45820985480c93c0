"""Each architecture at a published shape, over HTTP: time to ready, peak memory, and one stream against the bandwidth.

The weights are random. Every model takes turns with SmolLM2-1.7B, whose share of the bandwidth is the yardstick.
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.costs import Run, weight_bytes
from benchmarks.figures import Figure, markdown
from benchmarks.harness import Server, machine, serve
from benchmarks.published import CONFIGS, write_published
from benchmarks.roofline import measure_roofline
from benchmarks.streams import token_seconds
from benchmarks.supernet import KV_CACHE_MB, PROMPT
from tierserve.bench.workload import Call
from tierserve.model.describe import describe
from tierserve.model.rungs import DTYPES
from tierserve.model.source import open_model
from tierserve.model.tensor_shapes import tier_parameters

YARDSTICK = "SmolLM2-1.7B"
GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 1, "top_k": 64, "top_p": 0.95}
BYTES_A_ROUND = 30e9  # about a second of reading


@dataclass(frozen=True)
class Served:
    server: Server
    parameters: int
    step_bytes: int

    def speed(self, sampling: dict[str, object]) -> float:
        return 1 / token_seconds(self.server.url, Call(0, PROMPT, 4 + int(BYTES_A_ROUND / self.step_bytes), sampling))


@contextmanager
def served(name: str, args: argparse.Namespace) -> Iterator[Served]:
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        write_published(name, Path(folder))
        model = open_model(folder)
        step_bytes = weight_bytes(describe(model), [Run(0, 0, 1)], args.dtype)
        flags = ["--dtype", args.dtype, "--threads", args.threads, "--kv-cache-mb", KV_CACHE_MB, "--speculate", "off"]
        with serve(folder, "--backend", "native", *flags) as server:
            yield Served(server, tier_parameters(model.spec, model.spec.tiers[0]), step_bytes)


def row(model: Served, yardstick: Served, args: argparse.Namespace) -> list[str]:
    rounds = [(yardstick.speed(GREEDY), model.speed(GREEDY), model.speed(SAMPLED)) for _ in range(args.rounds)]
    theirs, greedy, sampled = np.median(rounds, axis=0)
    bandwidth = measure_roofline(args.threads).bytes_per_second
    share, their_share = greedy * model.step_bytes / bandwidth, theirs * yardstick.step_bytes / bandwidth
    lead = Figure("", 100 * (share - their_share), at_least=-5, form="{:+.0f}")
    return [
        f"{model.parameters / 1e9:.2f}B",
        f"{model.server.startup:.0f} s",
        f"{model.server.peak_memory() / 1e9:.1f} GB",
        f"{greedy:.1f}; {sampled:.1f}",
        f"{share:.0%}",
        lead.result,
        lead.verdict,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--dtype", choices=DTYPES, default="int8")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="the median is reported")
    parser.add_argument("--scratch", type=Path, help="for the weights (default: the system's temporary folder)")
    args = parser.parse_args()

    print(f"{args.dtype} on {args.threads} threads\n{machine()}\n{measure_roofline(args.threads)}\n")
    columns = ["Shape", "Parameters", "To ready", "Peak memory", "Tokens a second: greedy; sampled", "Of bandwidth"]
    print(markdown([*columns, f"Points over {YARDSTICK}'s", "Target"], []))
    with served(YARDSTICK, args) as yardstick:
        for name in args.models:
            with served(name, args) as model:
                print(f"| {name} | {' | '.join(row(model, yardstick, args))} |", flush=True)


if __name__ == "__main__":
    main()
