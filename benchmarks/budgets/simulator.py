"""The real engine on a made-up clock and a made-up machine, for tuning the policy and testing its invariants."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tierserve.backends.base import Backends, Setup
from tierserve.backends.batch import Batch, SamplingBatch
from tierserve.engine.calibration import footprint_of
from tierserve.engine.config import EngineConfig
from tierserve.engine.engine import Engine
from tierserve.model.architectures import hub_spec
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.synthetic import random_model
from tierserve.scheduling.cost_fit import Footprint

MAX_OUTPUTS = 256
SAMPLED_IDS = range(32, 240)
DEFAULTS = EngineConfig()


@dataclass(frozen=True)
class Machine:
    """A roofline, which is on purpose not the form that the engine fits. The defaults are two CPU cores."""

    bytes_per_second: float = 26e9
    flops: float = 330e9
    host: float = 3e-4  # seconds of Python for each step
    per_output: float = 5e-5
    noise: float = 0.08  # of each step
    drift: float = 0.05  # of the speed, which wanders over a few seconds
    slowdown: Callable[[float], float] = lambda now: 1.0
    agreement: float = 0.0  # how often a lower tier draws the top one's token
    overlaps: bool = False  # the host plans a step while the device runs the last
    max_rows: int = 512
    kv_megabytes: int = 1024

    def seconds(self, footprint: Footprint, batch: Batch) -> float:
        values = np.array(footprint.kv_values)[batch.tiers]
        read, pairs = (
            values @ (batch.starts + batch.lengths),
            values @ (batch.lengths * (batch.starts + batch.lengths / 2)),
        )
        total = self.per_output * len(batch.output_rows) + 2 * read / self.bytes_per_second + 6 * pairs / self.flops
        levels, reading = len(footprint.kv_values), footprint.weight_bytes / self.bytes_per_second
        counts = np.bincount(batch.tiers, batch.lengths, levels), np.bincount(batch.output_tiers, minlength=levels)
        for rows, parts in zip((count.tolist() for count in counts), (footprint.trunk, footprint.readout), strict=True):
            for tiers, weights in parts:
                if used := sum(rows[tiers.start : tiers.stop]):
                    total += weights * (reading**3 + (2 * used / self.flops) ** 3) ** (1 / 3)
        return float(total)


MACHINES = {
    "cpu": Machine(),
    "noisy cpu": Machine(noise=0.25, drift=0.15),
    "halving cpu": Machine(slowdown=lambda now: 2.0 if now % 40 > 25 else 1.0),
    # Three quarters of the card's bandwidth and half of its arithmetic. No real card has been timed.
    "h100": Machine(2.5e12, 5e14, 5e-4, 1e-6, 0.02, 0.01, overlaps=True, max_rows=8192, kv_megabytes=60_000),
}


@cache
def smollm2_shapes() -> Ladder:
    """A ladder with the shapes of SmolLM2 135M, 360M and 1.7B in int8. It needs no download."""
    keys = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    common = {"model_type": "llama", "vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True}
    shapes = {"135M": (30, 576, 1536, 9, 3), "360M": (32, 960, 2560, 15, 5), "1.7B": (24, 2048, 8192, 32, 32)}
    specs = {name: hub_spec(common | dict(zip(keys, shape, strict=True))) for name, shape in shapes.items()}
    return Ladder.of([Rung(random_model(spec, name), "int8", name) for name, spec in specs.items()])


class Device:
    """The clock, and the work that is queued ahead of it."""

    def __init__(self, machine: Machine, seed: int) -> None:
        self.machine, self.now, self.free_at = machine, 1.0, 0.0
        self._random, self._wander = random.Random(seed), 0.0

    def run(self, seconds: float) -> None:
        machine, rng = self.machine, self._random
        self.now += machine.host
        start = max(self.now, self.free_at)
        kept = np.exp(-(start + seconds - self.free_at) / 3)
        self._wander = self._wander * kept + rng.gauss(0, machine.drift) * (1 - kept**2) ** 0.5
        self.free_at = start + seconds * machine.slowdown(start) * rng.lognormvariate(self._wander, machine.noise)
        if not machine.overlaps:
            self.now = self.free_at


class _Samples:
    """Stands for a tensor on the device: reading it waits for its step."""

    def __init__(self, ids: list[int], device: Device) -> None:
        self._ids, self._device, self._ready_at = ids, device, device.free_at

    def __getitem__(self, places: Tensor) -> Tensor:
        return torch.tensor(self._ids)[places]

    def tolist(self) -> list[int]:
        self._device.now = max(self._device.now, self._ready_at)
        return self._ids


class _Backend:
    name = "simulated"

    def __init__(self, rung: Rung, setup: Setup, device: Device, below_top: int) -> None:
        self.setup, self._footprint, self._device, self._below_top = setup, footprint_of(rung), device, below_top
        self._logits = torch.zeros(MAX_OUTPUTS, SAMPLED_IDS.stop)

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        assert len(batch.tokens) <= self.setup.max_rows and max(len(batch.output_rows), len(batch.tiers)) <= MAX_OUTPUTS
        self._device.run(self._device.machine.seconds(self._footprint, batch))
        self._lower = self._below_top + len(self._footprint.kv_values) - 1 - batch.output_tiers
        return self._logits[: len(batch.output_rows)]

    def sample(self, logits: Tensor, draws: SamplingBatch) -> _Samples:
        """The top tier's token follows from the noise alone, and a lower tier's is the same one or a neighbour."""
        noise = ((draws.keys ^ draws.keys >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(24)).astype(
            int
        )
        differs = noise // 256 % 1000 >= 1000 * self._device.machine.agreement
        ids = SAMPLED_IDS.start + (noise + self._lower * differs) % len(SAMPLED_IDS)
        return _Samples(ids.tolist(), self._device)


class Simulator(Engine):
    def __init__(
        self,
        ladder: Ladder,
        config: EngineConfig = DEFAULTS,
        machine: Machine = MACHINES["cpu"],
        seed: int = 0,
        frames: int | None = None,
    ) -> None:
        self.device = device = Device(machine, seed)
        frames = frames or machine.kv_megabytes * 2**20 // ladder.kv_layout().frame_bytes
        setup = Setup(torch.device("cpu"), "bfloat16", 1, frames, machine.max_rows, MAX_OUTPUTS, SAMPLED_IDS.stop)
        rungs = [
            _Backend(rung, replace(setup, dtype=rung.dtype), device, len(ladder.rungs) - 1 - index)
            for index, rung in enumerate(ladder.rungs)
        ]
        backends = Backends(rungs, ladder.kv_layout(frames), lambda frames: None)  # type: ignore[arg-type]
        super().__init__(ladder, config, backends, lambda: device.now)
        self.overlap = machine.overlaps

    @property
    def now(self) -> float:
        return self.device.now

    def sleep(self, seconds: float) -> None:
        self.device.now += seconds + 1e-9
