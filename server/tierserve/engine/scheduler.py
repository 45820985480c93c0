"""Admits requests and plans steps. It touches no tensor and reads no clock."""

from collections import abc
from math import inf
from operator import attrgetter

from tierserve.engine.compose import Composer
from tierserve.engine.config import EngineConfig
from tierserve.engine.ledger import Ledger
from tierserve.engine.roster import Roster
from tierserve.engine.sequence import Plan, Run, Sequence
from tierserve.engine.speculation import Speculator
from tierserve.engine.step_builder import StepBuilder
from tierserve.errors import InvalidRequest
from tierserve.model.spec import Spec
from tierserve.scheduling.kv_cache import KVCache, blocks_for
from tierserve.scheduling.latency import LatencyModel
from tierserve.scheduling.messages import Admission, Load, Refusal, Request
from tierserve.scheduling.router import Router

REVIEW_STEPS = 8  # tiers are reviewed this often, and after every arrival
STEP_MARGIN = 1.5  # a step may take this many times its forecast
REPLY = 0.002  # seconds from an answer's end to its client
PROBE_STEPS = 64  # one step in this many also reads the lower tiers out, which costs under 1%


class Scheduler:
    def __init__(self, spec: Spec, config: EngineConfig, latency: LatencyModel, pages: int, max_outputs: int) -> None:
        self.spec, self.config, self.latency = spec, config, latency
        heads = [tier.kv_heads for tier in spec.tiers]
        self.cache = KVCache(pages, heads, spec.nested, config.max_running, spec.seq_len)
        self.router = Router(latency, [tier.loss for tier in spec.tiers])
        self.roster = Roster(self.cache, spec.nested, config.prefix_cache, latency.max_rows)
        self._composer = Composer(latency, max_outputs)
        self._speculator = Speculator(config.speculate if spec.nested else "off", latency)
        self.ledger = Ledger(self.roster, self.router, self._speculator)
        self._steps = self._review_at = 0

    def submit(self, requests: abc.Sequence[Request], now: float) -> list[Admission] | Refusal:
        newcomers = [self._sequence(request) for request in requests]
        self.tick(now)
        if len(self.roster.waiting) >= max(self.config.max_queue, 1) and not self._sheddable(newcomers[0]):
            wait = now - min(sequence.arrival for sequence in self.roster.waiting)
            return Refusal("queue_full", newcomers[0].tier, wait, min(wait, 1.0))
        verdicts = self.router.admit(list(self.ledger.sequences.values()), newcomers, now)
        for sequence, verdict in zip(newcomers, verdicts, strict=True):
            if sequence.budget and sequence.budget.on_miss == "reject" and not verdict.keeps_budget:
                hopeful = self.router.keepable_when_idle(sequence)
                return Refusal(
                    "budget", verdict.tier, verdict.predicted, min(verdict.predicted, 1.0) if hopeful else None
                )
        if len(self.roster.waiting) >= max(self.config.max_queue, 1):
            self.ledger.end(self.roster.waiting[-1], "shed", "The queue is full, and background work gives way first.")
        contended = self.ledger.foreground > 0
        for sequence, verdict in zip(newcomers, verdicts, strict=True):
            sequence.tier, sequence.late = verdict.tier, not verdict.keeps_budget
            self.ledger.open(sequence)
            if contended and not (sequence.background or sequence.late):
                unread = sequence.prompt_length - sequence.cached[sequence.tier]
                self.router.traffic.arrived(unread, self.router.expected_tokens(sequence))
        self._review_at = self._steps
        return [Admission(verdict.tier, verdict.predicted) for verdict in verdicts]

    def tick(self, now: float) -> None:
        self.router.traffic.advance(now, self.ledger.foreground > 0)
        if not self.ledger.sequences:
            self.latency.rest(now)

    def plan(self, now: float) -> Plan | None:
        """Chooses a step. The caller reads its tokens, then tells the ledger: `launched`, and later `record`."""
        self.tick(now)
        cutoff = min(map(_cutoff, self.ledger.truncating), default=inf)
        if self._steps >= self._review_at and now >= self.router.reviewed_until:
            self._review(now)
        while True:
            self.roster.start_waiting(now)
            ready = [s for s in self.roster.running if s.computed < len(s.tokens) and s.generated < (s.max_tokens or 1)]
            if not ready:
                return None
            drafters = [s for s in self._speculator.drafters(ready, self._composer.slack) if s.awaited < 0]
            step = self._draft(drafters) if drafters else self._composer.compose(ready, now, (cutoff - now) / 2)
            if cutoff < (end := now + STEP_MARGIN * step.seconds):
                self._truncate(end)
                return None  # so that those endings do not wait for a step
            if self._make_room(step.runs, bool(drafters)):
                break
        step.runs.sort(key=attrgetter("tier"), reverse=True)
        self._steps += 1
        probing = self.spec.nested and self._steps % PROBE_STEPS == 0 and not drafters
        return Plan(step.runs, step.work, bool(drafters), probing)

    def load(self) -> Load:
        running = [0] * len(self.spec.tiers)
        for sequence in self.roster.running:
            running[sequence.tier] += 1
        return Load(tuple(running), len(self.roster.waiting), 1 - self.cache.available / self.cache.pages)

    def _sequence(self, request: Request) -> Sequence:
        length = len(request.prompt) + request.max_tokens
        fitting = [t for t in range(request.min_tier, request.max_tier + 1) if length <= self.cache.capacity(t)]
        if not fitting:
            raise InvalidRequest(
                f"The prompt and max_tokens come to {length} tokens, but the KV pool holds "
                f"{self.cache.capacity(request.min_tier)} at tier {self.spec.tiers[request.min_tier].name}: "
                "shorten them, or start the server with a larger --kv-cache-mb.",
                "max_tokens",
            )
        sequence = Sequence.of(request, fitting[-1], self.spec.vocab_size)
        sequence.cached = [self.roster.cached_tokens(sequence, tier.index) for tier in self.spec.tiers]
        blocks = blocks_for(sequence.prompt_length + self.router.expected_tokens(sequence))
        sequence.share = max(
            blocks * self.cache.kv_heads[sequence.floor] / self.cache.pages, 1 / self.config.max_running
        )
        return sequence

    def _sheddable(self, newcomer: Sequence) -> bool:
        return self.roster.waiting[-1].priority > max(newcomer.priority, 0)

    def _truncate(self, end: float) -> None:
        for sequence in [sequence for sequence in self.ledger.truncating if _cutoff(sequence) < end]:
            self.ledger.end(sequence, "deadline")

    def _review(self, now: float) -> None:
        self._review_at = self._steps + REVIEW_STEPS
        moves, lost = self.router.review(list(self.ledger.sequences.values()), now)
        for sequence, tier in moves:
            if sequence.started_at < inf:
                self.ledger.report.moves.append((sequence.tier, tier))
            self.roster.move_down(sequence, tier)
        if lost:
            self.roster.rerank()

    def _draft(self, drafters: list[Sequence]) -> StepBuilder:
        step = StepBuilder(self.latency, self._composer.max_outputs)
        step.take([Run(sequence, 0, len(sequence.tokens) - 1, 1, 0, 1) for sequence in drafters])
        return step

    def _make_room(self, runs: list[Run], drafting: bool) -> bool:
        """Says whether the runs still stand, since it may have to preempt some."""
        running = len(self.roster.running)
        for sequence, _, start, length, _, _ in runs:
            if sequence.lease and start + length + drafting > sequence.lease.capacity:
                self.roster.make_room(sequence, start + length + drafting)
        return len(self.roster.running) == running


def _cutoff(sequence: Sequence) -> float:
    return sequence.arrival + sequence.budget.total - REPLY
