import argparse
import json

import pytest

from benchmarks import harness
from tests.serving import SHELL, wait_for
from tests.text.runaways import has_ended
from tierserve.bench.store import load_runs
from tierserve.cli import bench
from tierserve.errors import TierserveError


def run(*arguments):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    bench.run(parser.parse_args(map(str, arguments)))


@pytest.fixture(scope="module")
def server():
    with harness.serve(SHELL, "--threads", 1, "--no-calibrate", "--api-key", "sesame") as server:
        yield server
        tree = [server.process, *server.process.children()]
    wait_for(lambda: all(map(has_ended, tree)), 10)


def test_a_sweep_of_a_trace_is_saved_and_plotted(server, tmp_path, capsys):
    rows = [f"2023-11-16 18:15:{second:02},{40 + 8 * second},{8 + 4 * (second % 3)}" for second in range(12)]
    (tmp_path / "trace.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    before = server.metrics()['tierserve_generation_tokens_total{tier="low"}']
    run(
        *("--url", server.url, "--api-key", "sesame", "--trace", tmp_path / "trace.csv"),
        *("--prompt-divisor", 8, "--output-divisor", 4, "--rate", 50, 100, "--tier", "auto", "low"),
        *("--budget-multiple", 10_000, "--json", tmp_path / "runs.json"),
    )
    printed = capsys.readouterr().out
    runs = load_runs(tmp_path / "runs.json")
    assert [(each.label, each.load) for each in runs] == [("auto", 50), ("low", 50), ("auto", 100), ("low", 100)]
    for each in runs:
        assert (each.summary.statuses, each.summary.kept) == ({"ok": 12}, 1)
        assert each.summary.tier_shares["max" if each.label == "auto" else "low"] == 1
        assert all(r.tokens == r.call.output and r.first_token < r.latency and r.predicted_ms for r in each.results)
    written = server.metrics()['tierserve_generation_tokens_total{tier="low"}'] - before
    assert written == 2 * 36 + 2  # two runs and a trial request
    assert "sesame" not in (tmp_path / "runs.json").read_text()

    run("--from-json", tmp_path / "runs.json", "--plot", tmp_path / "plot.svg")
    assert capsys.readouterr().out == printed
    assert all(title in (tmp_path / "plot.svg").read_text() for title in ("Budgets kept", "Tokens by tier: auto"))


def test_rejections_count_as_misses(server, tmp_path):
    run(
        *("--url", server.url, "--api-key", "sesame", "--requests", 5, "--prompt-tokens", 4, "--output-tokens", 4),
        *("--budget-ms", 0.001, "--field", "on_budget_miss=reject", "--json", tmp_path / "runs.json"),
    )
    summary = json.loads((tmp_path / "runs.json").read_text())["runs"][0]["summary"]
    assert (summary["statuses"], summary["kept"]) == ({"rejected": 5}, 0)


def test_another_kind_of_server_gets_no_field_of_ours(stranger, tmp_path):
    run("--url", stranger.url, "--concurrency", 1, 2, "--requests", 3, "--no-stream", "--plot", tmp_path / "plot.svg")
    assert {*stranger.bodies[-1]} == {"model", "prompt", "max_tokens", "temperature", "ignore_eos"}
    assert "Tokens a second" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--api-key", "wrong"], "--api-key"),
        (["--tier", "huge"], "medium"),
        (["--prompt-tokens", 250], "282 tokens, and the model's context holds 256"),
        (["--burst", 15], "--rate or --trace"),
        (["--plot", "plot.txt"], ".png"),
        (["--json", "no/such/folder.json"], "Cannot write"),
        (["--trace", "missing.csv"], "Cannot read the trace"),
    ],
)
def test_a_mistake_is_found_before_the_run(server, arguments, message):
    with pytest.raises(TierserveError, match=message):
        run("--url", server.url, "--api-key", "sesame", *arguments)


def test_the_harness_counts_the_engines_memory_too(server):
    assert server.peak_memory() > 2 * server.process.memory_info().rss
    assert harness.machine()["cores"] >= 1


def test_the_harness_shows_why_a_server_did_not_start():
    command = [*harness.TIERSERVE, "serve", "--no-such-flag"]
    with pytest.raises(RuntimeError, match="--no-such-flag"), harness.launch(command, harness.free_port()):
        pass
