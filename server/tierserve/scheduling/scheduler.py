"""Admits requests and plans steps, by the one policy that docs/budgets.md states."""

from collections import abc
from dataclasses import dataclass, field, replace
from math import inf

import numpy as np

from tierserve.model.kv_layout import PAGE_TOKENS, KVLayout
from tierserve.model.lineup import Lineup
from tierserve.scheduling.admission import LONGEST_RETRY, Admitter
from tierserve.scheduling.batcher import Batcher
from tierserve.scheduling.costs import StepCosts
from tierserve.scheduling.drafting import MAX_SEQUENCES, Drafter, Speculate
from tierserve.scheduling.forecast import Forecast
from tierserve.scheduling.kv_cache import KVCache
from tierserve.scheduling.messages import Admission, Load, Refusal, Request
from tierserve.scheduling.outputs import OutputRecorder
from tierserve.scheduling.policy import Policy
from tierserve.scheduling.queues import Queues
from tierserve.scheduling.router import Router
from tierserve.scheduling.sequence import Sequence
from tierserve.scheduling.state import State
from tierserve.scheduling.step import Runs, Step
from tierserve.scheduling.table import Ints, RequestTable
from tierserve.scheduling.thinking import ThinkingTracker
from tierserve.scheduling.traffic import Traffic

PROBE_STEPS = 64  # one step in this many also computes the lower tiers' logits, which costs under 1%
# `truncate` cuts an answer before a step that could end too late to reply in time.
STEP_OVERRUN, REPLY_SECONDS = 1.5, 0.002  # times the step's forecast, and seconds
REPEAT_SECONDS = 0.04  # the longest that repeats of a step hold its tokens back, too short for a reader to notice


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    max_rows: int  # in a step
    max_outputs: int
    max_running: int
    max_queue: int
    speculate: Speculate
    prefix_cache: bool
    policy: Policy = field(default_factory=Policy)


def page_rows(max_running: int) -> int:
    """The rows of the page table. A drafter may need one of its own."""
    return max_running + MAX_SEQUENCES


class Scheduler:
    def __init__(
        self,
        lineup: Lineup,
        layout: KVLayout,
        costs: StepCosts,
        config: SchedulerConfig,
        token_text: abc.Callable[[int], str],
    ) -> None:
        self._config, policy, tiers = config, config.policy, len(lineup.tiers)
        self.table, self.cache = RequestTable(tiers), KVCache(lineup, layout, page_rows(config.max_running))
        self.state = state = State(
            policy, lineup, self.table, costs, Traffic(policy, tiers), self.cache, config.max_running
        )
        self.queues = Queues(state, config.prefix_cache, config.max_rows)
        self.admitter = Admitter(state)
        self.drafter = Drafter(config.speculate, state, self.queues, config.max_rows, config.max_outputs)
        self.outputs = OutputRecorder(state, self.queues, self.drafter)
        self._thinking = ThinkingTracker(state, token_text)
        self._batcher = Batcher(state, config.max_rows, config.max_outputs)
        self._steps, self._probe_at, self._reviewed_at, self._review_at = 0, PROBE_STEPS, -inf, inf

    def submit(self, requests: abc.Sequence[Request], now: float) -> list[Admission] | Refusal:
        """Admits all of the requests or none."""
        table, queues = self.table, self.queues
        choices = [self.admitter.tiers_for(request) for request in requests]
        self.note_idle(now)
        if (shed := self._to_shed(requests)) is None:
            wait = now - min(sequence.request.arrival for sequence in queues.waiting or queues.running)
            return Refusal("queue_full", requests[0].max_tier, wait, min(wait, LONGEST_RETRY))
        group = [Sequence.from_request(request, table, self.state.lineup) for request in requests]
        result = None
        try:
            for sequence, allowed in zip(group, choices, strict=True):
                slot, tiers = sequence.slot, allowed.nonzero()[0].tolist()
                table.allowed[:, slot], table.tier[slot] = allowed, tiers[0]
                table.seen[tiers, slot] = [queues.cached_tokens(sequence, tier) for tier in tiers]
            result = self.admitter.admit(group, self.outputs.foreground > 0, now)
        finally:
            if not isinstance(result, list):
                for sequence in group:
                    table.free_slot(sequence.slot)
        if isinstance(result, Refusal):
            return result
        for sequence in shed:
            self.outputs.end(sequence, "shed", "The queue is full, and background work gives way first.")
        for sequence in group:
            self.outputs.open(sequence)
            self._stop_climbs(sequence)
            if sequence.request.thinking:
                self._thinking.track(sequence, sequence.request.thinking)
        if requests[0].budget:
            budget, policy = requests[0].budget, self.state.policy
            interval = min(self._review_interval(now), min(budget.total, budget.first_token) / policy.reviews)
            if budget.on_miss != "reject" and table.promised.any():  # one step for it could already break a promise
                interval = 0
            self._review_at = min(self._review_at, self._reviewed_at + interval)
        return result

    def abort(self, request_id: int, answered: bool) -> None:
        if sequence := self.outputs.sequences.get(request_id):
            if answered:
                self.state.traffic.answered(int(self.table.length[sequence.slot]) - sequence.prompt_length)
            self.outputs.end(sequence, "aborted")

    def note_idle(self, now: float) -> None:
        """If no request is here, lets a measured slowdown fade."""
        if not self.outputs.sequences:
            self.state.costs.note_idle(now)

    def plan(self, now: float, overlapping: bool = False) -> Step | None:
        """Chooses a step. The caller launches it, then tells `outputs`: `launched`, and later `record`."""
        self.drafter.overlapping = overlapping
        if self._thinking.tracked:
            self._thinking.review(now)
        if now >= self._review_at:
            self._review(now)
        if self.state.lineup.short_contexts:
            self.queues.restart_past_horizon()
        cutoff = min(map(_cutoff, self.outputs.truncating), default=inf)
        while True:
            self.queues.start_waiting(now)
            table = self.table
            ready = (table.running & (table.computed < table.length) & (table.length < table.limit)).nonzero()[0]
            if not len(ready):
                return None
            runs, drafting = self._choose(ready, now, cutoff)
            if drafting or self._make_room(runs):
                break
        outputs = None if runs.decode_only else runs.scored + runs.sampled
        work = self.state.costs.work(runs.tiers, runs.starts, runs.lengths, outputs)
        if cutoff < (end := now + STEP_OVERRUN * self.state.costs.seconds(work)):
            for sequence in [sequence for sequence in self.outputs.truncating if _cutoff(sequence) < end]:
                self.outputs.end(sequence, "deadline")
            return None  # so that those endings do not wait for a step
        self._steps += 1
        if probing := self._steps >= self._probe_at:
            self._probe_at = self._steps + PROBE_STEPS
            probing = not drafting and len(self.state.lineup.within(runs.tiers[0])) > 1
        sequences = list(map(self.queues.by_slot.__getitem__, runs.slots.tolist()))
        return Step(self._steps, runs, sequences, work, drafting, probing)

    def max_repeats(self, step: Step, now: float) -> int:
        """How often a launched step may run again with no new plan. On a small model a plan is a tenth of a step."""
        runs, table, sequences = step.runs, self.table, step.sequences
        everyone = runs.decode_only and len(sequences) == len(self.outputs.sequences) and not step.probing
        if not everyone or self.drafter.wants_to_draft or self._thinking.tracked or not self._no_budgets(now):
            return 0
        if np.count_nonzero(table.needs_logits(runs.slots) | ~table.running[runs.slots]):
            return 0
        length = table.length[runs.slots]
        room = np.minimum(np.minimum(table.limit, table.horizon)[runs.slots] - length, (1 - length) % PAGE_TOKENS)
        return max(min(int(room.min()), int(REPEAT_SECONDS / self.state.costs.seconds(step.work)) - 1), 0)

    def advance_repeats(self, step: Step, count: int, now: float) -> Step:
        """Advances a step's sequences by `count` repeats. Returns the step, numbered as the last of them."""
        table, slots, self._steps = self.table, step.runs.slots, self._steps + count
        table.advanced_at[slots], table.sample_step[slots] = now, self._steps
        table.computed[slots] += count
        table.length[slots] += count
        return replace(step, number=self._steps)

    def move(self, sequence: Sequence, tier: int, now: float) -> None:
        table, slot = self.table, sequence.slot
        if sequence.started_at < inf:
            self.outputs.report.moves.append((int(table.tier[slot]), tier))
            recent = now - table.moved_at[slot] < self.state.policy.patience
            table.moves[slot], table.moved_at[slot] = table.moves[slot] * recent + 1, now
        table.prompt_due[slot] = 0  # it was for the old tier's pace
        self.queues.move(sequence, tier)
        self._stop_climbs(sequence)

    def load(self) -> Load:
        running = np.bincount(self.table.tier[self.table.running], minlength=len(self.state.lineup.tiers))
        return Load(tuple(running.tolist()), len(self.queues.waiting), 1 - self.cache.available / self.cache.frames)

    def _review_interval(self, now: float) -> float:
        policy = self.state.policy
        return min(self.state.traffic.shortest_span(now), policy.patience) / policy.reviews

    def _review(self, now: float) -> None:
        table, self._reviewed_at, self._review_at = self.table, now, inf
        if not len(table.unfinished()):
            return
        router = Router(self.state, now)
        moves, given_up = router.review()
        for slot, tier in moves.items():
            sequence = self.queues.by_slot[slot]
            if table.open_ended[slot]:  # an answer that runs long would have moved on an idle server too
                sequence.degraded_below = min(sequence.degraded_below, router.idle_tier(router.forecast.index_of(slot)))
            self.move(sequence, tier, now)
        for slot in given_up:
            if not self._thinking.shorten(sequence := self.queues.by_slot[slot]):
                table.drop_budget(slot)
                self.queues.rerank(sequence)
        if router.forecast.live or (table.allowed.sum(0) > 1).any():
            self._review_at = now + self._review_interval(now)

    def _stop_climbs(self, sequence: Sequence) -> None:
        """`tier_logprobs` has a figure for every token at each tier that it lists, so such an answer cannot climb."""
        if sequence.request.tier_logprobs:
            self.table.allowed[self.table.tier[sequence.slot] + 1 :, sequence.slot] = False

    def _choose(self, ready: Ints, now: float, cutoff: float) -> tuple[Runs, bool]:
        """The runs of the next step, and whether they are a drafter's."""
        table, forecast = self.table, None
        slots, rows = ready, (table.length + table.drafted - table.computed)[ready]
        if not self._nothing_to_decide(slots, rows, now):
            forecast = Forecast(self.state, now)
            slots, rows = self._batcher.fill(forecast, (cutoff - now) / 2)
        if len(slots) > 1:
            widest_first = (-table.tier[slots]).argsort(kind="stable")
            slots, rows = slots[widest_first], rows[widest_first]

        def slack() -> float:
            return min((forecast or Forecast(self.state, now)).least_slack, (cutoff - now) / 2)

        starts, self.drafter.wants_to_draft = table.computed[slots], False
        if np.count_nonzero(np.maximum(table.length[slots] - 1, table.prompt[slots]) - starts):
            return self._runs(slots, starts, rows), False  # some have more to read than their answer's last token
        known = not np.count_nonzero(table.sample_step[slots] > self.outputs.recorded)
        if drafts := self.drafter.draft(slots, known, slack):
            return drafts, True
        drafted = table.drafted[slots]
        rows, decode_only = 1 + drafted, not np.count_nonzero(drafted)
        return Runs(slots, table.tier[slots], starts, rows, 0 * rows, rows, table.page_row[slots], decode_only), False

    def _nothing_to_decide(self, ready: Ints, gaps: Ints, now: float) -> bool:
        """Whether the batcher would run every uncomputed token (`gaps`) of these slots, so no forecast is needed."""
        if len(ready) == 1 and gaps[0] == 1 + self.table.drafted[ready[0]]:
            return True
        return self._no_budgets(now) and self._batcher.fits_whole(ready, gaps)

    def _no_budgets(self, now: float) -> bool:
        """Whether no present or recent request has a budget."""
        return self._review_at == inf and not self.outputs.truncating and self.state.traffic.shortest_span(now) == inf

    def _runs(self, slots: Ints, starts: Ints, rows: Ints) -> Runs:
        table, ends, drafted = self.table, starts + rows, self.table.drafted[slots]
        scored = np.maximum(np.minimum(ends, table.prompt[slots] - 1) - np.maximum(starts, table.score_from[slots]), 0)
        sampled = (ends == table.length[slots] + drafted) * (1 + drafted) * ~table.prompt_only[slots]
        return Runs(slots, table.tier[slots], starts, rows, scored, sampled, table.page_row[slots])

    def _make_room(self, runs: Runs) -> bool:
        """Allocates the runs' pages. False if that took pages from a sequence, so the step must be chosen again."""
        ends = runs.starts + runs.lengths
        growing = (ends > self.table.capacity[runs.slots]).nonzero()[0]
        slots, tokens = runs.slots[growing].tolist(), ends[growing].tolist()
        return all(self.queues.make_room(self.queues.by_slot[s], n) for s, n in zip(slots, tokens, strict=True))

    def _to_shed(self, requests: abc.Sequence[Request]) -> list[Sequence] | None:
        """The background work that must leave the queue for these to fit in it, or None if they cannot."""
        waiting = self.queues.waiting
        excess = len(waiting) + len(requests) - max(self._config.max_queue, 1)
        if excess <= 0 or not self.outputs.sequences:
            return []
        last = waiting[-excess:]
        return last if len(last) == excess and last[0].request.priority > max(requests[0].priority, 0) else None


def _cutoff(sequence: Sequence) -> float:
    """When an answer under `truncate` must end."""
    return sequence.request.arrival + sequence.request.budget.total - REPLY_SECONDS
