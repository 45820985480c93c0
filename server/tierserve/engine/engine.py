"""The engine: plan a step, run it, record what it gave."""

import statistics
import time
from collections.abc import Sequence

from tierserve.backends.base import Backend
from tierserve.backends.choose import build_backend, choose_setup
from tierserve.engine.calibration import calibrate, shape_of
from tierserve.engine.config import EngineConfig
from tierserve.engine.executor import Executor, Flight
from tierserve.engine.scheduler import Scheduler
from tierserve.engine.validation import validate
from tierserve.model.describe import describe
from tierserve.model.model import Model
from tierserve.scheduling.latency import LatencyModel
from tierserve.scheduling.messages import Admission, Forecast, Load, Refusal, Report, Request

REHEARSED_TOKENS = 7


class Engine:
    """Synchronous: call `step` while it is `busy`, and `submit` and `abort` in between."""

    def __init__(self, model: Model, config: EngineConfig, backend: Backend | None = None) -> None:
        self.model, network = model, describe(model)
        if backend is None:
            dtype, ids = None if config.dtype == "auto" else config.dtype, model.vocabulary.size
            setup = choose_setup(network, ids, config.device, dtype, config.threads, config.kv_cache_mb)
            backend = build_backend(network, setup, config.backend)
        self.backend, setup = backend, backend.setup
        self.overlap = setup.device.type == "cuda"  # launch a step before reading the last
        self.latency = LatencyModel(shape_of(network), setup.max_rows)
        self.scheduler = Scheduler(model.spec, config, self.latency, setup.pages, setup.max_outputs)
        self._executor = Executor(model, backend, self.scheduler.cache)
        self._flight: Flight | None = None
        self._began: float | None = None  # a step's price includes the caller's time since the last
        if config.calibrate:
            calibrate(self.latency, backend, model.spec, self._rehearse())

    @property
    def busy(self) -> bool:
        return self.scheduler.ledger.busy or self._flight is not None

    def submit(self, requests: Sequence[Request]) -> list[Admission] | Refusal:
        """Admits all of the requests or none."""
        for request in requests:
            validate(request, self.model.spec)
        return self.scheduler.submit(requests, time.monotonic()) if requests else []

    def abort(self, request_id: int) -> None:
        self.scheduler.ledger.abort(request_id)
        if not self.scheduler.ledger.sequences:  # the caller need not step again before a pause
            if self._flight:
                self._land(self._flight)
            self._flight = self._began = None

    def step(self) -> Report:
        now, previous = time.monotonic(), self._flight
        self._began = self._began or now
        flight, can_run_ahead = None, False
        if plan := self.scheduler.plan(now):
            plan.work.stalled = self.overlap and previous is None
            flight = self._executor.launch(plan, previous)
            can_run_ahead = self.scheduler.ledger.launched(plan, now) and self.overlap
        self._flight = flight if can_run_ahead else None
        for landing in (previous, flight):
            if landing is not None and landing is not self._flight:
                self._land(landing)
        report = self.scheduler.ledger.take_report()
        if not (plan and self.busy):  # a pause may follow, and it is no part of the next step
            self._began = None
        return report

    def load(self) -> Load:
        return self.scheduler.load()

    def forecasts(self) -> list[Forecast]:
        now = time.monotonic()
        self.scheduler.tick(now)
        jobs = list(self.scheduler.ledger.sequences.values())
        return [Forecast(*times) for times in self.scheduler.router.quotes(jobs, now)]

    def _rehearse(self) -> float:
        """Serves a few tokens at the lowest tier, and gives the time of a whole step."""
        self.submit(
            [Request(id=-1, prompt=[0], max_tokens=REHEARSED_TOKENS, min_tier=0, max_tier=0, arrival=time.monotonic())]
        )
        times = []
        while self.busy:
            began = time.perf_counter()
            self.step()
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    def _land(self, flight: Flight) -> None:
        results = self._executor.collect(flight)
        now = time.monotonic()
        if self._began and not flight.plan.probing:
            self.latency.observe(flight.plan.work, now - self._began, now)
        self._began = now
        self.scheduler.ledger.record(flight.plan, results, now)
