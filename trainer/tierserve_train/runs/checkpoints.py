"""Training checkpoints, through torch.distributed.checkpoint. Any number of ranks can read what another wrote."""

import re
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import chain, count
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp

from tierserve.errors import TierserveError
from tierserve.model.config import parse_spec, spec_json
from tierserve.model.model import Model, Vocabulary
from tierserve.model.spec import Spec
from tierserve.model.tensor_shapes import tensor_shapes
from tierserve.model.tokenization.vocabulary import read_vocabulary
from tierserve_train import files
from tierserve_train.config import Config, Schedule, System
from tierserve_train.data.corpus import write_vocabulary
from tierserve_train.learning.learner import Learner
from tierserve_train.recipes import parse
from tierserve_train.runs.lineage import Lineage, Stage, with_lineage

RECORD_FILE = "checkpoint.json"
KEEP_FILE = "keep"  # marks a checkpoint that is never pruned
EARLIER = "earlier"  # the folder for what a run left behind when it was extended


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    skips: int
    spec: Spec  # with the validation losses of this step, if they were taken
    config: Config
    lineage: Lineage = ()  # empty in a checkpoint of the first release
    frozen: Mapping[str, Sequence[int]] | None = None  # as in InitialWeights; None from the first release

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        record = files.read_record(folder / RECORD_FILE)
        spec, config = parse_spec(record["spec"]), parse(Config, record["config"])
        stages = tuple(Stage(**stage) for stage in record.get("lineage", ()))
        return cls(folder, record["step"], record["skips"], spec, config, stages, record.get("frozen"))

    @property
    def finished(self) -> bool:
        return self.step == self.config.schedule.steps

    @property
    def progress(self) -> str:
        return f"step {self.step} of {self.config.schedule.steps} ({'finished' if self.finished else 'unfinished'})"

    @property
    def kept(self) -> bool:
        return (self.folder / KEEP_FILE).exists()

    def keep(self) -> None:
        if not self.kept:
            (self.folder / KEEP_FILE).touch()

    def restore(self, learner: Learner) -> None:
        self._load(learner.state(), learner.world.size == 1)
        learner.skips = self.skips

    def entries(self) -> set[str]:
        """The names of what it stores, as in `Learner.state`."""
        return set(dcp.FileSystemReader(self.folder).read_metadata().state_dict_metadata)  # type: ignore[attr-defined]

    def model(self) -> Model:
        weights = {name: torch.empty(shape) for name, shape in tensor_shapes(self.spec).items()}
        self._load({f"weights.{name}": tensor for name, tensor in weights.items()}, alone=True)
        model = Model(self.folder.resolve().parents[1].name, self.spec, weights, read_vocabulary(self.folder))
        return with_lineage(model, self.lineage)

    def _load(self, state: dict[str, Tensor], alone: bool) -> None:
        with _explained(f"Cannot read {self.folder}", "Remove that folder to go back to an earlier checkpoint."):
            dcp.load(state, checkpoint_id=self.folder, no_dist=alone)  # type: ignore[attr-defined]


def saved(run: Path) -> list[Checkpoint]:
    """The whole checkpoints of a run, oldest first."""
    folders = [path for path in run.glob("checkpoints/*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(map(Checkpoint.read, folders), key=lambda checkpoint: checkpoint.step)


def latest(run: Path, schedule: Schedule) -> Checkpoint | None:
    """The furthest checkpoint that a run on this schedule would have passed through."""
    return next(reversed(_on_schedule(run, schedule)), None)


def save(
    run: Path, step: int, learner: Learner, vocabulary: Vocabulary, losses: Mapping[str, float], lineage: Lineage
) -> Checkpoint:
    """Nothing that was saved before is touched until the new checkpoint is whole."""
    world, folder = learner.world, run / "checkpoints" / f"step-{step}"
    spec = replace(learner.spec, tier_losses={learner.spec.tier(name).size: loss for name, loss in losses.items()})
    checkpoint = Checkpoint(folder, step, learner.skips, spec, learner.config, lineage, learner.start.frozen)
    scratch = files.partial(folder)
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


def keep(run: Path, system: System, schedule: Schedule, ahead: range) -> None:
    """Marks the existing checkpoints that are to be kept. Refuses a step that is neither saved nor in `ahead`."""
    path = {each.step: each for each in _on_schedule(run, schedule)}
    if gone := [step for step in system.keep_steps if step not in path and step not in ahead]:
        there = f"choose among {', '.join(map(str, path))}, or " if path else "choose "
        raise TierserveError(
            f"Cannot keep step {gone[0]}, which this run neither has nor will reach: "
            f"{there}a step after {ahead.start - 1} and up to {ahead.stop - 1}."
        )
    for step in filter(system.keeps, path):
        path[step].keep()


def free_path(folder: Path) -> Path:
    """The first of `folder`, `folder-2`, `folder-3`... that does not exist."""
    names = chain([folder], (folder.with_name(f"{folder.name}-{number}") for number in count(2)))
    return next(name for name in names if not name.exists())


def _on_schedule(run: Path, schedule: Schedule) -> list[Checkpoint]:
    """The checkpoints that were trained with the learning rates that `schedule` gives up to their step."""
    return [each for each in saved(run) if each.config.schedule.agrees(schedule, each.step)]


def _finish(checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
    folder, run, schedule = checkpoint.folder, checkpoint.folder.parents[1], checkpoint.config.schedule
    write_vocabulary(vocabulary, files.partial(folder))
    record = {"step": checkpoint.step, "skips": checkpoint.skips, "spec": spec_json(checkpoint.spec)}
    record |= {"config": asdict(checkpoint.config), "lineage": list(map(asdict, checkpoint.lineage))}
    files.write_record(files.partial(folder) / RECORD_FILE, record | {"frozen": checkpoint.frozen})
    if checkpoint.config.system.keeps(checkpoint.step):
        replace(checkpoint, folder=files.partial(folder)).keep()
    _set_aside(run, schedule)
    files.discard(folder)  # it can only be from before the run was extended
    files.commit(folder)

    # Keep this one, the one before it in case this one is damaged, and the last before the decay, to extend from.
    path = [each for each in _on_schedule(run, schedule) if each.step <= checkpoint.step]
    kept = path[-2:] + [each for each in path if each.step <= schedule.decay_start][-1:]
    kept += [each for each in path if each.kept]
    for other in set(folder.parent.glob("step-*")) - {each.folder for each in kept}:
        files.discard(other)


def _set_aside(run: Path, schedule: Schedule) -> None:
    """After an extension, moves the old decay's furthest checkpoint, and its kept ones, to `earlier/`."""
    left = [each for each in saved(run) if not each.config.schedule.agrees(schedule, each.step)]
    for each in left:
        if each.kept or each is left[-1]:
            (run / EARLIER).mkdir(exist_ok=True)
            each.folder.replace(free_path(run / EARLIER / each.folder.name))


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
