"""Which of a run's weights are published."""

from pathlib import Path
from typing import NamedTuple

from tierserve.errors import TierserveError
from tierserve.model.formats.files import SPEC_FILE
from tierserve.model.model import Model
from tierserve.model.source import open_checkpoint
from tierserve_train.runs import checkpoints
from tierserve_train.runs.checkpoints import Checkpoint
from tierserve_train.runs.model_loader import open_served, open_trained

LAST = "last"


class Selected(NamedTuple):
    model: Model
    checkpoint: Checkpoint | None
    message: str  # tells the user what was taken, and what else there is


def select_weights(source: str | None, step: int | str | None, tokenizer: str | None) -> Selected:
    """Without a `step`, a run stands for the model that it serves, and only if it has none for its last checkpoint.

    The two differ while a run is being extended: the checkpoint is then from before a decay, and often the worse.
    """
    run = Path(source).expanduser() if source else None
    saved = checkpoints.saved(run) if run else []
    if not (run and saved):
        if step is not None:
            raise TierserveError(f"--step chooses among a run's checkpoints, and {source} has none: leave it out.")
        model, checkpoint = open_trained(source, tokenizer)
        return Selected(model, checkpoint, f"Taking {checkpoint.progress if checkpoint else model.name}.")

    # An extension sets the old decay aside. If a step exists there too, the present schedule's wins.
    aside = sorted(run.glob(f"{checkpoints.EARLIER}/step-*/{checkpoints.RECORD_FILE}"))
    saved = [Checkpoint.read(record.parent) for record in aside] + saved
    steps = ", ".join(map(str, sorted({each.step for each in saved})))
    if step is None and (run / SPEC_FILE).exists():
        spec = open_checkpoint(str(run)).spec  # its validation losses tell one step from another
        found = next((each for each in reversed(saved) if each.finished and each.spec == spec), None)
    else:
        found = next((each for each in reversed(saved) if step in (None, LAST, each.step)), None)
        if found is None:
            raise TierserveError(f"{run} has no checkpoint of step {step}: give --step one of {steps}, or {LAST}.")
    model = open_trained(str(found.folder), tokenizer)[0] if found else open_served(str(run), tokenizer)
    message = f"Taking {found.progress if found else f'the finished model in {run}, from before it was extended'}."
    if step is None and found is not saved[-1]:
        message += f" The run has since reached {saved[-1].progress}."
    return Selected(model, found, f"{message} --step takes any of {steps}." if step is None else message)
