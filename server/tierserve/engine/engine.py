"""The engine: plan a step, run it, record what it gave."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache

from tierserve.backends.base import Backends
from tierserve.backends.choose import choose_backends
from tierserve.engine.calibration import calibrate, footprint_of
from tierserve.engine.config import EngineConfig
from tierserve.engine.executor import Executor, Flight
from tierserve.engine.validation import validate
from tierserve.model.ladder import Ladder
from tierserve.scheduling.costs import StepCosts
from tierserve.scheduling.messages import Admission, Load, Quote, Refusal, Report, Request
from tierserve.scheduling.scheduler import Limits, Scheduler, page_rows
from tierserve.scheduling.step import Step

log = logging.getLogger("tierserve.engine")

REHEARSED_TOKENS = 7


class Engine:
    """Synchronous: call `step` while it is `busy`, and `submit` and `abort` in between."""

    def __init__(
        self,
        ladder: Ladder,
        config: EngineConfig,
        backends: Backends | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.lineup, self._clock = ladder.lineup, clock
        self.backends = backends or choose_backends(
            ladder,
            device=config.device,
            backend=config.backend,
            threads=config.threads,
            kv_cache_mb=config.kv_cache_mb,
            page_rows=page_rows(config.max_running),
        )
        setup = self.backends.rungs[0].setup
        self.overlap = setup.device.type == "cuda"  # launch a step before reading the last
        self.costs = StepCosts(self.lineup, [footprint_of(rung) for rung in ladder.rungs], setup.max_rows)
        limits = Limits(
            max_rows=setup.max_rows,
            max_outputs=setup.max_outputs,
            max_running=config.max_running,
            max_queue=config.max_queue,
            speculate=config.speculate,
            prefix_cache=config.prefix_cache,
            policy=config.policy,
        )
        spell = cache(lambda id: ladder.top.vocabulary.tokenizer.decode([id], skip_special_tokens=False))
        self.scheduler = Scheduler(self.lineup, self.backends.layout, self.costs, limits, spell)
        self.kv_tokens: tuple[int, ...] = tuple(
            self.scheduler.cache.capacities.tolist()
        )  # the longest request, by tier
        self._executor = Executor(ladder, self.backends, self.scheduler.table, self.scheduler.cache)
        self._flight: Flight | None = None
        self._began: float | None = None  # a step's price includes the caller's time since the last
        if config.calibrate:
            calibrate(self.costs, self.backends, self.lineup, self._rehearse(), clock)
            self.scheduler.cache.forget_owners()
            self._skip_slow_rungs()

    @property
    def busy(self) -> bool:
        outputs = self.scheduler.outputs
        return bool(outputs.sequences or outputs.report.endings or self._flight)

    def submit(self, requests: Sequence[Request]) -> list[Admission] | Refusal:
        """Admits all of the requests or none."""
        for request in requests:
            validate(request, self.lineup)
        return self.scheduler.submit(requests, self._clock()) if requests else []

    def abort(self, request_id: int, answered: bool = False) -> None:
        """`answered` says that the answer is whole, as when the caller has found a stop string in it."""
        self.scheduler.abort(request_id, answered)
        if not self.scheduler.outputs.sequences:  # the caller need not step again before a pause
            self._land_last()
            self._began = None

    def step(self, interrupted: Callable[[], bool] | None = None) -> Report:
        """A short step with nothing to decide runs several times, if `interrupted` can tell when a command waits."""
        now, outputs = self._clock(), self.scheduler.outputs
        self._began = self._began or now
        if step := self.scheduler.plan(now, self.overlap):
            self._run(step, now, interrupted)
        else:
            self._land_last()
        report = outputs.take_report()
        if not (step and self.busy):  # a pause may follow, and it is no part of the next step
            self._began = None
        return report

    def load(self) -> Load:
        return self.scheduler.load()

    def quotes(self) -> list[Quote]:
        self.scheduler.rest(now := self._clock())
        return self.scheduler.admitter.quotes(now)

    def _rehearse(self) -> float:
        """Serves a few tokens at the lowest tier, and gives the time of a whole step."""
        tokens = min(REHEARSED_TOKENS, self.lineup.seq_len - 1)
        self.submit([Request(id=-1, prompt=[0], max_tokens=tokens, min_tier=0, max_tier=0, arrival=self._clock())])
        times = []
        while self.busy:
            began = self._clock()
            self.step()
            times.append(self._clock() - began)
        return statistics.median(times)

    def _skip_slow_rungs(self) -> None:
        admitter, tiers = self.scheduler.admitter, self.lineup.tiers
        admitter.outclassed = admitter.find_outclassed()
        for tier in tiers:
            if better := [other for other in tiers[tier.index + 1 :] if admitter.outclassed[tier.index, other.index]]:
                log.warning(
                    "Tier %s (%s, %s) measures no faster than tier %s (%s, %s), so the router will not pick it.",
                    *(part for each in (tier, better[-1]) for part in (each.name, each.model, each.dtype)),
                )

    def _run(self, step: Step, now: float, interrupted: Callable[[], bool] | None) -> None:
        step.work.stalled, can_run_ahead = self.overlap and self._flight is None, False

        def meanwhile() -> None:
            nonlocal can_run_ahead
            can_run_ahead = self.scheduler.outputs.launched(step, now) and self.overlap
            self._land_last()

        self._flight = flight = self._executor.launch(step, self._flight, meanwhile)
        if not can_run_ahead:
            self._land_last()
        if interrupted and (most := self.scheduler.repeats(step, now)):
            self._repeat(flight, most, interrupted)

    def _repeat(self, flight: Flight, most: int, interrupted: Callable[[], bool]) -> None:
        """Repeats are not observed: they are cheaper than the planned steps that forecasts are about."""
        ahead = self._flight is not None
        if repeats := self._executor.repeat(flight, most, ahead, interrupted):
            self._began = now = self._clock()
            repeats[-1].step = self.scheduler.repeated(flight.step, len(repeats), now)
            if ahead:  # the last runs on, in place of the first
                *repeats, self._flight = flight, *repeats
            for each in repeats:
                self.scheduler.outputs.record(each.step, self._executor.collect(each), now)

    def _land_last(self) -> None:
        if flight := self._flight:
            self._flight = None
            self._land(flight)

    def _land(self, flight: Flight) -> None:
        results = self._executor.collect(flight)
        now = self._clock()
        if self._began and not flight.step.probing:
            self.costs.observe(flight.step.work, now - self._began, now)
        self._began = now
        self.scheduler.outputs.record(flight.step, results, now)
