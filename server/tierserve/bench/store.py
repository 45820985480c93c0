"""Saves runs as JSON, and loads them again."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tierserve.bench.result import Result
from tierserve.bench.summary import Run, Summary
from tierserve.bench.workload import Call
from tierserve.errors import TierserveError

VERSION = 2  # results of version 1 lack `tier_changes`, `text` and `needed_ms`


def save_runs(path: Path, runs: Sequence[Run], about: Mapping[str, Any] | None = None) -> None:
    """`about` is any record of the setting. The file is replaced in one step, so it can be saved after each run."""
    document = {"version": VERSION, "about": about or {}, "runs": [asdict(run) for run in runs]}
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)


def load_runs(path: Path) -> list[Run]:
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > VERSION:
            raise TierserveError(f"{path} was written by a newer tierserve. Upgrade to read it.")
        return [
            Run(run["label"], run["load"], Summary(**run["summary"]), [*map(_result, run["results"])], run["unit"])
            for run in document["runs"]
        ]
    except OSError as error:
        raise TierserveError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise TierserveError(f"{path} is not a file that `tierserve bench --json` wrote.") from None


def _result(saved: dict[str, Any]) -> Result:
    return Result(**{**saved, "call": Call(**saved["call"])})
