"""Reads each figure off the saved points, sets it beside its target, and draws the README's plot."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median

from benchmarks.budgets.points import POINTS, Points, by_load, differences, highest_rate, points_above
from benchmarks.budgets.trials import GOAL, ROUTED
from benchmarks.figures import TIMES, Figure, table
from benchmarks.ladder.chat_prompts import CHAT_PROMPTS
from benchmarks.ladder.trials import ALONE_SIZES, LLAMA, pinned
from benchmarks.ladder.workloads import right_and_on_time
from tierserve.bench.result import Result
from tierserve.bench.summary import Run

Pair = tuple[Run, Run]


def report(points: Points) -> str:
    parts = (_rates, _lambada, _drafting, _streams, _alone, _memory)
    return table(figure for part in parts for figure in part(points))


def draw(points: Points, path: Path) -> None:
    from tierserve.bench.plot import Panel, plot

    about, runs = points.about, [run for series in _series(points) for run in points.series(series).values()]
    if not runs:
        raise SystemExit("The plot needs the points of the rates trial.")
    lines = {series: list(line.items()) for series, line in _scores(points).items()}
    rungs = ", ".join(
        f"{tier} is {Path(model).name}" for tier, model in zip(about["tiers"], about["model"], strict=True)
    )
    caption = (
        f"{rungs}, in {about['dtype']} on {about['threads']} threads. Azure's conversation trace, with prompts divided "
        f"by {about['prompt_divisor']:g} and outputs by {about['output_divisor']:g}. Each budget is twice the "
        "request's latency at max on an idle server."
    )
    plot(runs, path, caption, Panel("LAMBADA: right and on time", lines) if lines else None)


def _series(points: Points) -> list[str]:
    return [ROUTED, *map(pinned, reversed(points.about["tiers"])), LLAMA]


def _scores(points: Points) -> dict[str, dict[float, float]]:
    return {
        series: {rate: right_and_on_time(run.results, points.about["lambada_words"]) for rate, run in runs.items()}
        for series in _series(points)
        if (runs := points.series(f"LAMBADA, {series}"))
    }


def _rates(points: Points) -> Iterator[Figure]:
    highest = {series: highest_rate(kept, GOAL) for series in _series(points) if (kept := points.kept(series))}
    for series, rate in highest.items():
        yield Figure(f"Highest rate at which 95% of budgets are kept: {series}", rate.least, text=f"{rate} a second")
    if ROUTED not in highest:
        return
    routed, low = highest.pop(ROUTED), pinned(points.about["tiers"][0])
    for series, rate in highest.items():
        ratio, target = routed / rate, 0.9 if series == low else None
        yield Figure(f"Routed's against {series}'s", ratio.against(target), target, form=TIMES, text=f"{ratio}×")
    if points.kept(ROUTED).keys() & points.kept(low).keys():
        yield points_above(f"Budgets kept, less {low}'s", points.kept(ROUTED), points.kept(low), -3)


def _lambada(points: Points) -> Iterator[Figure]:
    scores = _scores(points)
    for series, line in scores.items():
        yield Figure(f"Right and on time: {series}", max(line.values()), text=by_load(line))
    rungs = [scores.get(pinned(tier), {}) for tier in points.about["tiers"]]
    best = {rate: max(line[rate] for line in rungs) for rate in rungs[0] if all(rate in line for line in rungs)}
    if gaps := differences(scores.get(ROUTED, {}), best):
        yield points_above("Routed less the best pinned rung", scores[ROUTED], best, -2)
        yield Figure("The same, where routed leads most", max(gaps.values()), at_least=3, form=POINTS)


def _pairs(points: Points, ours: str, theirs: str) -> list[Pair]:
    """The runs whose labels differ only in these two beginnings."""
    twins = ((run, theirs + run.label.removeprefix(ours)) for run in points.runs if run.label.startswith(ours))
    return [(run, twin) for run, label in twins if (twin := points.series(label).get(run.load))]


def _speed_up(pairs: Sequence[Pair], seconds: Callable[[Result], float]) -> float:
    ours, theirs = ([run.results[0] for run in side] for side in zip(*pairs, strict=True))
    speeds = [sum(result.tokens for result in side) / sum(map(seconds, side)) for side in (ours, theirs)]
    return speeds[0] / speeds[1]


def _same_text(pairs: Sequence[Pair]) -> str:
    same = [a.text == b.text for ours, theirs in pairs for a, b in zip(ours.results, theirs.results, strict=True)]
    return f"the same text in {sum(same)} of {len(same)}"


def _no_slower(name: str, pairs: Sequence[Pair]) -> Figure:
    ratios = [ours.summary.token_rate / theirs.summary.token_rate for ours, theirs in pairs]
    text = f"{median(ratios):.2f}× (rounds: {', '.join(f'{ratio:.2f}' for ratio in ratios)}); {_same_text(pairs)}"
    return Figure(name, median(ratios), at_least=0.97, form=TIMES, text=text)


def _drafting(points: Points) -> Iterator[Figure]:
    for kind in ("", *CHAT_PROMPTS):
        if pairs := _pairs(points, f"drafting, auto, {kind}", f"drafting, off, {kind}"):
            whole = _speed_up(pairs, lambda result: result.latency)
            writing = _speed_up(pairs, lambda result: result.latency - (result.first_token or 0))
            measured = f"{whole:.2f}× for whole requests, {writing:.2f}× after the first token; {_same_text(pairs)}"
            name = f"One stream at max, with drafting against without: {kind or 'all'}"
            yield Figure(name, whole, at_least=None if kind else 1.7, form=TIMES, text=measured)


def _streams(points: Points) -> Iterator[Figure]:
    if pairs := _pairs(points, "streams, auto", "streams, off"):
        yield _no_slower("16 streams, --speculate auto against off", pairs)


def _alone(points: Points) -> Iterator[Figure]:
    for tier in points.about["tiers"]:
        pairs = _pairs(points, f"alone, rung, {tier},", f"alone, model, {tier},")
        for streams in ALONE_SIZES:
            if chosen := [pair for pair in pairs if pair[0].load == streams]:
                yield _no_slower(f"Pinned {tier} against that model alone, {streams} at a time", chosen)


def _memory(points: Points) -> Iterator[Figure]:
    if memory := points.about.get("memory"):
        weights, kv, peak = (memory[name] / 1e9 for name in ("weights", "kv", "peak"))
        name = f"Peak memory, with {weights:.2f} GB of weights and {kv:.2f} of KV"
        yield Figure(name, peak, at_most=weights + kv + 1, form="{:.2f} GB")
