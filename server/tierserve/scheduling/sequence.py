"""A request in progress. The numbers that the policy reads are in `RequestTable`, and the rest of its state is here.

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

MIN_TEMPERATURE = 1e-5  # a temperature below this is greedy
MAX_PRIORITY = 2**62


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    request: Request
    slot: int
    tokens: list[int]  # the prompt, the answer so far, then any drafts
    prefix: Prefix
    prompt_length: int
    answer_start: int  # the position after its prompt, or after its thinking
    rank: tuple[int, float, int] = (0, 0.0, 0)  # the lowest starts first and is preempted last
    lease: Lease | None = None
    draft_lease: Lease | None = None  # the pages of a drafting tier that cannot share its KV
    drafter: int = 0  # the tier that wrote its drafts, or -n if they were looked up after n matching tokens
    degraded_below: int = 0  # the tier that an idle server would give it
    reused: int = 0  # prompt tokens that came from the prefix cache
    prompt_scores: list[Score] = field(default_factory=list)
    phase: Literal["undecided", "thinking", "answering"] = "answering"
    forced: dict[int, int] = field(default_factory=dict)  # tokens that it must write, by position
    cut: CutReason | None = None  # why its thinking was closed for it
    started_at: float = inf
    prefill_sent: bool = False
    ended: bool = False

    @classmethod
    def from_request(cls, request: Request, table: RequestTable, lineup: Lineup) -> "Sequence":
        """Takes a slot in the table and fills in every column but those about tiers."""
        slot, prompt, sampling, budget = table.take_slot(), len(request.prompt), request.sampling, request.budget
        table.prompt[slot] = table.length[slot] = prompt
        table.limit[slot] = prompt + max(request.max_tokens, 1)
        table.horizon[slot] = horizon = lineup.horizon(prompt)
        table.score_from[slot] = 0 if request.score_prompt else prompt - 1
        table.priority[slot] = min(max(request.priority, -MAX_PRIORITY), MAX_PRIORITY)
        table.arrival[slot] = table.advanced_at[slot] = request.arrival
        table.total[slot], table.first_token[slot] = budget.total, budget.first_token
        table.per_token[slot] = budget.per_token
        table.promised[slot] = budget and budget.on_miss == "reject"
        table.open_ended[slot] = request.stop_ids and request.min_tokens < request.max_tokens
        table.tier_logprobs[slot], table.prompt_only[slot] = request.tier_logprobs, not request.max_tokens
        table.seed[slot] = sampling.noise_seed
        temperature = sampling.temperature if sampling.temperature >= MIN_TEMPERATURE else 0.0
        table.filters[:, slot] = (
            temperature,
            min(max(sampling.top_k, 0), lineup.vocab_size),
            sampling.top_p,
            sampling.min_p,
        )
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        table.no_drafts[slot] = needs_last_token = bool(penalised or sampling.grammar)
        table.processes_logits[slot] = bool(needs_last_token or sampling.logit_bias or request.min_tokens)
        prefix = Prefix.salted(request.cache_salt, horizon)
        sequence = cls(request, slot, list(request.prompt), prefix, prompt, answer_start=prompt)
        table.wants_logprobs[slot] = sequence.wants_logprobs
        return sequence

    @property
    def wants_logprobs(self) -> bool:
        return self.request.top_logprobs is not None or self.request.tier_logprobs
