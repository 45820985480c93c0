"""Runs lm-evaluation-harness on every tier. The harness words the prompts and does the marking."""

# mypy: disable-error-code="import-not-found, import-untyped, misc"

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import lm_eval
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager

from tierserve.errors import TierserveError
from tierserve.model.model import Model
from tierserve_train.learning.frozen import FrozenModel
from tierserve_train.learning.world import World
from tierserve_train.progress import say
from tierserve_train.tasks.likelihoods import Likelihood, Pair, likelihoods
from tierserve_train.tasks.results import Results, TaskResult

METRICS = ("acc_norm", "acc")  # a task is marked by the first that it has
SEED = 1234  # the harness's own, for the choice of examples


class TierLM(TemplateLM):
    """Answers as the tier `tier`. The first tier to be asked scores all tiers, in one pass if they nest."""

    backend = "causal"

    def __init__(self, model: Model, frozen: FrozenModel, world: World) -> None:
        super().__init__()
        self.vocabulary, self.frozen, self.world = model.vocabulary, frozen, world
        self.tier, self.cut = 0, 0
        self.known: dict[tuple[str, str], list[Likelihood]] = {}

    @property
    def eot_token_id(self) -> int:
        return self.vocabulary.start_id  # stands for an empty context

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return list(self.vocabulary.tokenizer.encode(string, add_special_tokens=add_special_tokens is not False).ids)

    def loglikelihood(self, requests: list[Any]) -> list[Likelihood]:
        if new := [request for request in requests if request.args not in self.known]:
            scored = super().loglikelihood(new, disable_tqdm=True)
            self.known.update(zip((request.args for request in new), scored, strict=True))
        return [self.known[request.args][self.tier] for request in requests]

    def _loglikelihood_tokens(self, requests: list[Any], **_: object) -> list[list[Likelihood]]:
        pairs: list[Pair] = [(context or [self.eot_token_id], rest) for _, context, rest in requests]
        self.cut += sum(len(context) + len(rest) - 1 > self.frozen.spec.seq_len for context, rest in pairs)
        return likelihoods(self.frozen, pairs, self.world.device)

    def generate_until(self, requests: list[Any]) -> NoReturn:
        raise NotImplementedError("_load refuses such a task")

    loglikelihood_rolling = generate_until


def run_tasks(
    model: Model, world: World, names: Sequence[str], shots: int, limit: int | None, folders: Sequence[Path]
) -> Results:
    manager = TaskManager(include_path=[Path(__file__).parent, *folders])
    if unknown := [name for name in names if name not in manager.all_subtasks and name not in manager.all_groups]:
        raise TierserveError(f"The harness has no task or group {unknown[0]!r}: `lm_eval ls tasks` lists them.")
    loaded = {name: _load(manager, name, shots) for name in names}  # all the data is here before any work is done
    frozen, results = FrozenModel(model, world.device, world.dtype), {}
    for number, (name, tasks) in enumerate(loaded.items(), 1):
        say(f"{name}, {number} of {len(loaded)}")
        results[name] = _run(TierLM(model, frozen, world), name, tasks, limit)
    return Results(lm_eval.__version__, shots, results)


def _load(manager: Any, name: str, shots: int) -> Any:
    try:
        loaded = manager.load([name])
    except Exception as error:  # whatever a data set's loader raises
        raise TierserveError(
            f"Cannot load the task {name} ({' '.join(str(error).split())}): leave it out of --tasks, or give "
            "--include-path a folder with a task file of that name that reads a local copy."
        ) from error
    for task in loaded["tasks"].values():
        if task.get_config("output_type") not in ("loglikelihood", "multiple_choice"):
            raise TierserveError(f"{name} is not marked by the likelihood of given answers: run it against a server.")
        if task.get_config("num_fewshot") != 0:  # as in the harness, a task that asks for none gets none
            task.set_config("num_fewshot", shots)
        if task.multiple_target:  # AGIEval lists its right choices, and the harness cannot write a list as an example
            task.fewshot_cfg.doc_to_target = lambda doc, task=task: task.doc_to_target(doc)[0]
    return loaded


def _run(tiers: TierLM, name: str, loaded: Any, limit: int | None) -> TaskResult:
    accuracies = {}
    for tier in tiers.frozen.spec.tiers:
        tiers.tier = tier.index
        random.seed(0)  # every tier gets the same prompts
        for task in loaded["tasks"].values():
            task.set_fewshot_seed(SEED)
        report = lm_eval.evaluate(tiers, loaded, limit, bootstrap_iters=0, log_samples=False)
        marks = report["results"].get(name, {})
        if (metric := next((each for each in METRICS if f"{each},none" in marks), None)) is None:
            raise TierserveError(f"{name} reports no accuracy: leave it out of --tasks.")
        accuracies[tier.name] = float(marks[f"{metric},none"])
    items = sum(each["effective"] for each in report["n-samples"].values())
    return TaskResult(str(metric), items, tiers.cut / max(1, len(tiers.known)), accuracies)
