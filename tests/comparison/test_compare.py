import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.backends.contract import GOLDEN, build
from tests.backends.shared_pool import llama
from tests.ladders import write_llama
from tierserve.backends.torch_backend import TorchBackend
from tierserve.cli import compare as command
from tierserve.cli.main import main
from tierserve.comparison import report, speed
from tierserve.comparison.report import TierReport, compare, dominated_by
from tierserve.errors import TierserveError
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.rungs import open_ladder

IDS = torch.randint(256, (130,), generator=torch.Generator().manual_seed(0)).tolist()
WINDOW = 100  # two steps, and then a short window


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(speed, "TURN_SECONDS", 0)
    monkeypatch.setattr(speed, "ROUNDS", 1)
    monkeypatch.setattr(report, "WINDOW", WINDOW)
    monkeypatch.setattr(command, "configure_logging", lambda: None)


@pytest.fixture(scope="module")
def siblings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("siblings")
    small = write_llama(folder / "small", layers=1, width=32, heads=2, kv_heads=1, head_dim=16, vocab_size=320)
    large = write_llama(folder / "large", layers=3, width=48, heads=4, kv_heads=2, head_dim=24, seed=1)
    return [str(small), str(large)]


def measured(ladder, backend="auto", kv_cache_mb=None):
    return compare(ladder, IDS, device="cpu", backend=backend, threads=1, kv_cache_mb=kv_cache_mb)


def plain_logits(ladder, tier, window):
    """Each window in one step, on a back end of its own."""
    driver, start = build(TorchBackend, ladder.rungs[tier.rung].model), ladder.top.vocabulary.start_id
    windows = [[start, *IDS[first : first + window][:-1]] for first in range(0, len(IDS), window)]
    return torch.cat([driver.step([("a", tier.level, 0, ids)])["a"] for ids in windows])


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("case", ["siblings", "shell_uneven", "matformer"])
def test_quality_is_what_its_definitions_give(siblings, case, backend):
    ladder = open_ladder(siblings if case == "siblings" else [str(GOLDEN / case)], "float32")
    result, shared = measured(ladder, backend), ladder.top.vocabulary.size
    top = plain_logits(ladder, ladder.lineup.tiers[-1], result.window)[:, :shared].softmax(-1)
    for tier, got in zip(ladder.lineup.tiers, result.tiers, strict=True):
        logits = plain_logits(ladder, tier, result.window)
        own = logits[:, :shared].softmax(-1)
        assert got.loss == pytest.approx(F.cross_entropy(logits, torch.tensor(IDS)).item(), abs=1e-4)
        assert got.kl_from_top == pytest.approx((top * (top / own).log()).sum(-1).mean().item(), abs=1e-4)
        assert got.same_top_token == pytest.approx((own.argmax(-1) == top.argmax(-1)).float().mean().item())
    sizes = [tier.weight_bytes for tier in result.tiers]
    assert sizes == sorted(set(sizes))
    assert result.weight_bytes == sum(sizes) if case == "siblings" else sizes[-1] <= result.weight_bytes < sum(sizes)


def test_speed_counts_the_tokens_of_all_streams(siblings, monkeypatch):
    ticks = iter(range(1000))
    monkeypatch.setattr(speed.time, "perf_counter", lambda: next(ticks) / 4)
    for tier in measured(open_ladder(siblings)).tiers:
        assert (tier.tokens_per_second, tier.tokens_per_second_16_streams) == (4, 64)


def test_a_small_pool_shortens_the_timed_context_or_is_refused(siblings):
    ladder = open_ladder(siblings)
    free, bounded = measured(ladder), measured(ladder, kv_cache_mb=0.5)
    assert bounded.context < free.context == 128
    assert [tier.loss for tier in bounded.tiers] == [tier.loss for tier in free.tiers]
    with pytest.raises(TierserveError, match="too small to compare in: give 1 or more"):
        measured(ladder, kv_cache_mb=0.01)


def test_weights_that_give_nan_are_named():
    model = llama("broken", 1, 2, 1, 16)
    weights = dict(model.weights) | {"final_norm.weight": torch.full((48,), torch.nan)}
    with pytest.raises(TierserveError, match="broken gives logits that are not finite"):
        measured(Ladder.of([Rung(replace(model, weights=weights))]))


def figures(name, loss, kl, alone, together):
    unused = {
        "model": "",
        "dtype": "",
        "parameters": 0,
        "same_top_token": 0,
        "weight_bytes": 0,
        "kv_bytes_per_token": 0,
    }
    return TierReport(
        name=name, loss=loss, kl_from_top=kl, tokens_per_second=alone, tokens_per_second_16_streams=together, **unused
    )


@pytest.mark.parametrize(
    ("low", "marks"),
    [
        ((3.0, 0.5, 20, 200), [None, None]),
        ((3.0, 0.5, 9, 90), ["max", None]),
        ((3.0, 0.5, 10.2, 102), ["max", None]),  # faster only within the noise
        ((3.0, 0.5, 20, 90), [None, None]),  # faster alone
        ((3.0, 0.5, 9, 200), [None, None]),  # faster under load
        ((1.0, 0.5, 20, 200), [None, "low"]),  # the smaller model is the better one
        ((1.995, 0.01, 20, 200), [None, None]),  # a lower precision that the text happens to favour
        ((1.995, 0.01, 9, 90), ["max", None]),
    ],
)
def test_a_tier_that_is_worse_and_no_faster_is_marked(low, marks):
    tiers = [figures("low", *low), figures("max", 2.0, 0, 10, 100)]
    assert [dominated_by(tier, tiers) for tier in tiers] == marks


def test_the_command_prints_json_for_the_users_text(siblings, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("Some words of our own. " * 20)
    small, large = siblings
    arguments = [large, f"{large}:int8", small, "--data", str(tmp_path / "a.txt"), "--max-tokens", "50"]
    assert main(["compare", *arguments, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    low, medium, top = result["tiers"]
    assert (result["tokens"], result["data"]) == (50, str(tmp_path / "a.txt"))
    assert (medium["name"], medium["dtype"]) == ("medium", "int8")
    assert 0 == top["kl_from_top"] < medium["kl_from_top"] < low["kl_from_top"] / 10


def test_the_table_shows_the_bundled_supernet_on_the_sample_and_its_marks(monkeypatch, capsys):
    monkeypatch.setattr(report, "measure_speed", lambda *_: [10.0, 40.0, 30.0, 20.0, 15.0])
    assert main(["compare", "--max-tokens", "200"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("200 tokens of the bundled sample")
    assert [line.split("  ")[0] for line in lines[3:5]] == ["low *", "medium"]
    assert any(line.startswith("* low is worse and no faster than ") for line in lines)


def test_a_bad_file_is_refused_before_the_models_are_opened(tmp_path, capsys):
    assert main(["compare", str(tmp_path / "no-model"), "--data", str(tmp_path / "no.txt")]) == 1
    assert "Cannot read" in capsys.readouterr().err
