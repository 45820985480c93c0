"""This checkout against an earlier release, over HTTP: one stream, 16 streams and prefill, with drafting off."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.figures import TIMES, Figure, markdown
from benchmarks.harness import TIERSERVE, machine, serve
from benchmarks.streams import seconds_for
from tierserve.bench.workload import Call
from tierserve.model.rungs import DTYPES

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "random:shell-119m-285m", ""]  # the last is the bundled supernet
WORKLOADS = {"One stream": [Call(0, 16, 96)], "16 streams": [Call(0, 16, 32)] * 16, "Prefill": [Call(0, 256, 1)]}


def cells(model: str, args: argparse.Namespace) -> Iterator[str]:
    flags = [*([model] if model else []), "--dtype", args.dtype, "--speculate", "off", "--log-level", "warning"]
    with ExitStack() as stack:
        urls = [stack.enter_context(serve(*flags, program=each)).url for each in ([args.release], TIERSERVE)]
        for name, calls in WORKLOADS.items():
            ratios = []
            for turn in range(args.rounds):
                seconds = {url: seconds_for(url, calls) for url in (urls[::-1] if turn % 2 else urls)}
                ratios.append(seconds[urls[0]] / seconds[urls[1]])
            figure = Figure(name, median(ratios), at_least=0.97 if len(calls) > 1 else 1, form=TIMES)
            yield f"{figure.result} ({figure.verdict})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="that release's tierserve command")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--dtype", choices=DTYPES, default="int8")
    parser.add_argument("--rounds", type=int, default=9, help="the two take turns, and the median ratio is reported")
    args = parser.parse_args()
    print(f"{machine()}\nOur speed over the release's.\n")
    print(markdown(["Model", *WORKLOADS], ([model or "shell-demo", *cells(model, args)] for model in args.models)))


if __name__ == "__main__":
    main()
