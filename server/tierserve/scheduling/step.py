"""What the scheduler asks of one step, and what it gets back."""

from dataclasses import dataclass
from typing import NamedTuple

from tierserve.scheduling.cost_fit import Work
from tierserve.scheduling.messages import Score
from tierserve.scheduling.sequence import Sequence
from tierserve.scheduling.table import Ints


class Runs(NamedTuple):
    """Columns. A run is some consecutive tokens of one sequence, computed at one tier."""

    slots: Ints
    tiers: Ints
    starts: Ints
    lengths: Ints
    scored: Ints  # of its rows, how many score the next prompt token
    sampled: Ints  # how many sample; they end the run, and the scored ones come just before
    page_rows: Ints
    plain: bool = False  # each run is one row that samples, as in most steps, so there is less to work out


@dataclass(slots=True)
class Step:
    """One forward pass of one rung."""

    number: int
    runs: Runs  # widest first
    sequences: list[Sequence]  # by run
    work: Work
    drafting: bool  # its samples are drafts
    probing: bool  # also read out the lower tiers for a few rows


class Results(NamedTuple):
    """By output: the runs' scored and sampled rows, in order."""

    ids: list[int]  # negative where the logits were not finite
    scores: dict[int, Score]
    faults: dict[Sequence, str]
    divergences: list[tuple[int, int, float]]
