"""Chooses tiers: as high as still leaves a way to keep every budget, and down when that way narrows."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple, TypeVar

import numpy as np

from tierserve.scheduling.balance import LOST_STRAIN, Balance
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.job import Job
from tierserve.scheduling.latency import LatencyModel
from tierserve.scheduling.outlook import Outlook
from tierserve.scheduling.solo import Solo
from tierserve.scheduling.traffic import Traffic

# Strain is the time that a job needs over the time that it has.
ENTRY_STRAIN = 0.9  # a tier is entered with more room than it takes to stay, so that noise moves nobody
STAY_STRAIN = 0.95
PROMISE_STRAIN = 0.9  # `reject` admits no more than this
USUAL_STRAIN = 0.8  # where a job under pressure ends up
LOOKAHEAD = 32  # tokens that an answer of unknown length must be able to write before it has to move
CAUTION = 0.6  # the share of coming traffic that is planned for; moving down absorbs the rest
MAX_STRETCH = 20.0
TYPICAL_CONTEXT = 128
CROWD = 32  # with this many jobs, a forecast is too dear to make for every arrival...
FRESH_PER_JOB = 2e-4  # ...so one stands for this many seconds per job

AnyJob = TypeVar("AnyJob", bound=Job)


class Verdict(NamedTuple):
    tier: int
    keeps_budget: bool  # without costing another request its own
    predicted: float  # from arrival to the last token


class _Precedent(NamedTuple):
    until: float
    kept: bool
    ceiling: int
    delay: float  # the forecast over the time alone


class Router:
    def __init__(self, latency: LatencyModel, losses: Sequence[float | None]) -> None:
        self.latency, self.traffic, self._solo = latency, Traffic(), Solo(latency, losses)
        self._precedent = _Precedent(-inf, True, 0, 1.0)
        self.reviewed_until = -inf

    def admit(self, others: Sequence[Job], newcomers: Sequence[Job], now: float) -> list[Verdict]:
        """Judges jobs that arrive together. It moves none of the others: `review` does that."""
        for job in newcomers:
            if job.budget and not job.background:
                job.horizon, job.deadline = self._horizon(job), job.last_token_due
            job.tier = job.idle_tier = self._solo.highest(job, job.tier, self._horizon(job), ENTRY_STRAIN)
        if now < self._precedent.until and len(newcomers) == 1 and (verdict := self._follow(newcomers[0], now)):
            return [verdict]
        tiers, lost = self._place(others, newcomers, now)
        verdicts = []
        for job, seconds in zip(newcomers, self._expect(others, newcomers, tiers, lost, now), strict=True):
            job.forecast = now - job.arrival + seconds
            keeps = job not in lost and (job.guarded or job.forecast <= job.budget.total)
            verdicts.append(Verdict(tiers.get(job, job.tier), keeps, job.forecast * self.traffic.correction))
        if len(others) >= CROWD and not job.background:
            tier, keeps, _ = verdicts[-1]
            ceiling = tier if tier < job.tier else self.latency.tier_count
            delay = seconds / self._alone(job, tier)
            self._precedent = _Precedent(now + FRESH_PER_JOB * len(others), keeps, ceiling, delay)
        return verdicts

    def review(self, jobs: Sequence[AnyJob], now: float) -> tuple[list[tuple[AnyJob, int]], int]:
        """Says who must move down to which tier, and how many budgets it has marked as lost."""
        guarded = [job for job in jobs if job.guarded]
        self.reviewed_until = now + FRESH_PER_JOB * len(jobs) * (len(jobs) >= CROWD)
        if not guarded or (balance := self._balance(guarded, now)).holds(STAY_STRAIN):
            return [], 0
        kept, moves = balance.keepable(), []
        for index in np.setdiff1d(balance.everyone, kept, assume_unique=True):
            guarded[index].late = True
            self._learn_if_promised(guarded[index])  # at once: a late job may take long to end
        for job, tier in zip(guarded, balance.settle(kept, STAY_STRAIN), strict=True):
            tier = job.floor if job.late else tier
            if tier < job.tier:
                if job.open_ended:  # an answer that runs long would have moved on an idle server too
                    job.idle_tier = self._solo.highest(job, job.idle_tier, job.horizon, ENTRY_STRAIN)
                moves.append((job, self._solo.worthwhile(job, tier)))
        return moves, len(guarded) - len(kept)

    def quotes(self, jobs: Sequence[Job], now: float) -> list[tuple[float, float]]:
        """By tier, the times to the first token and between tokens that a short request would see now."""
        count = self.latency.tier_count
        sample = Job(budget=Budget(), arrival=now, prompt_length=LOOKAHEAD, max_tokens=LOOKAHEAD, cached=[0] * count)
        jobs = [*(job for job in jobs if not job.background), sample]
        outlook = Outlook(jobs, self.latency, now, [self.expected_tokens(job) for job in jobs])
        forecasts = (outlook.times(np.arange(len(jobs)), np.append(outlook.tiers[:-1], tier)) for tier in range(count))
        return [(float(times.first[-1]), float(times.step[-1])) for times in forecasts]

    def learn(self, job: Job, now: float) -> None:
        """Takes note of a job that ran to its end."""
        if job.open_ended:
            self.traffic.learn_length(job.generated)
        if job.horizon and now > job.last_token_due:
            self._learn_if_promised(job)
        if job.generated == self.expected_tokens(job) and not (job.late or job.background):
            self.traffic.learn_latency((now - job.arrival) / job.forecast)

    def expected_tokens(self, job: Job) -> int:
        if not job.open_ended:
            return job.max_tokens
        return min(job.max_tokens, max(round(self.traffic.answer_length), job.generated + 1))

    def keepable_when_idle(self, job: Job) -> bool:
        return self._solo.strain(job, job.floor, job.max_tokens) <= PROMISE_STRAIN

    def _learn_if_promised(self, job: Job) -> None:
        if job.budget.on_miss == "reject":
            self.traffic.learn_close_call()

    def _place(self, others: Sequence[Job], newcomers: Sequence[Job], now: float) -> tuple[dict[Job, int], set[Job]]:
        """The tiers that change once the newcomers are in, and the newcomers whose budgets cannot be kept."""
        new = [job for job in newcomers if job.guarded]
        guarded = [job for job in others if job.guarded] + new if new else []
        if not new or (balance := self._balance(guarded, now)).holds(ENTRY_STRAIN - self.traffic.wariness):
            return {}, set()
        earlier = len(guarded) - len(new)
        after = balance.least_strain(balance.everyone)
        promise = PROMISE_STRAIN - self.traffic.wariness * bool(earlier)
        limits = [promise if job.budget.on_miss == "reject" else LOST_STRAIN for job in new]
        lost = {job for job, strain, limit in zip(new, after[earlier:], limits, strict=True) if strain > limit}
        promised = np.array([job.budget.on_miss == "reject" for job in guarded[:earlier]], bool)
        rooms = np.where(promised, promise, 1.0)  # a promise keeps the room that it was made with
        if len(lost) < len(new) and (squeezed := after[:earlier] > rooms).any():
            harmed = squeezed & (promised | (balance.least_strain(balance.everyone[:earlier]) <= 1))
            if any(guarded[index].priority <= new[0].priority for index in np.flatnonzero(harmed)):
                lost = set(new)  # first come, first kept
        tiers = {job: job.floor for job in lost}
        if len(lost) < len(new):
            settled = balance.settle(balance.everyone[[job not in lost for job in guarded]], ENTRY_STRAIN)
            lowered = ((job, tier) for job, tier in zip(guarded, settled, strict=True) if tier < job.tier)
            tiers |= {job: self._solo.worthwhile(job, tier) for job, tier in lowered}
        return tiers, lost

    def _follow(self, job: Job, now: float) -> Verdict | None:
        """Treats a job as the last was treated, unless that would be a promise, which needs a forecast."""
        _, kept, ceiling, delay = self._precedent
        tier = self._solo.worthwhile(job, max(min(job.tier, ceiling), job.floor)) if job.guarded else job.tier
        job.forecast = now - job.arrival + delay * self._alone(job, tier)
        keeps = kept or job.forecast <= job.budget.total
        if job.background or (keeps and job.budget.on_miss == "reject"):
            return None
        return Verdict(tier if keeps else job.floor, keeps, job.forecast * self.traffic.correction)

    def _alone(self, job: Job, tier: int) -> float:
        tokens = self.expected_tokens(job)
        first, step = self._solo.seconds(job, tier, tokens)
        return first + step * max(tokens - 1, 0)

    def _horizon(self, job: Job) -> int:
        """Most answers stop far short of `max_tokens`, so only their likely part is planned at their tier."""
        return max(min(job.max_tokens, max(self.expected_tokens(job), job.generated + LOOKAHEAD)), 1)

    def _balance(self, jobs: Sequence[Job], now: float) -> Balance:
        floor_step = 0.0
        for job in jobs:
            if job.open_ended:
                job.horizon = self._horizon(job)
                floor_step = floor_step or self.latency.seconds(
                    self.latency.work(*((each.floor, each.prompt_length + each.max_tokens // 2, 1) for each in jobs))
                )
                reserve = max(job.max_tokens - job.horizon, 0) * floor_step / ENTRY_STRAIN
                job.deadline = job.last_token_due - reserve
        return Balance(Outlook(jobs, self.latency, now), lambda tier: self._stretch(tier, CAUTION))

    def _expect(
        self, others: Sequence[Job], newcomers: Sequence[Job], tiers: dict[Job, int], lost: set[Job], now: float
    ) -> list[float]:
        """The likely time to each newcomer's last token, as against the least that it could be held to."""
        first = newcomers[0]
        past_the_late = first.guarded and not lost
        ahead = [job for job in others if (first.background or not job.background) and not (past_the_late and job.late)]
        jobs = [*ahead, *newcomers]
        outlook = Outlook(jobs, self.latency, now, [self.expected_tokens(job) for job in jobs])
        chosen = np.array([tiers.get(job, job.tier) for job in jobs])
        least = outlook.times(np.arange(len(jobs)), chosen).last[len(ahead) :]
        likely = least * self._stretch(first.floor, 1.0)  # pressure moves everyone down
        if past_the_late:  # later arrivals are not allowed to push it past its deadline
            likely = np.minimum(likely, np.maximum(least, USUAL_STRAIN * (first.arrival + first.budget.total - now)))
        return [float(seconds) for seconds in likely]

    def _stretch(self, tier: int, share: float) -> float:
        """How much longer work takes while a share of the recent traffic keeps coming, and gets `tier`."""
        prompts, answers = self.traffic.rates()
        taken = prompts * self.latency.prompt_token(tier, TYPICAL_CONTEXT)
        taken += answers * self.latency.answer_token(tier, TYPICAL_CONTEXT)
        return 1 / max(1 - taken * share, 1 / MAX_STRETCH)
