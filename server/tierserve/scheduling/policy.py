"""The constants of the scheduling policy. docs/budgets.md states it, and benchmarks/README.md what each is worth."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    # The share of each budget that is never planned for, because a reply has yet to reach its client.
    cushion: float = 0.03
    # The margin on a forecast, in multiples of the machine's recent swings in speed.
    safety: float = 3.0
    # Moving up to a tier takes this much more room than staying on it, so that noise causes no moves.
    hysteresis: float = 0.1
    # The most changes of tier for one answer. The count starts again after `patience` seconds without one.
    moves: int = 4
    # An answer's tokens fall due this many shared steps apart, which leaves time to read prompts in between.
    pace: float = 1.5
    # The share of the tightest recent budget that a step may take, since a new request waits for the step's end.
    step_share: float = 0.2
    # How many of the latest arrivals, and of the latest answers, stand for the traffic to come.
    memory: int = 128
    # An answer of unknown length is planned to be as long as this share of the recent ones.
    length_quantile: float = 0.8
    # The share of the server's time that goes to the request that has waited longest for a step, against starvation.
    turn_share: float = 0.03
    # How often tiers are reviewed in the span of the tightest recent budget.
    reviews: int = 32
    # Seconds after which past traffic and moves are forgotten. A request with no budget ranks as if this were its own.
    patience: float = 30.0
