"""What a run is asked to do, and how its recipe, data and starting model settle into a spec."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from tierserve.model.config import parse_spec
from tierserve.model.model import Model, Vocabulary
from tierserve.model.spec import Spec
from tierserve_train.config import Config, ConfigError
from tierserve_train.data.corpus import Corpus
from tierserve_train.data.inputs import Inputs
from tierserve_train.data.tokenizer import same_ids
from tierserve_train.learning import selection
from tierserve_train.learning.learner import InitialWeights
from tierserve_train.runs.checkpoints import Checkpoint
from tierserve_train.runs.lineage import Lineage, Origin, Stage, full_name
from tierserve_train.runs.steering import Steering


@dataclass(frozen=True)
class Job:
    config: Config
    inputs: Inputs
    vocabulary: Vocabulary | None = None  # None takes the prepared data's, or trains one
    start: InitialWeights = field(default_factory=InitialWeights)
    teacher: Model | None = None
    origin: Origin = field(default_factory=Origin)
    parent: Checkpoint | None = None  # the checkpoint of another run that this one branches from
    steering: Steering = field(default_factory=Steering)

    def spec(self, vocabulary: Vocabulary | None = None) -> Spec:
        """The recipe's model, with room for every id of the tokenizer. Refuses a recipe that does not suit it."""
        spec = parse_spec(self.config.model)
        if spec.type == "llama":
            raise ConfigError("An ordinary model cannot be trained: give a supernet, and this one as its --teacher.")
        weights = selection.loss_weights(spec, self.config.objective)
        selection.check(spec, self.config.objective)
        if "trained" not in self.config.model:
            spec = replace(spec, trained=tuple(size for size in spec.supported if weights[size]))
        if (vocabulary := vocabulary or self.vocabulary) and vocabulary.size > spec.vocab_size:
            spec = replace(spec, vocab_size=math.ceil(vocabulary.size / 64) * 64)
        if self.seq_len > spec.seq_len:
            raise ConfigError(f"data.seq_len is above the model's context of {spec.seq_len}: raise model.seq_len too.")
        if self.seq_len % min(self.seq_len, self.config.data.early_seq_len or 1):
            raise ConfigError(f"data.early_seq_len must divide the sequence length, which is {self.seq_len}.")
        if self.teacher:
            self._check_teacher(self.teacher, vocabulary or self.inputs.prepared_vocabulary())
        return spec

    @property
    def seq_len(self) -> int:
        return self.config.data.seq_len or parse_spec(self.config.model).seq_len

    def identity(self) -> dict[str, Any]:
        """Everything that decides the weights, except the schedule. A run resumes only if this is unchanged."""
        models = {"the starting model": _digest(self.start.weights)}
        if self.teacher:
            models["--teacher"] = _digest(self.teacher.weights)
        if self.parent:
            models["--branch-from"] = f"step {self.parent.step}"
        return recipe_identity(self.config) | self.inputs.identity(self.vocabulary) | models

    def lineage(self, step: int) -> Lineage:
        """The lineage of the weights after `step`."""
        config, first_step = self.config, self.parent.step + 1 if self.parent else 1
        starts = sorted(
            {first_step, *(after + 1 for after, _ in config.schedule.lr_changes if first_step <= after < step)}
        )
        stage = Stage(
            kind=self.origin.kind,
            source=self.origin.source,
            data=self.inputs.names(),
            teacher=full_name(self.teacher) if self.teacher else None,
            first_step=first_step,
            step=step,
            steps=config.schedule.steps,
            batch_size=config.data.batch_size,
            seq_len=self.seq_len,
            seed=config.seed,
            lrs=[(start, config.optim.lr * config.schedule.level(start)) for start in starts],
            weight_decay=config.optim.weight_decay,
        )
        return (*self.origin.lineage, stage)

    def corpora(self, cache: Path) -> tuple[Corpus, Corpus]:
        return self.inputs.corpora(cache, self.vocabulary, self.spec(), self.config.data)

    def _check_teacher(self, teacher: Model, vocabulary: Vocabulary | None) -> None:
        if vocabulary and not same_ids(vocabulary, teacher.vocabulary):
            raise ConfigError(
                f"The teacher {teacher.name} has another tokenizer than the model to train: change --teacher, or "
                "start a new model with the teacher as the --tokenizer of both `run` and `prepare`."
            )
        if self.seq_len > teacher.spec.seq_len:
            raise ConfigError(
                f"The teacher {teacher.name} has a context of {teacher.spec.seq_len}: set data.seq_len to at most that."
            )
        if self.config.objective.distill != "none":
            raise ConfigError("--teacher and objective.distill each choose a teacher: leave one out.")


def recipe_identity(config: Config) -> dict[str, Any]:
    return {key: value for key, value in asdict(config).items() if key not in ("system", "schedule")}


def _digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].float().contiguous().numpy().data)
    return digest.hexdigest()
