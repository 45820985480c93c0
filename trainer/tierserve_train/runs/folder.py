"""Decides whether a folder may hold a run: it must be empty, or hold this very run."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tierserve.errors import TierserveError
from tierserve_train import files
from tierserve_train.config import Schedule
from tierserve_train.runs import checkpoints

RECORD_FILE = "run.json"


def claim(folder: Path, identity: Mapping[str, Any], asked: Schedule) -> Schedule:
    """Returns the schedule to follow. `identity` is all else that decides the weights."""
    identity, schedule = json.loads(json.dumps(identity)), asked
    if (folder / RECORD_FILE).exists():
        record = files.read_record(folder / RECORD_FILE)
        changed = _changes(record["identity"], identity)
        if checkpoints.saved(folder) or (folder / "model.json").exists():
            if changed:
                raise TierserveError(
                    f"{folder} holds another run, which differs in {', '.join(changed[:5])}: "
                    "choose another --out, or repeat that run's command to resume it."
                )
            schedule = _continued(folder, Schedule(**record["asked"]), Schedule(**record["schedule"]), asked)
        elif changed:  # it stopped before it had trained anything
            files.discard(folder / "data")
    elif any(path != files.partial(folder / RECORD_FILE) and path.name != "lost+found" for path in folder.iterdir()):
        raise TierserveError(f"{folder} holds files that are not a training run's: choose another --out.")
    files.write_record(
        folder / RECORD_FILE, {"identity": identity, "asked": asdict(asked), "schedule": asdict(schedule)}
    )
    return schedule


def trained_model_keys(folder: Path) -> dict[str, Any] | None:
    """The recipe's [model] of a run that can be resumed here, or None."""
    if not ((folder / RECORD_FILE).exists() and checkpoints.saved(folder)):
        return None
    return dict(files.read_record(folder / RECORD_FILE)["identity"]["model"])


def _continued(folder: Path, asked_before: Schedule, followed: Schedule, asked: Schedule) -> Schedule:
    if asked == asked_before:
        schedule = followed
    elif asked.steps > followed.steps:  # the warmup is in the past, so it keeps its length
        schedule = replace(asked, warmup_steps=followed.warmup_steps)
    else:
        raise TierserveError(
            f"{folder} holds a run of {followed.steps} steps on another schedule: "
            "ask for the same to resume it, for more steps to extend it, or for another --out."
        )
    if not checkpoints.saved(folder):
        raise TierserveError(f"{folder} holds a trained model whose checkpoints are gone: choose another --out.")
    return schedule


def _changes(old: Any, new: Any, name: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        return [each for key in old | new for each in _changes(old.get(key), new.get(key), f"{name}.{key}")]
    return [] if old == new else [name.lstrip(".")]
