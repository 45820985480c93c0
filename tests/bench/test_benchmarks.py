"""The logic of the benchmarks that could be wrong without anyone seeing it in a figure."""

import json
from math import inf, nan

import pytest

from benchmarks.budgets.points import Points, Range, highest_rate
from benchmarks.budgets.replayer import ROUTER_MEMORY, Replayer, until_last_deadline
from benchmarks.budgets.report import promises_kept, refused, report
from benchmarks.budgets.trials import PINNED_LOW, PINNED_MAX, REJECT, ROUTED
from benchmarks.figures import TIMES, Figure, table
from benchmarks.ladder.report import report as ladder_report
from benchmarks.ladder.workloads import questions, read_lambada, right_and_on_time, with_text
from tierserve.bench.client import Target
from tierserve.bench.result import Result
from tierserve.bench.workload import Call, lasting, mean_rate

SECOND = {"latency_budget_ms": 1000}


def result(latency=0.5, status="ok", **more):
    return Result(call=Call(0, 1, 1, SECOND), status=status, sent=0, latency=latency, **more)


@pytest.mark.parametrize(
    ("kept", "expected"),
    [
        ({4: 0.9, 1: 1.0}, Range(2, 2)),
        ({1: 1.0, 4: 0.9, 8: 0.96, 16: 0.1}, Range(2, 2)),
        ({1: 0.95, 2: 0.5}, Range(1, 1)),
        ({1: 1.0, 2: 0.97}, Range(2, inf)),
        ({1: 0.9, 2: 0.5}, Range(0, 1)),
    ],
)
def test_the_highest_rate_is_the_first_crossing_or_else_a_bound(kept, expected):
    found = highest_rate(kept, 0.95)
    assert (found.least, found.most) == pytest.approx((expected.least, expected.most))


def test_a_ratio_of_bounds_claims_no_more_than_is_known():
    known, over, under = Range(2, 2), Range(8, inf), Range(0, 1)
    ratios = [known / known, over / known, known / under, known / over, over / over, under / under]
    assert list(map(str, ratios)) == ["1", "over 4", "over 2", "under 0.25", "unknown", "unknown"]


@pytest.mark.parametrize(
    ("figure", "cells"),
    [
        (Figure("", 1234.567), "1,234.57 | "),
        (Figure("", 2, at_least=2, form=TIMES), "2.00× | at least 2.00×: met"),
        (Figure("", 1, at_most=0), "1 | at most 0: **missed**"),
        (Figure("", -4, -3, 3, text="−4 at 9/s"), "−4 at 9/s | at least -3, at most 3: **missed**"),
        (Figure("", nan, at_least=1), "not measured | at least 1: unknown"),
    ],
)
def test_a_figure_stands_beside_its_target(figure, cells):
    assert table([figure]).endswith(f"| {cells} |")


def test_a_bound_settles_a_target_only_from_its_own_side():
    ranges = [Range(8, inf), Range(2, inf), Range(0, 2), Range(0, 8)]
    verdicts = [Figure("", each.against(4), at_least=4).verdict.partition(": ")[2] for each in ranges]
    assert verdicts == ["met", "unknown", "**missed**", "unknown"]


def test_the_reports_hold_the_worst_load_to_the_target(tmp_path):
    def verdict(text, measure):
        [row] = [line for line in text.splitlines() if measure in line]
        return row.removesuffix(" |").rpartition(": ")[2]

    points = Points(tmp_path / "points.json", {"tiers": ["low", "max"]})
    late = {ROUTED: (0, 1), PINNED_LOW: (0, 0), PINNED_MAX: (0, 9), REJECT: (0, 0)}
    for series, counts in late.items():
        for rate, count in zip((1, 4), counts, strict=True):
            points.measure(series, rate, lambda count=count: [result(2)] * count + [result()] * (10 - count))
    for text in (report(points), ladder_report(points)):
        assert verdict(text, "less pinned low's") == "**missed**"
    assert verdict(report(points), "Promises kept") == "met"
    assert "release" not in report(points)


def test_points_are_measured_once_and_only_under_their_settings(tmp_path):
    path = tmp_path / "points.json"
    first = Points(path, {"requests": 2}).measure("routed", 2.0, lambda: [result(), result(2)])
    again = Points(path, {"requests": 2})
    assert again.measure("routed", 2, lambda: pytest.fail("measured twice")) == first
    assert again.kept("routed") == {2: 0.5}
    with pytest.raises(SystemExit, match="requests = 2, not 3"):
        Points(path, {"requests": 3})
    with pytest.raises(RuntimeError, match="no such tier"):
        again.measure("pinned", 2, lambda: [result(status="failed", error="no such tier")])
    assert not Points(path).series("pinned")


@pytest.mark.parametrize(
    ("fields", "routes", "gap"), [({}, True, ROUTER_MEMORY), ({"tier": "low"}, True, 0), ({}, False, 0)]
)
def test_only_a_router_keeps_some_idle_time(monkeypatch, fields, routes, gap):
    gaps = []

    async def replay(target, calls, longest_gap):
        gaps.append(longest_gap)
        return [result()]

    monkeypatch.setattr("benchmarks.budgets.replayer.replay", replay)
    Replayer(Target("unused"), routes)([Call(0, 1, 1, {"latency_budget_ms": 10, **fields})])
    assert gaps == [pytest.approx(gap / 100)]


def test_no_call_is_given_up_while_any_could_be_on_time():
    calls = until_last_deadline([Call(0, 1, 1, {"latency_budget_ms": 9000}), Call(5, 1, 1, SECOND)])
    assert [call.arrival + call.abandon_after for call in calls] == pytest.approx([9.1, 9.1])
    assert until_last_deadline([Call(0, 1, 1)])[0].abandon_after is None


def test_a_short_workload_is_repeated_at_its_own_rate():
    calls = [Call(index / 2, 1 + index, 1) for index in range(4)]
    assert lasting(calls, 0.1) == calls
    assert [call.prompt for call in lasting(calls, 6)] == [1, 2, 3, 4] * 3
    assert mean_rate(lasting(calls, 6)) == pytest.approx(2)


def test_a_refusal_is_no_promise():
    results = [result(), result(2), result(status="rejected"), result(status="rejected")]
    assert (promises_kept(results), refused(results)) == (0.5, 0.5)


def test_lambada_counts_only_the_whole_word_on_time(tmp_path):
    path = tmp_path / "lambada.jsonl"
    path.write_text(json.dumps({"text": "Sign after\nsign, I tire of signs"}) + "\n")
    [(context, word)] = passages = read_lambada(path, 1)
    assert (context, word) == ("Sign after\nsign, I tire of", " signs")
    [call] = questions(passages, [Call(3, 1, 1)], lambda text: list(text.encode()))
    assert (call.arrival, bytes(call.prompt).decode(), call.output) == (3, context, len(word))
    answers = [result(text=" signs"), result(2, text=" signs"), result(text=" sign"), result(status="rejected")]
    assert right_and_on_time(answers, [word] * 4) == 0.25


def test_prompts_of_real_text_keep_their_lengths(tmp_path):
    path = tmp_path / "text"
    path.write_text("= Heading =\n" + "word " * 100)
    calls = with_text([Call(0, 4, 1), Call(1, 1200, 1)], path, lambda text: list(text.encode()))
    assert (bytes(calls[0].prompt), calls[1].prompt_length) == (b"word", 1200)
