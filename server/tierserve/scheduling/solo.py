"""What a job would get with the server to itself. It is the ceiling for routing, and the measure of degradation."""

from collections.abc import Sequence

from tierserve.scheduling.job import Job
from tierserve.scheduling.latency import LatencyModel


class Solo:
    def __init__(self, latency: LatencyModel, losses: Sequence[float | None]) -> None:
        self._latency, self._losses = latency, losses

    def seconds(self, job: Job, tier: int, tokens: int) -> tuple[float, float]:
        """To the first token, and for each of the next `tokens`."""
        cached = job.cached[tier]
        first = self._latency.seconds(self._latency.work((tier, cached, job.prompt_length - cached)))
        return first, self._latency.single_step(tier, job.prompt_length + tokens // 2)

    def strain(self, job: Job, tier: int, tokens: int) -> float:
        """Time needed over time allowed, writing `tokens` at `tier` and the rest at its floor."""
        first, step = self.seconds(job, tier, tokens)
        floor_step = self._latency.single_step(job.floor, job.prompt_length + job.max_tokens // 2)
        last = first + step * max(tokens - 1, 0) + floor_step * (job.max_tokens - tokens)
        strain = max(first / job.budget.first_token, step / job.budget.per_token, last / job.budget.total)
        return strain / max(self._latency.slowdown, 1)  # a slow spell is load too

    def highest(self, job: Job, ceiling: int, tokens: int, limit: float) -> int:
        fitting = (t for t in range(ceiling, job.floor, -1) if not job.budget or self.strain(job, t, tokens) <= limit)
        return self.worthwhile(job, next(fitting, job.floor))

    def worthwhile(self, job: Job, tier: int) -> int:
        """Skips a tier whose stored loss is no better than a cheaper one's."""
        known = [loss for loss in self._losses[job.floor : tier + 1] if loss is not None]
        return job.floor + known.index(min(known)) if len(known) == tier + 1 - job.floor else tier
