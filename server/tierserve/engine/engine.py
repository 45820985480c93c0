"""The engine: plan a step, run it, record its results."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache

from tierserve.backends.base import Backends
from tierserve.backends.choose import choose_backends
from tierserve.engine.calibration import calibrate, footprint_of
from tierserve.engine.config import EngineConfig
from tierserve.engine.executor import Executor, LaunchedStep
from tierserve.engine.validation import validate
from tierserve.model.ladder import Ladder
from tierserve.scheduling.costs import StepCosts
from tierserve.scheduling.messages import Admission, Load, Quote, Refusal, Report, Request
from tierserve.scheduling.scheduler import Scheduler, SchedulerConfig, page_rows
from tierserve.scheduling.step import Step

log = logging.getLogger("tierserve.engine")

WARM_UP_TOKENS = 7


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
        scheduling = SchedulerConfig(
            max_rows=setup.max_rows,
            max_outputs=setup.max_outputs,
            max_running=config.max_running,
            max_queue=config.max_queue,
            speculate=config.speculate,
            prefix_cache=config.prefix_cache,
            policy=config.policy,
        )
        token_text = cache(lambda id: ladder.top.vocabulary.tokenizer.decode([id], skip_special_tokens=False))
        self.scheduler = Scheduler(self.lineup, self.backends.layout, self.costs, scheduling, token_text)
        self.kv_tokens = tuple[int, ...](self.scheduler.cache.capacities.tolist())  # the longest request, by tier
        self._executor = Executor(ladder, self.backends, self.scheduler.table, self.scheduler.cache)
        self._in_flight: LaunchedStep | None = None
        self._began: float | None = None  # a step's measured time includes the caller's work since the last step
        if config.calibrate:
            calibrate(self.costs, self.backends, self.lineup, self._time_whole_step(), clock)
            self.scheduler.cache.forget_owners()
            self._exclude_slow_rungs()

    @property
    def busy(self) -> bool:
        outputs = self.scheduler.outputs
        return bool(outputs.sequences or outputs.report.endings or self._in_flight)

    def submit(self, requests: Sequence[Request]) -> list[Admission] | Refusal:
        """Admits all of the requests or none."""
        for request in requests:
            validate(request, self.lineup)
        return self.scheduler.submit(requests, self._clock()) if requests else []

    def abort(self, request_id: int, answered: bool = False) -> None:
        """`answered` says that the answer is whole, as when the caller has found a stop string in it."""
        self.scheduler.abort(request_id, answered)
        if not self.scheduler.outputs.sequences:  # the caller need not step again before a pause
            self._record_in_flight()
            self._began = None

    def step(self, interrupted: Callable[[], bool] | None = None) -> Report:
        """Plans and runs a step. Given `interrupted`, it repeats a short decode step until that returns True."""
        now, outputs = self._clock(), self.scheduler.outputs
        self._began = self._began or now
        if step := self.scheduler.plan(now, self.overlap):
            self._run(step, now, interrupted)
        else:
            self._record_in_flight()
        report = outputs.take_report()
        if not self.busy:  # a pause may follow, and it is no part of the next step
            self._began = None
        return report

    def load(self) -> Load:
        return self.scheduler.load()

    def quotes(self) -> list[Quote]:
        self.scheduler.note_idle(now := self._clock())
        return self.scheduler.admitter.quotes(now)

    def _time_whole_step(self) -> float:
        """Serves a few tokens at the lowest tier, and returns the median time of a step."""
        tokens = min(WARM_UP_TOKENS, self.lineup.seq_len - 1)
        self.submit([Request(id=-1, prompt=[0], max_tokens=tokens, min_tier=0, max_tier=0, arrival=self._clock())])
        times = []
        while self.busy:
            began = self._clock()
            self.step()
            times.append(self._clock() - began)
        return statistics.median(times)

    def _exclude_slow_rungs(self) -> None:
        admitter, tiers = self.scheduler.admitter, self.lineup.tiers
        admitter.dominated = admitter.find_dominated()
        for tier in tiers:
            if better := [other for other in tiers[tier.index + 1 :] if admitter.dominated[tier.index, other.index]]:
                log.warning(
                    "Tier %s (%s, %s) measures no faster than tier %s (%s, %s), so the router will not pick it.",
                    *(part for each in (tier, better[-1]) for part in (each.name, each.model, each.dtype)),
                )

    def _run(self, step: Step, now: float, interrupted: Callable[[], bool] | None) -> None:
        step.work.stalled, can_run_ahead = self.overlap and self._in_flight is None, False

        def while_running() -> None:
            nonlocal can_run_ahead
            can_run_ahead = self.scheduler.outputs.launched(step, now) and self.overlap
            self._record_in_flight()

        self._in_flight = launched = self._executor.launch(step, self._in_flight, while_running)
        if not can_run_ahead:
            self._record_in_flight()
        if interrupted and (most := self.scheduler.max_repeats(step, now)):
            self._repeat(launched, most, interrupted)

    def _repeat(self, launched: LaunchedStep, most: int, interrupted: Callable[[], bool]) -> None:
        """Repeats do not update the step costs, since they are cheaper than the planned steps that are forecast."""
        ahead = self._in_flight is not None
        if repeats := self._executor.repeat(launched, most, ahead, interrupted):
            self._began = now = self._clock()
            repeats[-1].step = self.scheduler.advance_repeats(launched.step, len(repeats), now)
            if ahead:  # the last repeat is now the step in flight, and the original is recorded with the rest
                *repeats, self._in_flight = launched, *repeats
            for each in repeats:
                self.scheduler.outputs.record(each.step, self._executor.collect(each), now)

    def _record_in_flight(self) -> None:
        if launched := self._in_flight:
            self._in_flight = None
            self._record(launched)

    def _record(self, launched: LaunchedStep) -> None:
        results = self._executor.collect(launched)
        now = self._clock()
        if self._began and not launched.step.probing:
            self.costs.observe(launched.step.work, now - self._began, now)
        self._began = now
        self.scheduler.outputs.record(launched.step, results, now)
