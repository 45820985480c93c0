import subprocess
import sys

import pytest

from tierserve.bench.idle import IdleLatency, probe_sizes
from tierserve.bench.trace import read_trace
from tierserve.bench.workload import Call, at_rate, mean_rate, poisson, with_budgets, with_bursts
from tierserve.errors import TierserveError

TRACE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:59.5000000,400,44
2023-11-17 00:00:00.0000000,3,1
2023-11-17 00:00:03.5000000,880,56
"""


def read(tmp_path, text, **options):
    (tmp_path / "trace.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_trace(tmp_path / "trace.csv", **options)


def test_a_trace_is_divided_and_starts_at_zero(tmp_path):
    calls = read(tmp_path, TRACE, prompt_divisor=8, output_divisor=4)
    assert calls == [Call(0, 50, 11), Call(0.5, 1, 1), Call(4, 110, 14)]
    assert read(tmp_path, TRACE, skip=1, limit=1) == [Call(0, 3, 1)]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n,,\n\n"),
        lambda text: "Monday's traffic\n" + text.lower().replace(",", " , "),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t").replace("44", "44.0"),
        lambda text: text.replace("0,", "0+00:00,", 1),
        lambda text: "\n".join(text.splitlines()[index] for index in (0, 3, 1, 2)),
        lambda text: "\n".join(",".join(["note", *line.split(",")[::-1]]) for line in text.splitlines()),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, save):
    assert read(tmp_path, save(TRACE)) == read(tmp_path, TRACE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs the header"),
        (TRACE.splitlines()[0], "no requests"),
        (TRACE.replace("400", "1.400"), "line 2: '1.400' is not a number of tokens"),
        (TRACE.replace("400", "1,400"), "line 2: the header has 3 columns"),
        (TRACE.replace(",3,", ",-3,"), "line 3"),
        (TRACE.replace(",56", ""), "line 4"),
        (TRACE.replace("2023-11-16", "01/02/2023"), "is not a time"),
        (TRACE.encode("utf-16"), "not a UTF-8"),
    ],
)
def test_a_bad_trace_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(TierserveError, match=message):
        read(tmp_path, text)


def test_a_new_rate_keeps_the_pattern():
    calls = at_rate([Call(10, 1, 1), Call(11, 1, 1), Call(14, 1, 1)], 5)
    assert [call.arrival for call in calls] == pytest.approx([0, 0.1, 0.4])
    assert mean_rate(poisson(50, 7, 1, 1)) == pytest.approx(7)
    with pytest.raises(TierserveError, match="two or more"):
        at_rate([Call(1, 1, 1), Call(1, 1, 1)], 5)


def test_a_burst_multiplies_the_rate_only_while_it_lasts():
    steady = [Call(index / 2, 1, 1) for index in range(181)]
    calls = with_bursts(steady, 15, seconds=4, count=2)
    assert calls == sorted(calls, key=lambda call: call.arrival)
    rates = [sum(start <= call.arrival < start + 4 for call in calls) / 4 for start in (26, 30, 34, 60, 64)]
    assert rates == [2, 30, 2, 30, 2]


def test_budgets_follow_a_latency_fitted_from_few_probes():
    def truth(prompt, output):
        return 0.004 + 3e-4 * prompt + 1e-7 * prompt**2 + (output - 1) * (0.01 + 2e-6 * (prompt + output / 2))

    calls = [Call(0, 10 + 37 * index % 500, 1 + 11 * index % 150) for index in range(200)]
    idle = IdleLatency.fit((*size, truth(*size)) for size in probe_sizes(calls))
    for call in with_budgets(calls, idle, 2):
        assert call.fields["latency_budget_ms"] == pytest.approx(2000 * truth(call.prompt, call.output), rel=1e-3)


def test_noisy_probes_never_give_a_negative_latency():
    idle = IdleLatency.fit([(10, 1, 0.05), (100, 1, 0.04), (200, 1, 0.01), (10, 20, 0.04)])
    assert idle(100_000, 1) > 0
    assert IdleLatency.fit([(5, 1, 0.1)])(5, 1) == pytest.approx(0.1)


def test_workloads_and_summaries_need_only_numpy():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['httptools', 'orjson', 'matplotlib', 'tqdm', 'torch']));"
        "from tierserve.bench import idle, result, store, summary, trace, workload"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
