"""Chooses tiers: as high as still leaves a way to keep every budget, and down when that way narrows."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple, TypeVar

import numpy as np

from tierserve.routing.budget import Budget
from tierserve.routing.job import Job
from tierserve.routing.latency import LatencyModel
from tierserve.routing.outlook import FOREVER, Indices, Outlook
from tierserve.routing.traffic import Traffic

LOOKAHEAD = 32  # tokens that an answer of unknown length must be able to write before it has to move
ENTRY_STRAIN = 0.9  # a tier is entered with more room than it takes to stay, so that noise moves nobody
STAY_STRAIN = 0.95
PROMISE_STRAIN = 0.9  # `reject` admits no more than this
LOST_STRAIN = 1.1  # past this, even at its floor, a budget is given up
WORTH_MOVING = 1.05  # nobody moves down to speed a strained job up by less
CAUTION = 1.0  # coming traffic is planned for at this many times the recent rate
MAX_STRETCH = 20.0
TYPICAL_CONTEXT = 128

AnyJob = TypeVar("AnyJob", bound=Job)


class Verdict(NamedTuple):
    tier: int
    keeps_budget: bool  # without costing another request its own
    predicted: float  # from arrival to the last token


class Router:
    def __init__(self, latency: LatencyModel, losses: Sequence[float | None]) -> None:
        self.latency, self.losses, self.traffic = latency, losses, Traffic()

    def admit(self, others: Sequence[Job], newcomers: Sequence[Job], now: float) -> list[Verdict]:
        """Judges jobs that arrive together. It changes none of the others: `review` does that."""
        for job in newcomers:
            job.tier = job.idle_tier = self._idle_tier(job, now)
        guarded = [job for job in (*others, *newcomers) if job.guarded]
        tiers, lost = {job: job.tier for job in newcomers}, set[Job]()
        if any(job.guarded for job in newcomers):
            self._set_horizons(guarded)
            outlook = Outlook(guarded, self.latency, now)
            lost = self._unkeepable(outlook, guarded, newcomers)
            kept = np.array([index for index, job in enumerate(guarded) if job not in lost], np.intp)
            settled = self._settle(outlook, kept, ENTRY_STRAIN)
            tiers |= {job: self._worthwhile(job, tier) for job, tier in zip(guarded, settled, strict=True)}
            tiers |= {job: job.floor for job in lost}
        ahead = [job for job in others if not job.background or newcomers[0].background]
        verdicts = []
        for job, seconds in zip(newcomers, self._expect(ahead, newcomers, tiers, lost, now), strict=True):
            job.forecast = now - job.arrival + seconds
            keeps = job not in lost and (job.guarded or job.forecast <= job.budget.total)
            verdicts.append(Verdict(tiers[job], keeps, job.forecast * self.traffic.correction))
        return verdicts

    def review(self, jobs: Sequence[AnyJob], now: float) -> tuple[list[tuple[AnyJob, int]], int]:
        """Says who must move down to which tier, and how many budgets it has marked as lost."""
        guarded = [job for job in jobs if job.guarded]
        if not guarded:
            return [], 0
        self._set_horizons(guarded)
        outlook, kept = Outlook(guarded, self.latency, now), np.arange(len(guarded))
        if outlook.times(kept, outlook.tiers, self._stretch(int(outlook.tiers.max()))).strain.max() <= STAY_STRAIN:
            return [], 0
        while len(kept) and (strain := self._floor_strain(outlook, kept)).max() > LOST_STRAIN:
            worst = strain >= np.median(strain[strain > LOST_STRAIN])  # with these gone, the rest may hold
            for index in kept[worst]:
                guarded[index].late = True
            kept = kept[~worst]
        moves = []
        for job, tier in zip(guarded, self._settle(outlook, kept, STAY_STRAIN), strict=True):
            tier = job.floor if job.late else self._worthwhile(job, tier)
            if tier < job.tier:
                job.idle_tier = min(job.idle_tier, self._idle_tier_so_far(job))
                moves.append((job, tier))
        return moves, len(guarded) - len(kept)

    def quotes(self, jobs: Sequence[Job], now: float) -> list[tuple[float, float]]:
        """By tier, the times to the first token and between tokens that a short request would see now."""
        tier_count = self.latency.tier_count
        sample = Job(
            budget=Budget(),
            arrival=now,
            priority=0,
            prompt_length=LOOKAHEAD,
            max_tokens=LOOKAHEAD,
            open_ended=False,
            share=0.0,
            floor=0,
            tier=0,
            cached=[0] * tier_count,
        )
        jobs = [*(job for job in jobs if not job.background), sample]
        outlook = Outlook(jobs, self.latency, now, [self.expected_tokens(job) for job in jobs])
        everyone, tiers, quotes = np.arange(len(jobs)), outlook.tiers, []
        for tiers[-1] in range(tier_count):
            times = outlook.times(everyone, tiers)
            quotes.append((float(times.first[-1]), float(times.step[-1])))
        return quotes

    def learn(self, job: Job, now: float) -> None:
        """Takes note of a job that ran to its end."""
        if job.open_ended:
            self.traffic.learn_length(job.generated)
        elif not (job.late or job.background):
            self.traffic.learn_latency((now - job.arrival) / job.forecast)

    def expected_tokens(self, job: Job) -> int:
        typical = max(round(self.traffic.answer_length), job.generated + 1)
        return min(job.max_tokens, typical) if job.open_ended else job.max_tokens

    def keepable_when_idle(self, job: Job) -> bool:
        return self._idle_strain(job, job.floor, job.max_tokens, 0.0) / max(self.latency.slowdown, 1) <= PROMISE_STRAIN

    def _settle(self, outlook: Outlook, kept: Indices, limit: float) -> list[int]:
        """Lowers one ceiling over the pressed jobs until they hold: a step with few tiers reads few readouts."""
        tiers = outlook.tiers.copy()
        if len(kept):
            pressed = self._pressed(outlook, kept, tiers[kept], limit)
            if len(pressed):
                floors, current = outlook.floors[pressed], tiers[pressed]
                at_floor = outlook.times(pressed, floors, self._stretch(int(floors.max()))).strain
                allowed = np.maximum(at_floor * WORTH_MOVING, limit)
                for ceiling in range(int(current.max()), -1, -1):
                    tiers[pressed] = trial = np.maximum(np.minimum(current, ceiling), floors)
                    if (outlook.times(pressed, trial, self._stretch(int(trial.max()))).strain <= allowed).all():
                        break
        return [int(tier) for tier in tiers]

    def _pressed(self, outlook: Outlook, chosen: Indices, tiers: Indices, limit: float) -> Indices:
        """The strained jobs, and those that cannot afford to sit out until these are done."""
        times = outlook.times(chosen, tiers, self._stretch(int(tiers.max())))
        strained = times.strain > limit
        if not strained.any():
            return chosen[strained]
        return chosen[times.allowed * (limit - times.strain) < times.allowed[strained].max()]

    def _floor_strain(self, outlook: Outlook, chosen: Indices) -> np.ndarray:
        """The least strain that moving down, and benching the patient, can bring each job to."""
        strain = np.zeros(len(outlook.tiers))
        pressed = self._pressed(outlook, chosen, outlook.floors[chosen], PROMISE_STRAIN)
        if len(pressed):
            strain[pressed] = outlook.times(pressed, outlook.floors[pressed]).strain
        return strain[chosen]

    def _unkeepable(self, outlook: Outlook, guarded: list[Job], newcomers: Sequence[Job]) -> set[Job]:
        """Newcomers that would miss, or make an earlier request of their priority or better miss."""
        new = [job for job in newcomers if job.guarded]
        earlier = len(guarded) - len(new)
        after = self._floor_strain(outlook, np.arange(len(guarded)))
        harmed = np.flatnonzero(after[:earlier] > 1)
        if len(harmed):
            before = self._floor_strain(outlook, np.arange(earlier))
            if any(before[index] <= 1 and guarded[index].priority <= new[0].priority for index in harmed):
                return set(new)
        limits = [PROMISE_STRAIN if job.budget.on_miss == "reject" else LOST_STRAIN for job in new]
        return {job for job, strain, limit in zip(new, after[earlier:], limits, strict=True) if strain > limit}

    def _set_horizons(self, jobs: Sequence[Job]) -> None:
        """Most answers stop far short of `max_tokens`, so only their likely part is planned at their tier."""
        floor_step = 0.0
        for job in jobs:
            job.horizon = job.max_tokens
            if job.open_ended:
                job.horizon = min(job.max_tokens, max(self.expected_tokens(job), job.generated + LOOKAHEAD))
            job.deadline = job.arrival + job.budget.total
            if job.horizon < job.max_tokens and job.deadline < inf:
                floor_step = floor_step or self.latency.seconds(
                    self.latency.work(*((each.floor, each.prompt_length + each.max_tokens // 2, 1) for each in jobs))
                )
                job.deadline -= (job.max_tokens - job.horizon) * floor_step / ENTRY_STRAIN

    def _expect(
        self, others: list[Job], newcomers: Sequence[Job], tiers: dict[Job, int], lost: set[Job], now: float
    ) -> list[float]:
        """The likely time to each newcomer's last token, as against the least that it could be held to."""
        if all(job.guarded and job not in lost for job in newcomers):
            others = [job for job in others if not job.late]
        jobs = [*others, *newcomers]
        outlook = Outlook(jobs, self.latency, now, [self.expected_tokens(job) for job in jobs])
        chosen = np.array([tiers.get(job, job.tier) for job in jobs])
        stretch = self._stretch(int(chosen[-1]), caution=1.0)
        times = outlook.times(np.arange(len(jobs)), chosen).last[len(others) :]
        return [
            min(seconds * stretch, max(seconds, job.arrival + job.budget.total - now) if job not in lost else FOREVER)
            for job, seconds in zip(newcomers, times.tolist(), strict=True)
        ]

    def _stretch(self, tier: int, caution: float | None = None) -> float:
        """How much longer work takes when requests keep arriving, and are served at `tier`."""
        prompts, answers = self.traffic.rates()
        if prompts + answers < 1:
            return 1.0
        prompt_token, answer_token = self.latency.marginal_seconds(tier, TYPICAL_CONTEXT)
        taken = (prompts * prompt_token + answers * answer_token) * (caution or CAUTION)
        return 1 / max(1 - taken, 1 / MAX_STRETCH)

    def _idle_tier(self, job: Job, now: float) -> int:
        if not job.budget:
            return job.tier if job.floor == job.tier else self._worthwhile(job, job.tier)
        tokens = min(job.max_tokens, max(self.expected_tokens(job), LOOKAHEAD))
        return self._highest_alone(job, job.tier, tokens, now - job.arrival)

    def _idle_tier_so_far(self, job: Job) -> int:
        """An answer that runs long would have had to move down on an idle server too."""
        return self._highest_alone(job, job.idle_tier, job.horizon, 0.0) if job.open_ended else job.idle_tier

    def _highest_alone(self, job: Job, top: int, tokens: int, waited: float) -> int:
        usual = max(self.latency.slowdown, 1)  # a slow spell is load too
        fitting = (
            t for t in range(top, job.floor, -1) if self._idle_strain(job, t, tokens, waited) / usual <= ENTRY_STRAIN
        )
        return self._worthwhile(job, next(fitting, job.floor))

    def _idle_strain(self, job: Job, tier: int, tokens: int, waited: float) -> float:
        """With the server to itself, writing `tokens` at `tier` and the rest at its floor."""
        seconds, work, cached = self.latency.seconds, self.latency.work, job.cached[tier]
        first = waited + seconds(work((tier, cached, job.prompt_length - cached)))
        step = seconds(work((tier, job.prompt_length + tokens // 2, 1)))
        floor_step = seconds(work((job.floor, job.prompt_length + job.max_tokens // 2, 1)))
        last = first + step * max(tokens - 1, 0) + floor_step * (job.max_tokens - tokens)
        return max(first / job.budget.first_token, step / job.budget.per_token, last / job.budget.total)

    def _worthwhile(self, job: Job, tier: int) -> int:
        """Skips a tier whose stored loss is no better than a cheaper one's."""
        losses = self.losses[job.floor : tier + 1]
        known = [loss for loss in losses if loss is not None]
        return job.floor + known.index(min(known)) if len(known) == len(losses) else tier
