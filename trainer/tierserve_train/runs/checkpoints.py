"""Training checkpoints, through torch.distributed.checkpoint. Any number of ranks can read what another wrote."""

import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp

from tierserve.errors import TierserveError
from tierserve.model.config import parse_spec, spec_json
from tierserve.model.layout import tensor_shapes
from tierserve.model.model import Model, Vocabulary
from tierserve.model.spec import Spec
from tierserve.model.vocabulary import read_vocabulary
from tierserve_train import files
from tierserve_train.config import Config, Schedule
from tierserve_train.data.corpus import write_vocabulary
from tierserve_train.learning.learner import Learner
from tierserve_train.recipes import parse

RECORD_FILE = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    skips: int
    spec: Spec  # with the validation losses of this step, if they were taken
    config: Config

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        record = files.read_record(folder / RECORD_FILE)
        return cls(folder, record["step"], record["skips"], parse_spec(record["spec"]), parse(Config, record["config"]))

    def restore(self, learner: Learner) -> None:
        self._load(learner.state(), learner.world.size == 1)
        learner.skips = self.skips

    def model(self) -> Model:
        weights = {name: torch.empty(shape) for name, shape in tensor_shapes(self.spec).items()}
        self._load({f"weights.{name}": tensor for name, tensor in weights.items()}, alone=True)
        return Model(self.folder.resolve().parents[1].name, self.spec, weights, read_vocabulary(self.folder))

    def _load(self, state: dict[str, Tensor], alone: bool) -> None:
        with _explained(f"Cannot read {self.folder}", "Remove that folder to go back to an earlier checkpoint."):
            dcp.load(state, checkpoint_id=self.folder, no_dist=alone)  # type: ignore[attr-defined]


def saved(run: Path) -> list[Checkpoint]:
    """The whole checkpoints of a run, oldest first."""
    folders = [path for path in run.glob("checkpoints/*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(map(Checkpoint.read, folders), key=lambda checkpoint: checkpoint.step)


def latest(run: Path, schedule: Schedule) -> Checkpoint | None:
    """The furthest checkpoint that a run on this schedule would have passed through."""
    usable = [each for each in saved(run) if each.config.schedule.agrees(schedule, each.step)]
    return usable[-1] if usable else None


def save(run: Path, step: int, learner: Learner, vocabulary: Vocabulary, losses: Mapping[str, float]) -> Checkpoint:
    """Nothing that was saved before is touched until the new checkpoint is whole."""
    world, folder = learner.world, run / "checkpoints" / f"step-{step}"
    spec = replace(learner.spec, tier_losses={learner.spec.tier(name).size: loss for name, loss in losses.items()})
    checkpoint, scratch = Checkpoint(folder, step, learner.skips, spec, learner.config), files.partial(folder)
    fix = "The earlier checkpoints are intact: make room, then run the same command to resume."
    try:
        with _explained(f"Cannot save {folder}", fix):
            world.once(lambda: shutil.rmtree(scratch, ignore_errors=True))
            dcp.save(learner.state(), checkpoint_id=scratch, no_dist=world.size == 1)  # type: ignore[attr-defined]
            world.once(lambda: _finish(checkpoint, vocabulary))
    finally:
        if world.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
    return checkpoint


def _finish(checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
    folder, schedule = checkpoint.folder, checkpoint.config.schedule
    write_vocabulary(vocabulary, files.partial(folder))
    record = {"step": checkpoint.step, "skips": checkpoint.skips, "spec": spec_json(checkpoint.spec)}
    files.write_record(files.partial(folder) / RECORD_FILE, record | {"config": asdict(checkpoint.config)})
    files.discard(folder)  # it can only be from before the run was extended
    files.commit(folder)

    # Keep this one, the one before it in case this one is damaged, and the last before the decay, to extend from.
    path = [
        each
        for each in saved(folder.parents[1])
        if each.step <= checkpoint.step and each.config.schedule.agrees(schedule, each.step)
    ]
    kept = {each.folder for each in path[-2:] + [each for each in path if each.step <= schedule.decay_start][-1:]}
    for other in set(folder.parent.glob("step-*")) - kept:
        files.discard(other)


@contextmanager
def _explained(what: str, fix: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is ")  # that one process is saving alone
            yield
    except (dcp.CheckpointException, OSError) as error:  # type: ignore[attr-defined]
        cause: BaseException = error if isinstance(error, OSError) else next(iter(error.failures.values()))[0]
        while not isinstance(cause, OSError) and cause.__context__:
            cause = cause.__context__
        reason = getattr(cause, "strerror", None) or str(cause).partition("\n")[0]
        raise TierserveError(f"{what}: {reason}. {fix}") from None
