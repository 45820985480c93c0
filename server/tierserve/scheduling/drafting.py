"""Speculative decoding: decides when tokens are drafted, by which drafter, and how many.

A lower tier drafts in steps of its own, or drafts are looked up in the request's own text. The next ordinary step reads
a sequence's drafts as one run, and keeps each that equals the sample that the served tier draws there.
"""

from collections import abc, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tierserve.scheduling.lookup import NgramLookup
from tierserve.scheduling.queues import Queues
from tierserve.scheduling.sequence import Sequence
from tierserve.scheduling.state import State
from tierserve.scheduling.step import Runs
from tierserve.scheduling.table import Columns, Floats, Ints

Speculate = Literal["auto", "on", "off"]

MAX_DRAFTS = 9
MAX_SEQUENCES = 16  # past this a step is bound by arithmetic, and drafts only add to it
WORTHWHILE_GAIN = 1.05
MEMORY = 48  # drafts over which acceptance is averaged; prose and code differ, so it is short
PRIOR, PRIOR_WEIGHT = 0.7, 3.0  # optimistic, since a drafter must be tried to be measured
PAUSE = 16  # steps before lower tiers that did not pay as drafters are considered again


@dataclass(slots=True)
class Acceptance:
    hits: float = 0.0
    tries: float = 0.0

    @property
    def rate(self) -> float:
        return (self.hits + PRIOR * PRIOR_WEIGHT) / (self.tries + PRIOR_WEIGHT)

    def note(self, hits: int, tries: int, forgotten: float) -> None:
        kept = (1 - 1 / MEMORY) ** forgotten
        self.hits, self.tries = self.hits * kept + hits, self.tries * kept + tries


class _Offer(NamedTuple):
    gain: float  # tokens a second, as a multiple of those without drafts
    risk: float  # seconds lost if no draft is kept
    depth: int
    drafter: int | None  # a tier, or None for lookups


class Drafter:
    def __init__(self, mode: Speculate, state: State, queues: Queues, max_rows: int, max_outputs: int) -> None:
        self._mode, self._state, self._queues = mode, state, queues
        self._max_rows, self._most_checked = max_rows, min(max_rows, max_outputs)
        # By served tier and drafter. A lookup counts as the drafter -n, where n tokens matched.
        self.acceptance = defaultdict[tuple[int, int], Acceptance](Acceptance)
        self.wants_to_draft = False  # and so needs each step's tokens before the next is planned
        self.overlapping = False  # steps are launched ahead, unless there is drafting
        self._lookup = NgramLookup()
        self._tier = self._depth = self._pause = 0

    def note_checked(self, sequence: Sequence, tier: int, accepted: int, rejected: bool) -> None:
        self.acceptance[tier, sequence.drafter].note(accepted, accepted + rejected, accepted + rejected)

    def draft(self, slots: Ints, known: bool, slack: Callable[[], float]) -> Runs | None:
        """For the slots of the next step: returns a drafting step to run first, or appends lookups, or does nothing.

        `known` says whether all their tokens have been read back.
        """
        if self._mode == "off" or len(slots) > MAX_SEQUENCES:
            return None
        sequences = [self._queues.by_slot[slot] for slot in slots.tolist()]
        found, begun = [], np.count_nonzero(self._state.table.drafted[slots])
        if not begun:
            found = [self._lookup.propose(sequence, MAX_DRAFTS) for sequence in sequences]
            self._pause = max(self._pause - 1, 0)
            if (self._pause or len(self._state.lineup.tiers) == 1) and not any(drafts for _, drafts in found):
                return None
        reqs = self._state.table.select(slots)
        # The most drafts for each: its last token needs none, and a step has only so many rows and outputs.
        reads = int((1 + reqs.tier_logprobs * reqs.tier).sum())
        room = np.minimum(reqs.limit - 1, reqs.horizon) - reqs.length
        most = np.minimum(room, min(self._most_checked // reads - 1, MAX_DRAFTS)) * ~reqs.no_drafts
        if not begun:
            found = [(matched, drafts[: max(count, 0)]) for (matched, drafts), count in zip(found, most, strict=True)]
            offers = [*self._by_lookup(reqs, found), *self._by_tiers(reqs, most)]
            offer = self._best(offers, slack)
            self.wants_to_draft, self._depth = offer is not None, 0
            if offer is None or not known:
                return None
            if offer.drafter is None:
                for sequence, (matched, drafts) in zip(sequences, found, strict=True):
                    sequence.tokens += drafts[: offer.depth]
                    sequence.drafter, self._state.table.drafted[sequence.slot] = -matched, len(drafts[: offer.depth])
                return None
            self._tier, self._depth = offer.drafter, offer.depth
        self.wants_to_draft = True
        if reqs.drafted.max() >= self._depth or not known:
            return None
        able = ((reqs.tier > self._tier) & (reqs.drafted < most)).nonzero()[0]
        return self._runs([sequences[index] for index in able])

    def _best(self, offers: list[_Offer], slack: Callable[[], float]) -> _Offer | None:
        least = WORTHWHILE_GAIN if self._mode == "auto" else 0.0
        by_tiers = [offer.gain for offer in offers if offer.drafter is not None]
        if by_tiers and max(by_tiers) <= least:
            self._pause = PAUSE
            for acceptance in self.acceptance.values():  # old failures fade, so that drafting is tried again
                acceptance.note(0, 0, forgotten=1)
        offers = [offer for offer in offers if offer.gain > least]
        spare = slack() if offers else 0.0
        return max((offer for offer in offers if offer.risk <= spare), default=None, key=lambda offer: offer.gain)

    def _by_lookup(self, reqs: Columns, found: list[tuple[int, list[int]]]) -> abc.Iterator[_Offer]:
        counts = np.array([len(drafts) for _, drafts in found])
        if counts.any():
            rates = [self.acceptance[tier, -matched].rate for tier, (matched, _) in zip(reqs.tier, found, strict=True)]
            yield from self._offers(reqs, counts, np.array(rates), None, 0.0, 0.0)

    def _by_tiers(self, reqs: Columns, most: Ints) -> abc.Iterator[_Offer]:
        costs = self._state.costs
        for drafter in range(0 if self._pause else reqs.tier.max()):
            counts = most * (reqs.tier > drafter)
            if len(able := counts.nonzero()[0]):
                tiers, ones = np.full(len(able), drafter), np.ones(len(able), int)
                work = costs.work(tiers, reqs.computed[able], ones, ones)
                work.stalled = True
                unread = np.maximum(reqs.computed - reqs.seen[drafter], 0) * ~self._state.keeps_kv[reqs.tier, drafter]
                reading = costs.slowdown * float(costs.prices.reading(tiers, unread[able], reqs.length[able]).sum())
                rates = np.array([self.acceptance[tier, drafter].rate for tier in reqs.tier])
                yield from self._offers(reqs, counts, rates, drafter, costs.seconds(work), reading)

    def _offers(
        self, reqs: Columns, counts: Ints, rates: Floats, drafter: int | None, each: float, reading: float
    ) -> abc.Iterator[_Offer]:
        """An offer for each depth, while more drafts pay. A draft takes `each` seconds, after `reading` once."""
        if self.overlapping and self._mode == "auto" and not counts.all():
            return  # drafting stops the overlap of steps, which slows the requests that get no drafts
        costs, ones = self._state.costs, np.ones(len(counts), int)
        plain, best = costs.seconds(costs.work(reqs.tier, reqs.computed, ones, ones)), 0.0
        left = float(self._state.traffic.tokens_left(reqs).sum())
        for depth in range(1, int(counts.max()) + 1):
            rows = 1 + np.minimum(counts, depth)
            work = costs.work(reqs.tier, reqs.computed, rows, rows)
            work.stalled = True
            cycle = depth * each + costs.seconds(work)
            tokens = float(((1 - rates**rows) / (1 - rates)).sum())
            gain = plain / len(counts) / (cycle / tokens + reading / left)
            if gain <= best:
                return
            yield _Offer(best := gain, cycle + reading - plain, depth, drafter)

    def _runs(self, sequences: list[Sequence]) -> Runs | None:
        """A drafting step: the drafter computes the tokens that it has no KV for, and samples one draft."""
        table, tier, free = self._state.table, self._tier, self._max_rows
        runs = []
        for sequence in sequences:
            slot, end = sequence.slot, len(sequence.tokens)
            if self._state.keeps_kv[table.tier[slot], tier]:
                start, row = end - 1, table.page_row[slot]
                if not (sequence.lease and self._state.cache.grow(sequence.lease, end)):
                    continue
                table.capacity[slot] = sequence.lease.capacity
            elif lease := self._queues.lease_drafter(sequence, tier, end):
                start, row = table.seen[tier, slot], lease.row
            else:
                continue
            if length := min(end - start, free):
                runs.append((slot, tier, start, length, 0, start + length == end, row))
                sequence.drafter, free = tier, free - length
        if not runs:
            return None
        slots, tiers, starts, lengths, scored, sampled, page_rows = np.array(runs, int).T
        return Runs(slots, tiers, starts, lengths, scored, sampled, page_rows)
