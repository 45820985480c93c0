"""A request in progress. Its figures are in the table, and all else is here.

A sequence has some tokens, and KV for the first `computed` of them. A run closes part of that gap. Chunked prefill,
prefix hits, preemption, moves between siblings and the checking of drafts are all cases of this.
"""

from dataclasses import dataclass, field
from math import inf
from typing import Literal

from tierserve.model.lineup import Lineup
from tierserve.scheduling.kv_cache import Lease, Prefix
from tierserve.scheduling.messages import CutReason, Request, Score
from tierserve.scheduling.table import RequestTable

COLDEST = 1e-5  # a temperature below this is greedy
MOST_PRIORITY = 2**62


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    request: Request
    slot: int
    tokens: list[int]  # the prompt, the answer so far, then any drafts
    prefix: Prefix
    prompt_length: int
    answer_start: int  # the position after its prompt, or after its thinking
    rank: tuple[int, float, int] = (0, 0.0, 0)  # who gets a place and pages first, and who is preempted last
    lease: Lease | None = None
    draft_lease: Lease | None = None  # of a drafter that cannot read its KV
    drafter: int = 0  # the tier that wrote its drafts, or -n if they were looked up after n matching tokens
    degraded_below: int = 0  # the tier that an idle server would give it
    reused: int = 0  # prompt tokens that came from the prefix cache
    prompt_scores: list[Score] = field(default_factory=list)
    phase: Literal["undecided", "thinking", "answering"] = "answering"
    forced: dict[int, int] = field(default_factory=dict)  # tokens that it must write, by position
    cut: CutReason | None = None  # why its thinking was closed for it
    started_at: float = inf
    announced: bool = False  # its `Prefill` is sent
    ended: bool = False

    @classmethod
    def enter(cls, request: Request, table: RequestTable, lineup: Lineup) -> "Sequence":
        """Takes a slot and fills it in, all but the tiers."""
        slot, prompt, sampling, budget = table.take_slot(), len(request.prompt), request.sampling, request.budget
        table.prompt[slot] = table.length[slot] = prompt
        table.limit[slot] = prompt + max(request.max_tokens, 1)
        table.horizon[slot] = horizon = lineup.horizon(prompt)
        table.unscored[slot] = 0 if request.score_prompt else prompt - 1
        table.priority[slot] = min(max(request.priority, -MOST_PRIORITY), MOST_PRIORITY)
        table.arrival[slot] = table.advanced_at[slot] = request.arrival
        table.total[slot], table.first_token[slot] = budget.total, budget.first_token
        table.per_token[slot] = budget.per_token
        table.promised[slot] = budget and budget.on_miss == "reject"
        table.open_ended[slot] = request.stop_ids and request.min_tokens < request.max_tokens
        table.all_tiers[slot], table.silent[slot] = request.tier_logprobs, not request.max_tokens
        table.seed[slot] = sampling.noise_seed
        temperature = sampling.temperature if sampling.temperature >= COLDEST else 0.0
        table.filters[:, slot] = (
            temperature,
            min(max(sampling.top_k, 0), lineup.vocab_size),
            sampling.top_p,
            sampling.min_p,
        )
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        table.stepwise[slot] = stepwise = bool(penalised or sampling.grammar)
        table.edited[slot] = bool(stepwise or sampling.logit_bias or request.min_tokens)
        prefix = Prefix.salted(request.cache_salt, horizon)
        sequence = cls(request, slot, list(request.prompt), prefix, prompt, answer_start=prompt)
        table.scored[slot] = sequence.scored
        return sequence

    @property
    def scored(self) -> bool:
        return self.request.top_logprobs is not None or self.request.tier_logprobs
