"""A request in progress, and the runs that advance it.

A sequence has some tokens, and KV for the first `computed` of them. A run closes part of that gap.
Chunked prefill, prefix hits, preemption and the verifying of drafts are all cases of this.
"""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from tierserve.backends.sampling import noise_seed
from tierserve.scheduling.job import Job
from tierserve.scheduling.kv_cache import Lease, Prefix
from tierserve.scheduling.latency import Work
from tierserve.scheduling.messages import Request, Score

COLDEST = 1e-5  # a temperature below this is greedy
PATIENCE = 30.0  # seconds after which a request without a live budget ranks with the urgent ones


@dataclass(slots=True, weakref_slot=True, eq=False, kw_only=True)
class Sequence(Job):
    request: Request
    tokens: list[int]  # the prompt, the answer so far, then any drafts
    prefix: Prefix
    seed: int
    filters: tuple[float, int, float, float]  # temperature, top-k, top-p, min-p
    scored: bool  # its answer's log-probabilities are wanted
    edited: bool  # its logits are changed before sampling...
    stepwise: bool  # ...in a way that depends on its last token, so no step can be launched ahead
    lease: Lease | None = None
    drafted: int = 0
    awaited: int = -1  # the output, of the step in flight, that gives its last token
    reused: int = 0  # prompt tokens that came from the prefix cache
    prompt_scores: list[Score] = field(default_factory=list)
    started_at: float = inf
    advanced_at: float = 0.0
    announced: bool = False  # its `Prefill` is sent
    ended: bool = False

    @classmethod
    def of(cls, request: Request, tier: int, vocab_size: int) -> "Sequence":
        sampling = request.sampling
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        temperature = sampling.temperature if sampling.temperature >= COLDEST else 0.0
        return cls(
            request=request,
            tokens=list(request.prompt),
            prefix=Prefix.salted(request.cache_salt),
            seed=noise_seed(sampling.seed, sampling.choice),
            filters=(temperature, min(max(sampling.top_k, 0), vocab_size), sampling.top_p, sampling.min_p),
            scored=request.top_logprobs is not None or request.tier_logprobs,
            edited=bool(penalised or sampling.grammar or sampling.logit_bias or request.min_tokens),
            stepwise=bool(penalised or sampling.grammar),
            budget=request.budget,
            arrival=request.arrival,
            priority=request.priority,
            prompt_length=len(request.prompt),
            max_tokens=request.max_tokens,
            open_ended=bool(request.stop_ids) and request.min_tokens < request.max_tokens,
            floor=request.min_tier,
            tier=tier,
            cached=[],
        )

    @property
    def rank(self) -> tuple[int, float, int]:
        """Who gets a place and pages first, and who is preempted last."""
        allowed = min(self.budget.total, self.budget.first_token, PATIENCE) if self.guarded else PATIENCE
        return self.priority, self.arrival + allowed, self.request.id

    @property
    def unscored(self) -> int:
        """The first prompt position whose logits are still wanted. It is the last, unless the prompt is scored."""
        return len(self.prompt_scores) if self.request.score_prompt else self.prompt_length - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: a position that needs logits must be computed."""
        return self.unscored if self.unscored < self.prompt_length - 1 else len(self.tokens) - 1


class Run(NamedTuple):
    sequence: Sequence
    tier: int
    start: int
    length: int
    scored: int  # of its rows, how many score the next prompt token
    sampled: int  # how many sample; they end the run, and the scored ones come just before


Output = tuple[Sequence, int, int, int]  # its row in the step, the tier read, and the position that it predicts


class Plan(NamedTuple):
    runs: list[Run]  # widest first
    work: Work
    drafting: bool  # the samples of sequences above the lowest tier are drafts
    probing: bool  # also read out the lower tiers for a few rows


class Results(NamedTuple):
    """By output: the runs' scored and sampled rows, in order."""

    ids: list[int]
    scores: dict[int, Score]
    faults: dict[Sequence, str]
    divergences: list[tuple[int, int, float]]
    agreements: list[bool]  # whether the lowest tier drew the served tier's token
