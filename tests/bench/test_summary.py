import json

import pytest

from tierserve.bench.result import Result
from tierserve.bench.store import load_runs, save_runs
from tierserve.bench.summary import Run, summarize, table
from tierserve.bench.workload import Call
from tierserve.errors import TierserveError


def result(latency, status="ok", budgets=None, **facts):
    call = Call(0, 8, 11, {"latency_budget_ms": 1000} if budgets is None else budgets)
    return Result(call=call, status=status, sent=0, latency=latency, **facts)


RESULTS = [
    result(0.5, tokens=10, tier_tokens={"max": 10}, predicted_ms=550, prompt_tokens=8, cached_tokens=4),
    result(2.0, tokens=10, tier_tokens={"max": 5, "low": 5}, predicted_ms=1400, prompt_tokens=8),
    result(0.01, "rejected"),
    result(0.1, "abandoned"),
]


@pytest.mark.parametrize(
    ("outcome", "kept"),
    [
        (result(1.0), True),
        (result(1.01), False),
        (result(9, budgets={}), None),
        (result(0.01, "rejected"), False),
        (result(0.01, "failed"), False),
        (result(0.5, "abandoned"), None),
        (result(1.5, "abandoned"), False),
        (result(9, budgets={"ttft_budget_ms": 100}, first_token=0.09), True),
        (result(9, budgets={"ttft_budget_ms": 100}, first_token=0.11), False),
        (result(6.0, budgets={"tpot_budget_ms": 101}, first_token=5, tokens=11), True),
        (result(6.1, budgets={"tpot_budget_ms": 101}, first_token=5, tokens=11), False),
    ],
)
def test_budgets_are_judged_by_the_clients_clock(outcome, kept):
    assert outcome.kept is kept


def test_a_summary():
    summary = summarize(RESULTS, ["low", "medium", "max"])
    assert summary.statuses == {"ok": 2, "rejected": 1, "abandoned": 1}
    assert summary.kept == pytest.approx(1 / 3)
    assert (summary.on_time_rate, summary.token_rate, summary.cached_share) == (0.5, 10, 0.25)
    assert list(summary.tier_shares.items()) == [("low", 0.25), ("medium", 0), ("max", 0.75)]
    assert summary.prediction_error == pytest.approx(0.2)
    text = table([Run("auto", 4, summary)])
    assert "33.3%" in text and "low 25%, max 75%" in text and "TTFT" not in text


def test_a_run_with_no_answers_has_a_summary():
    summary = summarize([result(0.01, "rejected")], ["low"])
    assert (summary.kept, summary.latency_p50, summary.tier_shares) == (0, None, {"low": 0})


def test_saved_runs_load_unchanged_and_a_newer_format_is_refused(tmp_path):
    path, runs = tmp_path / "runs.json", [Run("auto", 4, summarize(RESULTS), RESULTS)]
    save_runs(path, runs)
    assert load_runs(path) == runs
    for text, message in [('{"version": 3}', "newer"), ("[1]", "not a file that"), ("{", "not a file that")]:
        path.write_text(text)
        with pytest.raises(TierserveError, match=message):
            load_runs(path)


def test_runs_of_the_first_format_still_load(tmp_path):
    path, runs = tmp_path / "runs.json", [Run("auto", 4, summarize(RESULTS), RESULTS)]
    save_runs(path, runs)
    document = json.loads(path.read_text()) | {"version": 1}
    for saved in document["runs"][0]["results"]:
        del saved["tier_changes"], saved["text"], saved["needed_ms"]
    path.write_text(json.dumps(document))
    assert load_runs(path) == runs
