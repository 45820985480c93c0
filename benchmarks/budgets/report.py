"""Reads each figure off the saved points, and sets it beside its target."""

from collections.abc import Iterator, Sequence

from benchmarks.budgets.points import Points, highest_rate, markdown, points_above
from benchmarks.budgets.trials import GOAL, PINNED_LOW, PINNED_MAX, REJECT, RELEASE, ROUTED
from tierserve.bench.result import Result
from tierserve.bench.summary import Run

Row = tuple[str, str, str]


def report(points: Points) -> str:
    rows = (row for part in (_steady, _bursts, _light, _reject, _others) for row in part(points))
    return markdown(("Measure", "Target", "Measured"), (row for row in rows if row[2]))


def refused(results: Sequence[Result]) -> float:
    return sum(result.status == "rejected" for result in results) / len(results)


def promises_kept(results: Sequence[Result]) -> float:
    admitted = [result for result in results if result.status != "rejected"]
    return sum(bool(result.kept) for result in admitted) / len(admitted) if admitted else float("nan")


def above_low(run: Run) -> float:
    return sum(list(run.summary.tier_shares.values())[1:])


def at_max(run: Run) -> float:
    return list(run.summary.tier_shares.values())[-1]


def _steady(points: Points) -> Iterator[Row]:
    routed = points.kept(ROUTED)
    yield "Budgets kept at steady loads", "", ", ".join(f"{kept:.1%} at {rate:g}/s" for rate, kept in routed.items())
    yield "The same, less the release's", "−1 point or better", points_above(routed, points.kept(RELEASE))
    yield "The same, less pinned low's", "−3 points or better", points_above(routed, points.kept(PINNED_LOW))
    if routed and points.kept(PINNED_MAX):
        ours, theirs = highest_rate(routed, 0.99), highest_rate(points.kept(PINNED_MAX), GOAL)
        measured = f"{ours / theirs}×: {ours} against {theirs} a second"
        yield "Highest rate at 99% kept, against pinned max's at 95%", "4×", measured


def _bursts(points: Points) -> Iterator[Row]:
    for trial in dict.fromkeys(run.label.partition(", ")[2] for run in points.runs if ", bursts of" in run.label):
        runs = {run.label.partition(", ")[0]: run for run in points.runs if run.label.endswith(f", {trial}")}
        if ROUTED not in runs:
            continue
        kept = {series: run.summary.kept or 0.0 for series, run in runs.items()}
        for series, target in ((RELEASE, "−1 point or better"), (PINNED_LOW, "−3 points or better")):
            if series in kept:
                measured = f"{100 * (kept[ROUTED] - kept[series]):+.1f}: {kept[ROUTED]:.1%} against {kept[series]:.1%}"
                yield f"Budgets kept in {trial}, routed less {series}", target, measured
        if PINNED_MAX in kept:
            measured = f"{above_low(runs[ROUTED]):.0%}, where pinned max keeps {kept[PINNED_MAX]:.0%}"
            measured += f"; the release: {above_low(runs[RELEASE]):.0%}" if RELEASE in runs else ""
            yield f"Tokens above low in {trial}", "50%, where pinned max keeps about 70%", measured
    bursty = [run for run in points.runs if run.label.startswith(ROUTED) and "burst" in run.label]
    if changes := [result.tier_changes for run in bursty for result in run.results]:
        yield "Most changes of tier in one answer, through a burst", "4 at most", str(max(changes))


def _light(points: Points) -> Iterator[Row]:
    for run in points.series(f"{ROUTED}, calm").values():
        measured = f"{at_max(run):.1%}, with {run.summary.kept:.1%} of {run.summary.requests} kept"
        yield "Tokens at max, busy a tenth of the time", "90%, with 98% kept", measured
    for run in points.series(f"{ROUTED}, pausing").values():
        whole = sum(result.tier_tokens.get(points.about["tiers"][-1]) == result.call.output for result in run.results)
        yield (
            "A client that pauses: answers wholly at max",
            "95%",
            f"{whole / len(run.results):.0%} of {len(run.results)}",
        )
        yield "Its median error in predicted_ms", "30%", f"{run.summary.prediction_error:.1%}"


def _reject(points: Points) -> Iterator[Row]:
    runs = points.series(REJECT)
    promises = ", ".join(f"{promises_kept(run.results):.1%} at {rate:g}/s" for rate, run in runs.items())
    yield "Promises kept under reject", "99%", promises
    refusals = {rate: refused(run.results) for rate, run in runs.items()}
    missed = {rate: 1 - kept for rate, kept in points.kept(PINNED_LOW).items()}
    yield "Refused by reject, less missed by pinned low", "within 3 points", points_above(refusals, missed)
    for run in points.series("needed_ms").values():
        admitted = sum(result.status != "rejected" for result in run.results)
        yield "Admitted with needed_ms as the budget", "all", f"{admitted} of {len(run.results)}"


def _others(points: Points) -> Iterator[Row]:
    beside, without = points.kept(f"{ROUTED}, beside background"), points.kept(f"{ROUTED}, no background")
    yield (
        "Budgets kept beside background work, less those without",
        "−2 points or better",
        points_above(beside, without),
    )
    for series in (ROUTED, PINNED_MAX):
        for run in points.series(f"{series}, autocomplete").values():
            measured = (
                f"{run.summary.kept or 0:.1%} kept, {at_max(run):.0%} at max, {run.summary.cached_share:.0%} cached"
            )
            yield f"Autocomplete, {series}", "", measured
