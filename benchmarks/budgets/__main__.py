"""Measures how many budgets are kept under load, and at what quality: routed, pinned, and by an earlier release.

A run that is stopped resumes from its JSON, and one with other rates adds points to it. On a server, idle time is
skipped: all of it for a pinned series, and what is over three mean budgets for a routed one. The trace is Microsoft's
Azure LLM inference trace (Patel et al., "Splitwise", ISCA 2024; CC BY 4.0).
"""

import argparse
import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.budgets.points import Points
from benchmarks.budgets.replayer import Replayer
from benchmarks.budgets.report import report
from benchmarks.budgets.trials import PINNED_LOW, PINNED_MAX, REJECT, ROUTED, Trials
from benchmarks.budgets.workloads import RAMP, like_the_trace
from benchmarks.harness import TIERSERVE, machine, serve
from tierserve.bench.client import Target
from tierserve.bench.load import tier_names
from tierserve.bench.trace import read_trace

TRIALS = ("steady", "reject", "max", "bursts", "changes", "calm", "pausing", "needed", "background", "autocomplete")
# The default grids, in requests for each mean idle latency at max. They suit a supernet on a CPU.
LOADS, MAX_LOADS = (1.5, 2.5, 3.5, 5), (0.15, 0.3, 0.6)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the JSON file of the points")
    add("--on", choices=["server", "simulator"], default="server")
    add("--machine", default="cpu", help="which of the simulator's machines")
    add("--compare", action="store_true", help="measure nothing: replay the points in --out on the simulator")
    add("--model", nargs="+", default=["random:shell-119m-285m"], help="a supernet, or the rungs of a ladder")
    add("--dtype", default="bfloat16")
    add("--release", type=Path, help="the tierserve command of the release to compare with")
    add("--trace", type=Path, help="Azure's conversation trace; without it, lengths like its own")
    add("--prompt-divisor", type=float, default=64)
    add("--output-divisor", type=float, default=32)
    add("--trials", nargs="*", choices=TRIALS, default=TRIALS)
    add("--rates", nargs="+", type=float, help="for the steady and reject trials, in requests a second")
    add("--max-rates", nargs="+", type=float, help="for pinned max")
    add("--background-rate", type=float, help="of the foreground in that trial; by default, the lowest of --rates")
    add("--burst-sizes", nargs="+", type=int, default=[12], help="requests in one burst")
    add("--requests", type=int, default=200, help="for each steady point, at least, and for autocomplete")
    add("--burst-requests", type=int, default=80, help="between the bursts")
    add("--calm-requests", type=int, default=60)
    add("--pausing-requests", type=int, default=25)
    add("--plot", type=Path)
    args = parser.parse_args()
    if args.release and (args.on == "simulator" or len(args.model) > 1):
        parser.error("--release needs --on server and one model")
    if args.compare and not args.out.exists():
        parser.error("--compare needs the --out of an earlier run")
    if min(args.requests, args.burst_requests, args.calm_requests, args.pausing_requests) < 2:
        parser.error("a rate needs two requests or more")
    return args


def prepare(args: argparse.Namespace, stack: ExitStack) -> Trials:
    def start(program: Sequence[object]) -> Replayer:
        server = serve(*args.model, "--dtype", args.dtype, "--log-level", "warning", program=program)
        return Replayer(Target(stack.enter_context(server).url, stream=False))

    scale = {"prompt_divisor": args.prompt_divisor, "output_divisor": args.output_divisor}
    if args.trace:
        calls = read_trace(args.trace, **scale, skip=RAMP, limit=args.requests)
    else:
        calls = like_the_trace(args.requests, **scale)
    about = {name: getattr(args, name) for name in ("model", "dtype", "on", "requests")} | scale
    about["trace"] = args.trace and args.trace.name
    if args.on == "simulator":
        from benchmarks.budgets.comparison import simulate
        from benchmarks.budgets.simulator import MACHINES
        from tierserve.model.rungs import open_ladder

        ladder = open_ladder(args.model, dtype=args.dtype)
        tiers = [tier.name for tier in ladder.lineup.tiers]
        replay = partial(simulate, ladder, MACHINES[args.machine])
        return Trials(replay, calls, tiers, args.out, about | {"machine": args.machine})
    ours, release = start(TIERSERVE), args.release and start([args.release])
    return Trials(ours, calls, asyncio.run(tier_names(ours.target)), args.out, about | {"machine": machine()}, release)


def measure(trials: Trials, args: argparse.Namespace) -> None:
    chosen = set(args.trials)
    rates = args.rates or [trials.rate(load) for load in LOADS]
    series = [*(trials.compared if "steady" in chosen else []), *([PINNED_LOW, REJECT] if "reject" in chosen else [])]
    for rate in rates:
        for name in series:
            trials.steady(name, rate)
    if "max" in chosen:
        for rate in args.max_rates or [trials.rate(load) for load in MAX_LOADS]:
            trials.steady(PINNED_MAX, rate)
    for size in args.burst_sizes:
        if "bursts" in chosen:
            trials.bursts(size, args.burst_requests)
        if "changes" in chosen:
            trials.changes(size)
    if "calm" in chosen:
        trials.calm(args.calm_requests)
    if "pausing" in chosen:
        trials.pausing(args.pausing_requests)
    if "needed" in chosen:
        trials.needed()
    if "background" in chosen:
        trials.background(args.background_rate or min(rates))
    if "autocomplete" in chosen:
        trials.autocomplete(args.requests)


def main() -> None:
    args = arguments()
    if args.compare:
        from benchmarks.budgets.comparison import compare
        from tierserve.model.rungs import open_ladder

        points = Points(args.out)
        print(compare(points, open_ladder(points.about["model"], dtype=points.about["dtype"])))
        return
    if args.trials:
        with ExitStack() as stack:
            measure(prepare(args, stack), args)
    points = Points(args.out)
    if args.plot:
        from tierserve.bench.plot import plot

        plot([run for name in (ROUTED, PINNED_MAX, PINNED_LOW) for run in points.series(name).values()], args.plot)
    print(f"\n{report(points)}")


if __name__ == "__main__":
    main()
