"""Decides whether a folder may hold a run: it must be empty, or hold this very run."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tierserve.errors import TierserveError
from tierserve.model.formats.files import SPEC_FILE
from tierserve_train import files
from tierserve_train.config import Config, Schedule
from tierserve_train.recipes import merge, parse
from tierserve_train.runs import checkpoints
from tierserve_train.runs.checkpoints import Checkpoint
from tierserve_train.runs.job import Job, recipe_identity

RECORD_FILE = "run.json"


def check_no_foreign_files(folder: Path) -> None:
    own = (RECORD_FILE, files.partial(Path(RECORD_FILE)).name, files.LOCK_FILE, "lost+found")
    if not (folder / RECORD_FILE).exists() and any(path.name not in own for path in folder.iterdir()):
        raise TierserveError(f"{folder} holds files that are not a training run's: choose another --out.")


def claim(folder: Path, job: Job, identity: Mapping[str, Any]) -> tuple[Config, Checkpoint | None]:
    """Returns the recipe to follow, and the checkpoint to follow it from. `identity` is the job's."""
    identity, asked = _as_stored(identity), job.config.schedule
    schedule, to_keep = asked, set(job.config.system.keep_steps)
    if (folder / RECORD_FILE).exists():
        record = files.read_record(folder / RECORD_FILE)
        # A setting that is newer than the run had its default.
        changed = _changes(merge(_as_stored(recipe_identity(Config())), record["identity"]), identity)
        if checkpoints.saved(folder) or (folder / SPEC_FILE).exists():
            if changed:
                hint = " Add --lr to change its learning rate from here on." * (changed == ["optim.lr"])
                changed.sort(key=lambda name: name.startswith("model."))  # they are many, and follow from the rest
                raise TierserveError(
                    f"{folder} holds another run, which differs in {', '.join(changed[:5])}: "
                    f"choose another --out, or repeat that run's command to resume it.{hint}"
                )
            schedule = _resumed_schedule(
                folder, parse(Schedule, record["asked"]), parse(Schedule, record["schedule"]), asked
            )
            to_keep.update(record.get("keep_steps", ()))
        elif changed:  # it stopped before it had trained anything
            files.discard(folder / "data")
    checkpoint = checkpoints.latest(folder, schedule) or job.parent
    done = checkpoint.step if checkpoint else 0
    schedule = job.steering.apply(schedule, done, job.config.optim.lr)
    checkpoints.keep(folder, job.config.system, schedule, range(done + 1, max(asked.steps, schedule.steps) + 1))
    system = replace(job.config.system, keep_steps=tuple(sorted(step for step in to_keep if step > done)))
    record = {"identity": identity, "asked": asdict(asked), "schedule": asdict(schedule)}
    files.write_record(folder / RECORD_FILE, record | {"keep_steps": system.keep_steps})
    return replace(job.config, schedule=schedule, system=system), checkpoints.latest(folder, schedule) or job.parent


def trained_model_keys(folder: Path) -> dict[str, Any] | None:
    """The recipe's [model] of a run that can be resumed here, or None."""
    if not ((folder / RECORD_FILE).exists() and checkpoints.saved(folder)):
        return None
    return dict(files.read_record(folder / RECORD_FILE)["identity"]["model"])


def _resumed_schedule(folder: Path, asked_before: Schedule, followed: Schedule, asked: Schedule) -> Schedule:
    if asked == asked_before:
        schedule = followed
    elif asked.steps > followed.steps:  # the warmup and changes of learning rate are in the past, so they stay
        past = [change for change in followed.lr_changes if change[0] <= followed.decay_start]
        future = [change for change in asked.lr_changes if change[0] > followed.decay_start]
        schedule = replace(asked, warmup_steps=followed.warmup_steps, lr_changes=(*past, *future))
    else:
        raise TierserveError(
            f"{folder} holds a run of {followed.steps} steps on another schedule: "
            "ask for the same to resume it, for more steps to extend it, for a --cooldown to end it sooner, "
            "or for another --out."
        )
    if not checkpoints.saved(folder):
        raise TierserveError(f"{folder} holds a trained model whose checkpoints are gone: choose another --out.")
    return schedule


def _as_stored(identity: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(identity)))


def _changes(old: Any, new: Any, name: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        return [each for key in old | new for each in _changes(old.get(key), new.get(key), f"{name}.{key}")]
    return [] if old == new else [name.lstrip(".")]
