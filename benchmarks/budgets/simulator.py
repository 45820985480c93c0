"""The real scheduler on a fake clock and a made-up machine, for tuning the policy and testing its invariants."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tierserve.engine.calibration import shape_of
from tierserve.engine.config import EngineConfig
from tierserve.engine.scheduler import Scheduler
from tierserve.engine.sequence import Results
from tierserve.model.describe import describe
from tierserve.model.model import Model
from tierserve.scheduling.latency import LatencyModel, Shape, Work
from tierserve.scheduling.messages import Admission, Refusal, Report, Request

MAX_ROWS, MAX_OUTPUTS = 512, 256
SAMPLED_IDS = range(32, 240)


@dataclass(frozen=True)
class Machine:
    """A roofline, which is on purpose not the latency model's own form. The defaults are two CPU cores in bfloat16."""

    bytes_per_second: float = 26e9
    flops: float = 330e9
    overhead: float = 3e-4
    per_output: float = 5e-5
    noise: float = 0.08
    slowdown: Callable[[float], float] = lambda now: 1.0

    def seconds(self, shape: Shape, work: Work) -> float:
        total = self.overhead + self.per_output * sum(work.outputs)
        total += 2 * work.kv_read / self.bytes_per_second + 2 * work.kv_pairs / (self.flops / 3)
        for counts, shares in ((work.rows, shape.trunk), (work.outputs, shape.readout)):
            for tiers, weights in shares:
                if rows := sum(counts[tiers.start : tiers.stop]):
                    total += 2 * weights * (self.bytes_per_second**-3 + (rows / self.flops) ** 3) ** (1 / 3)
        return total


class Simulator:
    """Stands in for both the engine and the `time` module."""

    def __init__(self, model: Model, config: EngineConfig, machine: Machine, pages: int = 8192, seed: int = 0) -> None:
        self.model, self.machine, self.now = model, machine, 1.0
        self._random = random.Random(seed)
        self.latency = latency = LatencyModel(shape_of(describe(model)), MAX_ROWS)
        top = len(model.spec.tiers) - 1
        works = [
            latency.work(*[(tier, 100, rows)] * runs) for tier in {0, top} for rows, runs in [(1, 1), (1, 8), (99, 1)]
        ]
        latency.calibrate([(work, machine.seconds(latency.shape, work)) for work in works])
        self.scheduler = Scheduler(model.spec, config, latency, pages, MAX_OUTPUTS)

    def monotonic(self) -> float:
        return self.now

    def sleep(self, seconds: float) -> None:
        self.now += seconds + 1e-9

    @property
    def busy(self) -> bool:
        return self.scheduler.ledger.busy

    def submit(self, requests: Sequence[Request]) -> list[Admission] | Refusal:
        return self.scheduler.submit(requests, self.now)

    def abort(self, request_id: int) -> None:
        self.scheduler.ledger.abort(request_id)

    def step(self) -> Report:
        if plan := self.scheduler.plan(self.now):
            self.scheduler.ledger.launched(plan, self.now)
            seconds = self.machine.seconds(self.latency.shape, plan.work) * self.machine.slowdown(self.now)
            seconds *= self._random.lognormvariate(0, self.machine.noise)
            self.now += seconds
            self.latency.observe(plan.work, seconds, self.now)
            ids = self._random.choices(SAMPLED_IDS, k=sum(plan.work.outputs))
            self.scheduler.ledger.record(plan, Results(ids, {}, {}, [], []), self.now)
        return self.scheduler.ledger.take_report()
