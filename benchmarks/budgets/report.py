"""Reads each figure off the saved points, and sets it beside its target."""

from collections.abc import Iterator, Sequence
from math import isnan, nan

from benchmarks.budgets.points import POINTS, Points, by_load, differences, highest_rate, points_above
from benchmarks.budgets.trials import GOAL, PINNED_LOW, PINNED_MAX, REJECT, RELEASE, ROUTED
from benchmarks.figures import PERCENT, TIMES, Figure, table
from tierserve.bench.result import Result
from tierserve.bench.summary import Run


def report(points: Points) -> str:
    figures = (figure for part in (_steady, _bursts, _light, _reject, _others) for figure in part(points))
    return table(figure for figure in figures if figure.text or not isnan(figure.value))


def refused(results: Sequence[Result]) -> float:
    return sum(result.status == "rejected" for result in results) / len(results)


def promises_kept(results: Sequence[Result]) -> float:
    admitted = [result for result in results if result.status != "rejected"]
    return sum(bool(result.kept) for result in admitted) / len(admitted) if admitted else float("nan")


def above_low(run: Run) -> float:
    return sum(list(run.summary.tier_shares.values())[1:])


def at_max(run: Run) -> float:
    return list(run.summary.tier_shares.values())[-1]


def _steady(points: Points) -> Iterator[Figure]:
    routed = points.kept(ROUTED)
    yield Figure("Budgets kept at steady loads", nan, text=by_load(routed))
    yield points_above("The same, less the release's", routed, points.kept(RELEASE), -1)
    yield points_above("The same, less pinned low's", routed, points.kept(PINNED_LOW), -3)
    if routed and points.kept(PINNED_MAX):
        ours, theirs = highest_rate(routed, 0.99), highest_rate(points.kept(PINNED_MAX), GOAL)
        name = "Highest rate at 99% kept, against pinned max's at 95%"
        text = f"{ours / theirs}×: {ours} against {theirs} a second"
        yield Figure(name, (ours / theirs).against(4), at_least=4, form=TIMES, text=text)


def _bursts(points: Points) -> Iterator[Figure]:
    for trial in dict.fromkeys(run.label.partition(", ")[2] for run in points.runs if ", bursts of" in run.label):
        runs = {run.label.partition(", ")[0]: run for run in points.runs if run.label.endswith(f", {trial}")}
        if ROUTED not in runs:
            continue
        kept = {series: run.summary.kept or 0.0 for series, run in runs.items()}
        for series, target in ((RELEASE, -1), (PINNED_LOW, -3)):
            if series in kept:
                gap = 100 * (kept[ROUTED] - kept[series])
                text = f"{gap:+.1f}: {kept[ROUTED]:.1%} against {kept[series]:.1%}"
                yield Figure(f"Budgets kept in {trial}, routed less {series}", gap, target, form=POINTS, text=text)
        if PINNED_MAX in kept:
            share = above_low(runs[ROUTED])
            text = f"{share:.0%}, where pinned max keeps {kept[PINNED_MAX]:.0%}"
            text += f"; the release: {above_low(runs[RELEASE]):.0%}" if RELEASE in runs else ""
            target_share = 0.5 if 0.6 <= kept[PINNED_MAX] <= 0.8 else None  # it holds for bursts of this severity
            yield Figure(f"Tokens above low in {trial}", share, target_share, form=PERCENT, text=text)
    bursty = [run for run in points.runs if run.label.startswith(ROUTED) and "burst" in run.label]
    if changes := [result.tier_changes for run in bursty for result in run.results]:
        yield Figure("Most changes of tier in one answer, through a burst", max(changes), at_most=4)


def _light(points: Points) -> Iterator[Figure]:
    for run in points.series(f"{ROUTED}, calm").values():
        yield Figure("Tokens at max, busy a tenth of the time", at_max(run), at_least=0.9, form=PERCENT)
        yield Figure(f"Budgets kept then, of {run.summary.requests}", run.summary.kept or 0, 0.98, form=PERCENT)
    for run in points.series(f"{ROUTED}, pausing").values():
        whole = sum(result.tier_tokens.get(points.about["tiers"][-1]) == result.call.output for result in run.results)
        name = f"A client that pauses: answers wholly at max, of {len(run.results)}"
        error = run.summary.prediction_error
        yield Figure(name, whole / len(run.results), at_least=0.95, form=PERCENT)
        yield Figure("Its median error in predicted_ms", nan if error is None else error, at_most=0.3, form=PERCENT)


def _reject(points: Points) -> Iterator[Figure]:
    runs = points.series(REJECT)
    promises = {rate: promises_kept(run.results) for rate, run in runs.items()}
    worst = min((share for share in promises.values() if not isnan(share)), default=nan)
    yield Figure("Promises kept under reject", worst, at_least=0.99, form=PERCENT, text=by_load(promises))
    missed = {rate: 1 - kept for rate, kept in points.kept(PINNED_LOW).items()}
    gaps = differences({rate: refused(run.results) for rate, run in runs.items()}, missed)
    widest = max(gaps.values(), key=abs, default=nan)
    yield Figure("Refused by reject, less missed by pinned low", widest, -3, 3, POINTS, by_load(gaps, "{:+.1f}"))
    for run in points.series("needed_ms").values():
        admitted = sum(result.status != "rejected" for result in run.results)
        yield Figure("Admitted with needed_ms as the budget", admitted, at_least=len(run.results))
        yield Figure("Late among those", admitted - sum(bool(result.kept) for result in run.results))


def _others(points: Points) -> Iterator[Figure]:
    beside, without = points.kept(f"{ROUTED}, beside background"), points.kept(f"{ROUTED}, no background")
    yield points_above("Budgets kept beside background work, less those without", beside, without, -2)
    for series in (ROUTED, PINNED_MAX):
        for run in points.series(f"{series}, autocomplete").values():
            kept = run.summary.kept or 0
            text = f"{kept:.1%} kept, {at_max(run):.0%} at max, {run.summary.cached_share:.0%} cached"
            yield Figure(f"Autocomplete, {series}", kept, text=text)
