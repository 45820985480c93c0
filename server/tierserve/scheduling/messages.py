"""All that goes into the engine and comes out of it: plain data that can cross a process boundary.

Tiers are indices into `Lineup.tiers`. Times are seconds of `time.monotonic`, which processes share.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Literal, NamedTuple

from tierserve.scheduling.budget import Budget

EndReason = Literal["stop", "length", "deadline", "aborted", "shed", "error"]
CutReason = Literal["deadline", "length"]  # why the engine closed a request's thinking


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # any int; the caller draws one for a request that names none
    choice: int = 0  # tells apart the n answers of one seed
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: str | None = None  # in llguidance's format

    @property
    def noise_seed(self) -> int:
        """64 bits, from which the noise at each position follows."""
        return int.from_bytes(sha256(f"{self.seed},{self.choice}".encode()).digest()[:8], signed=True)


@dataclass(frozen=True, kw_only=True)
class Thinking:
    """An answer may start with reasoning between two markers. Its grammar applies only to what follows."""

    opening: str
    closing: str
    begun: bool  # the prompt has opened it
    opening_ids: list[int]
    closing_ids: list[int]  # what the engine writes to close it
    gap_ids: list[int]  # the white space between the closing marker and the answer
    out_of_time_ids: list[int] = field(default_factory=list)  # written before `closing_ids` at a deadline
    max_tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class Request:
    """One prompt and one answer. It is pinned if its two tier bounds are equal."""

    id: int  # unique for the engine's life
    prompt: list[int]  # not empty
    max_tokens: int  # may be 0
    min_tier: int
    max_tier: int
    arrival: float
    unlimited: bool = False  # the caller set no length, and `max_tokens` is merely the room that is left
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()  # end-of-text included, unless it is ignored
    sampling: Sampling = field(default_factory=Sampling)
    budget: Budget = field(default_factory=Budget)
    priority: int = 0  # lower goes first; above 0 is background work
    cache_salt: str = ""
    top_logprobs: int | None = None  # None scores nothing; 0 scores only the chosen tokens
    score_prompt: bool = False
    tier_logprobs: bool = False
    thinking: Thinking | None = None


class Admission(NamedTuple):
    tier: int
    predicted: float  # from arrival to the last token


class Refusal(NamedTuple):
    """Why requests were turned away before any work was done. Both causes are a 429."""

    cause: Literal["queue_full", "budget"]
    tier: int
    needed: float  # with `budget`, a total budget that would be admitted now
    retry_after: float | None  # None if even an idle server would refuse it


class Score(NamedTuple):
    logprob: float
    top: tuple[tuple[int, float], ...]  # (id, log-probability), best first
    by_tier: tuple[float, ...]  # with `tier_logprobs`: from the lowest tier up to the serving one


class Token(NamedTuple):
    request: int
    id: int  # a stop id is sent too, just before its ending
    tier: int
    degraded: bool  # written below the tier that an idle server would have given
    score: Score | None
    cut: CutReason | None = None  # on every token from where the engine closed the thinking


class Prefill(NamedTuple):
    """Sent once, when a request's prompt has been read, and no later than its first token."""

    request: int
    tier: int
    cached_tokens: int
    started: float  # when it left the queue
    scores: list[Score]  # with `score_prompt`: of every prompt token but the first


class Ending(NamedTuple):
    """Every admitted request gets exactly one.

    `deadline` is a truncated answer, and `shed` is background work dropped from a full queue.
    """

    request: int
    reason: EndReason
    tier: int
    message: str = ""
    not_finite: bool = False  # the error is that its logits held NaN or infinity


class Load(NamedTuple):
    running: tuple[int, ...]  # by tier
    waiting: int
    kv_usage: float  # the share of pages that requests hold


class Quote(NamedTuple):
    """What a short request would get from one tier right now."""

    first_token: float
    per_token: float


@dataclass
class Report:
    """What happened since the last report. Read it in the order of its fields."""

    prefills: list[Prefill] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    endings: list[Ending] = field(default_factory=list)
    moves: list[tuple[int, int]] = field(default_factory=list)  # from tier, to tier
    drafts: list[tuple[int, int, int]] = field(default_factory=list)  # served tier, drafted, accepted
    divergences: list[tuple[int, int, float]] = field(default_factory=list)  # served tier, lower tier, KL in nats
    steps: int = 0
    mixed_steps: int = 0
