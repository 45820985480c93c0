"""`tierserve-train tasks`. All but the first two tests need lm-evaluation-harness, and none needs its data."""

import json
import random
from functools import cache

import pytest
import torch

from tests.model.support import FAMILIES, SMALL, noisy_model
from tests.train.training import GOLDEN, command, refusal, stories
from tierserve.model.formats.export import write_model
from tierserve.model.module import Supernet
from tierserve.model.source import open_model
from tierserve_train.cli import tasks as tasks_command
from tierserve_train.learning.frozen import FrozenModel
from tierserve_train.tasks import likelihoods
from tierserve_train.tasks.results import PAPER_TASKS

CPU = torch.device("cpu")


@torch.no_grad()
def slow_likelihoods(model, pairs):
    module, results = Supernet(model.spec), []
    module.load_state_dict(dict(model.weights))
    for context, rest in pairs:
        ids = torch.tensor([(context + rest)[:-1][-model.spec.seq_len :]])
        tiers = [module(ids, tier)[0, -len(rest) :].log_softmax(-1) for tier in model.spec.tiers]
        results.append([(float(x[range(len(rest)), rest].sum()), x.argmax(-1).tolist() == rest) for x in tiers])
    return results


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_and_shared_sequences_score_as_each_does_alone(family, monkeypatch):
    monkeypatch.setattr(likelihoods, "TOKENS_AT_ONCE", 40)
    model, draw = noisy_model(SMALL | FAMILIES[family] | {"seq_len": 12, "vocab_size": 4}), random.Random(0)
    pairs = [[draw.choices(range(4), k=draw.randint(1, most)) for most in (20, 4)] for _ in range(12)]
    pairs += [[pairs[0][0], [choice]] for choice in range(4)] + [[[1, 2], [3, 0]], [[1, 2, 3], [0]]]
    fast = torch.tensor(likelihoods.likelihoods(FrozenModel(model, CPU, torch.float32), pairs, CPU))
    torch.testing.assert_close(fast, torch.tensor(slow_likelihoods(model, pairs)), atol=1e-4, rtol=0)
    assert fast[..., 1].any()


def test_a_missing_harness_or_folder_is_named(monkeypatch, tmp_path, capsys):
    assert "no folder" in refusal(capsys, "tasks", "--include-path", tmp_path / "absent")
    monkeypatch.setattr(tasks_command, "find_spec", lambda name: None)
    assert "`tasks` extra" in refusal(capsys, "tasks")


def made_up_row(text, n):
    """Has the columns of all the 13 tasks' data sets that do not clash."""
    row = dict.fromkeys(("Body", "Question", "question", "goal", "passage", "query", "text", "ctx_a", "ctx_b"), text)
    row |= dict.fromkeys(("sol1", "choice1", "option1"), "a ball") | dict.fromkeys(("sol2", "choice2", "option2"), "it")
    return row | {
        "Answer": f"{n}.0",
        "label": n % 2,
        "answer": 1 + n % 2,
        "gold": [n % 2],
        "answerKey": "AB"[n % 2],
        "premise": text,
        "activity_label": "Play",
        "sentence": f"{text} Then _ fell.",
        **dict.fromkeys(("choices", "endings"), ("a ball", "the moon", "it", "cake")),
    }


def made_up_data(path, name=None, **_):
    import datasets

    rows = [made_up_row(text[:14] + str(n), n) for n, text in enumerate(stories(7))]
    if "arc" in path:
        rows = [row | {"choices": {"label": ["A", "B"], "text": ["it", "cake"]}} for row in rows]
    elif name == "copa":
        rows = [row | {"question": "cause"} for row in rows]
    elif "winogrande" in path:
        rows = [row | {"answer": str(row["answer"])} for row in rows]
    return datasets.DatasetDict(dict.fromkeys(("train", "dev", "validation", "test"), datasets.Dataset.from_list(rows)))


@cache
def manager(*folders):
    """Reading the harness's thousands of task files takes seconds."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=list(folders))


@pytest.fixture
def harness(monkeypatch):
    """The real one, with made-up rows in place of every download."""
    pytest.importorskip("lm_eval")
    from tierserve_train.tasks import harness

    monkeypatch.setattr("datasets.load_dataset", made_up_data)
    monkeypatch.setattr(harness, "TaskManager", lambda include_path: manager(*include_path))
    return harness


def results(capsys, *arguments):
    capsys.readouterr()
    command("tasks", *arguments, "--json", "--device", "cpu")
    return json.loads(capsys.readouterr().out)


def test_all_13_tasks_give_every_tier_an_accuracy(harness, tmp_path, capsys):
    model = noisy_model(SMALL | {"supported": [1, 2], "n_layers": 1, "vocab_size": 300})
    write_model(model, tmp_path)
    report = results(capsys, tmp_path, "--limit", 1)
    assert tuple(report["tasks"]) == PAPER_TASKS and len(PAPER_TASKS) == 13 and report["shots"] == 5
    plain = {name for name, task in report["tasks"].items() if task["metric"] == "acc"}
    assert plain == {"svamp", "mmlu", "copa", "winogrande", "lambada_openai", "boolq"}
    assert report["tasks"]["mmlu"]["items"] == 57 and report["tasks"]["mmlu"]["cut"] == 1
    for tier in model.spec.tiers:
        total = sum(task["accuracies"][tier.name] for task in report["tasks"].values())
        assert report["means"][tier.name] == pytest.approx(total / 13)


def test_every_tier_is_marked_on_its_own_likelihoods_of_the_same_prompts(harness, monkeypatch, capsys):
    asked, model = [], open_model(str(GOLDEN / "shell"))

    def noted(frozen, pairs, device):
        asked.append(pairs)
        return likelihoods.likelihoods(frozen, pairs, device)

    monkeypatch.setattr(harness, "likelihoods", noted)
    report = results(capsys, GOLDEN / "shell", "--tasks", "boolq,svamp", "--shots", 2)
    boolq, svamp = asked  # once for all the tiers
    scores = torch.tensor(slow_likelihoods(model, boolq))[..., 0].unflatten(0, (7, 2))
    right = (scores.argmax(1) == torch.arange(7)[:, None] % 2).float().mean(0)
    assert list(report["tasks"]["boolq"]["accuracies"].values()) == pytest.approx(right.tolist())
    context, answer = map(model.vocabulary.tokenizer.decode, svamp[3])
    assert context.count("Answer:") == 3 and answer == " 3."


def test_a_task_that_cannot_run_stops_the_command_before_any_scoring(harness, monkeypatch, capsys):
    def unreachable(path, **options):
        if "piqa" in path:
            raise ConnectionError("no route")
        return made_up_data(path, **options)

    monkeypatch.setattr(harness, "likelihoods", None)
    monkeypatch.setattr("datasets.load_dataset", unreachable)
    assert "no task or group 'piqqa'" in refusal(capsys, "tasks", "--tasks", "boolq", "piqqa")
    assert "Cannot load the task piqa (no route)" in refusal(capsys, "tasks", "--tasks", "boolq", "piqa")
    assert "against a server" in refusal(capsys, "tasks", "--tasks", "boolq", "gsm8k")
