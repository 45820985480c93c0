"""What the scheduler asks of one step, and what it gets back."""

from dataclasses import dataclass
from typing import NamedTuple

from tierserve.scheduling.cost_fit import Work
from tierserve.scheduling.messages import Score
from tierserve.scheduling.sequence import Sequence
from tierserve.scheduling.table import Ints


class Runs(NamedTuple):
    """Arrays with an entry for each run: some consecutive tokens of one sequence, computed at one tier."""

    slots: Ints
    tiers: Ints
    starts: Ints
    lengths: Ints
    scored: Ints  # of its rows, how many score the next prompt token
    sampled: Ints  # how many rows sample a token; they are the run's last, and the scored ones come just before
    page_rows: Ints
    decode_only: bool = False  # each run is one row that samples, as in most steps, which allows shortcuts


@dataclass(slots=True)
class Step:
    """One forward pass of one rung."""

    number: int
    runs: Runs  # widest first
    sequences: list[Sequence]  # by run
    work: Work
    drafting: bool  # its samples are drafts
    probing: bool  # a few rows also get the lower tiers' logits, to measure their divergence


class Results(NamedTuple):
    """What a step produced. Its *outputs* are the runs' scored and sampled rows, numbered in order."""

    ids: list[int]  # by output; negative where the logits were not finite
    scores: dict[int, Score]  # by output
    errors: dict[Sequence, str]  # from logit processing
    divergences: list[tuple[int, int, float]]  # served tier, lower tier, KL in nats
