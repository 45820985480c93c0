"""Measures how many budgets are kept under load, routed and pinned. A run that is stopped resumes from its JSON."""

import argparse
import asyncio
import json
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks.budgets.drive import drive
from benchmarks.budgets.simulator import Machine, Simulator
from benchmarks.budgets.trials import FIELDS, PINNED_LOW, PINNED_MAX, ROUTED, Replay, Trials
from tierserve.bench.trace import read_trace
from tierserve.bench.workload import Call, poisson
from tierserve.engine.config import EngineConfig
from tierserve.engine.engine import Engine
from tierserve.engine.garbage_collection import freeze_heap
from tierserve.model.source import open_model

TRIALS = ("rates", "low", "overload", "bursts", "background", "autocomplete", "calm")
RAMP = 600  # the trace starts slowly; past these rows its rate and lengths are near its means


@contextmanager
def replayer(on: str, source: str, dtype: str) -> Iterator[Replay]:
    if on == "simulator":
        model = open_model(source)
        yield lambda calls: drive(Simulator(model, EngineConfig(), Machine()), calls)
    elif on == "engine":
        engine = Engine(open_model(source), replace(EngineConfig(), dtype=dtype))  # type: ignore[arg-type]
        freeze_heap()
        yield lambda calls: drive(engine, calls)
    else:
        from benchmarks.harness import serve
        from tierserve.bench.load import replay
        from tierserve.bench.wire import Target

        with serve(source, "--dtype", dtype, "--log-level", "warning") as server:
            yield lambda calls: asyncio.run(replay(Target(server.url, stream=False), calls))


def like_the_trace(count: int) -> list[Call]:
    """Poisson arrivals, with log-normal lengths that have the scaled trace's medians and 90th percentiles."""
    rng = random.Random(0)
    return [
        replace(
            call,
            prompt=min(round(rng.lognormvariate(4.85, 0.77)), 520) + 1,
            output=min(round(rng.lognormvariate(3.47, 0.93)), 250) + 1,
        )
        for call in poisson(count, 1.0, 1, 1)
    ]


def measure(trials: Trials, chosen: Sequence[str], first_rates: Sequence[float] | None) -> dict[str, object]:
    saved = {run.label: run.load for run in reversed(trials.runs)}
    guesses = first_rates or (saved.get(PINNED_MAX, 2.5 / trials.typical), saved.get(ROUTED))
    top = trials.highest_rate(PINNED_MAX, guesses[0])
    start = guesses[1] or float(f"{3 * top:.3g}")
    routed = trials.highest_rate(ROUTED, start)
    figures: dict[str, object] = {"highest_rate": {PINNED_MAX: top, ROUTED: routed}, "rate_ratio": routed / top}
    steady = max(run.load for run in trials.runs if run.label == ROUTED and run.load <= routed)
    if "low" in chosen or "overload" in chosen:
        figures["pinned_low_highest_rate"] = low = trials.highest_rate(PINNED_LOW, steady)
        rates = sorted(run.load for run in trials.runs if run.label == ROUTED and run.load > top)
        figures["kept_minus_pinned_low"] = {r: trials.kept(ROUTED, r) - trials.kept(PINNED_LOW, r) for r in rates}
    if "overload" in chosen:
        flooded = trials.rejecting(10 * low, repeats=5).on_time_rate
        trials.rejecting(2 * low, repeats=1)
        peak = max(run.summary.on_time_rate for run in trials.runs if run.label in (*FIELDS, "routed, reject"))
        figures["on_time_share_of_peak_when_flooded"] = flooded / peak
    if "bursts" in chosen:
        rate = 0.7 * steady
        figures["kept_in_bursts"] = {series: trials.bursts(series, rate) for series in (ROUTED, PINNED_LOW)}
    if "background" in chosen:
        figures["kept_beside_background_minus_without"] = trials.effect_of_background(steady, 4 * top)
    if "autocomplete" in chosen:
        figures["kept_in_autocomplete"] = {
            series: trials.autocomplete(series, 4).kept for series in (ROUTED, PINNED_MAX)
        }
    if "calm" in chosen:
        figures["tokens_at_max_when_calm"] = trials.point(ROUTED, top / 3, list).tier_shares[trials.tiers[-1]]
    figures["forecast_error"] = {run.load: run.summary.prediction_error for run in trials.runs if run.label == ROUTED}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file of the points")
    parser.add_argument("--trace", type=Path, help="Azure's conversation trace; without it, lengths like its own")
    parser.add_argument("--on", choices=["server", "engine", "simulator"], default="server")
    parser.add_argument("--model", default="random:shell-119m-285m")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--requests", type=int, default=300, help="for each point")
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=TRIALS)
    parser.add_argument(
        "--first-rates", nargs=2, type=float, metavar=("MAX", "ROUTED"), help="where the searches start"
    )
    parser.add_argument("--more", nargs="+", default=[], metavar="SERIES=RATE", help="further points, for the plot")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()

    calls = (
        read_trace(args.trace, prompt_divisor=8, output_divisor=4, skip=RAMP, limit=args.requests)
        if args.trace
        else like_the_trace(args.requests)
    )
    tiers = [tier.name for tier in open_model(args.model).spec.tiers]
    about = {"model": args.model, "dtype": args.dtype, "on": args.on, "requests": args.requests}
    with replayer(args.on, args.model, args.dtype) as replay:
        trials = Trials(replay, calls, tiers, args.out, about)
        figures = measure(trials, args.trials, args.first_rates)
        for series, rate in (point.split("=") for point in args.more):
            trials.kept(series, float(rate))
    if args.plot:
        from tierserve.bench.plot import plot

        plot([run for series in FIELDS for run in trials.runs if run.label == series], args.plot)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
