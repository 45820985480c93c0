"""Measures a ladder over HTTP: budgets kept, answers that are right and on time, drafting, pinned speed and memory.

A run that is stopped resumes from its JSON, and one with other rates adds points to it. Idle time is skipped: all of it
for a pinned series and for llama-server, and what is over three mean budgets for the routed one.

The data: Microsoft's Azure LLM inference trace (Patel et al., "Splitwise", ISCA 2024; CC BY 4.0); LAMBADA (Paperno et
al., 2016; CC BY 4.0) as OpenAI prepared it; and for prompts any text, such as WikiText-2 (Merity et al.; CC BY-SA 3.0).
"""

import argparse
import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.budgets.points import Points
from benchmarks.budgets.trials import ROUTED
from benchmarks.budgets.workloads import RAMP
from benchmarks.harness import machine
from benchmarks.ladder.report import draw, report
from benchmarks.ladder.servers import Servers
from benchmarks.ladder.trials import LLAMA, Trials, pinned
from tierserve.bench.trace import read_trace
from tierserve.model.rungs import open_ladder

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
TRIALS = ("rates", "lambada", "drafting", "streams", "alone", "memory")
# Requests a second. They suit the default models and divisors on two cores.
RATES = {
    ROUTED: (2, 5, 12, 20, 30, 45),
    "low": (12, 20, 30, 45),
    "medium": (2, 5, 12, 20),
    "max": (0.4, 1, 2, 5),
    LLAMA: (0.4, 2, 5),
}
LAMBADA_RATES = (0.8, 2, 6)


def grid(text: str) -> tuple[str, list[float]]:
    series, _, rates = text.partition("=")
    return series, [float(rate) for rate in rates.split(",")]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the JSON file of the points")
    add("--trials", nargs="*", choices=TRIALS, default=TRIALS, help="with none, it only reports and plots")
    add("--plot", type=Path)
    add("--trace", type=Path, help="Azure's conversation trace")
    add("--text", type=Path, help="the source of prompts, with a paragraph on each line")
    add("--lambada", type=Path, help="its test set, as JSON Lines with a `text` field")
    add("--model", nargs="+", default=MODELS, help="the rungs, lowest first")
    add("--dtype", default="int8")
    add("--threads", type=int, default=2)
    add("--kv-cache-mb", type=int, default=512)
    add("--llama-server", type=Path, help="a build for this processor; without it, that series is left out")
    add("--gguf", type=Path, help="the top rung in Q8_0")
    add("--llama-flags", type=shlex.split, default=[], help="more flags for it, in one argument")
    add("--requests", type=int, default=200, help="for each point, at least")
    add("--prompt-divisor", type=float, default=96)
    add("--output-divisor", type=float, default=48)
    points = {"nargs": "+", "type": grid, "metavar": "SERIES=RATE,RATE"}
    add("--rates", **points, help=f"in place of the default grid; a series is {ROUTED}, a tier or {LLAMA}")
    add("--lambada-rates", nargs="+", type=float, default=LAMBADA_RATES, help="for routed and for each rung")
    add("--chat-tokens", type=int, default=96, help="the longest answer in the drafting trial")
    add("--rounds", type=int, default=3, help="of the streams and alone trials")
    args = parser.parse_args()
    if args.trials and not (args.trace and args.text):
        parser.error("the trials need --trace and --text")
    if not (args.trials or args.out.exists()):
        parser.error("with no trials, --out must be the file of an earlier run")
    if "lambada" in args.trials and not args.lambada:
        parser.error("the lambada trial needs --lambada")
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf go together")
    return args


def in_order(grids: Mapping[str, Sequence[float]], names: Mapping[str, str]) -> list[tuple[float, str]]:
    """By rate, so that the series of one rate are consecutive."""
    return sorted((rate, names[series]) for series, rates in grids.items() if series in names for rate in rates)


def measure(args: argparse.Namespace, stack: ExitStack) -> None:
    ladder = open_ladder(args.model, dtype=args.dtype)
    rungs = [open_ladder([model], dtype=args.dtype).rungs[0] for model in args.model]
    if [(r.parameters, r.dtype) for r in rungs] != [(r.parameters, r.dtype) for r in ladder.rungs]:
        raise SystemExit("Give --model the lowest rung first, and the others in order.")
    ours = {ROUTED: ROUTED} | {tier.name: pinned(tier.name) for tier in ladder.lineup.tiers}
    names = ours | ({LLAMA: LLAMA} if args.llama_server else {})
    if unknown := dict(args.rates or ()).keys() - names.keys():
        raise SystemExit(f"--rates names {', '.join(unknown)}, but this run has only {', '.join(names)}.")

    scale = {"prompt_divisor": args.prompt_divisor, "output_divisor": args.output_divisor}
    settings = {name: getattr(args, name) for name in ("model", "dtype", "threads", "kv_cache_mb", "requests")}
    settings |= {"trace": args.trace.name, "text": args.text.name, "chat_tokens": args.chat_tokens}
    points = Points(args.out, settings | scale | {"machine": machine()})
    peer = args.llama_server, args.gguf, args.llama_flags
    servers = Servers(stack, args.model, args.dtype, args.threads, args.kv_cache_mb, *peer)
    trials = Trials(points, servers, ladder, read_trace(args.trace, **scale, skip=RAMP, limit=args.requests), args.text)

    if "drafting" in args.trials:
        trials.drafting(args.chat_tokens)
    if "streams" in args.trials:
        trials.streams(args.rounds)
    if "alone" in args.trials:
        trials.alone(args.rounds)
    if "rates" in args.trials:
        for rate, series in in_order(dict(args.rates or RATES), names):
            trials.rate(series, rate)
    if "lambada" in args.trials:
        trials.lambada(args.lambada, in_order(dict.fromkeys(ours, args.lambada_rates), ours))
    if "memory" in args.trials:
        trials.memory()


def main() -> None:
    args = arguments()
    if args.trials:
        with ExitStack() as stack:
            measure(args, stack)
    points = Points(args.out)
    print(f"\n{report(points)}")
    if args.plot:
        draw(points, args.plot)


if __name__ == "__main__":
    main()
