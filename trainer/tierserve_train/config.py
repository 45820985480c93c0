"""A training recipe. Each class is a table of the TOML file, and docs/training-config.md describes each key."""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from tierserve.errors import TierserveError


class ConfigError(TierserveError):
    """A recipe that cannot be trained."""


class Between(NamedTuple):
    low: float
    high: float = 2**62


Count = Annotated[int, Between(1)]
Whole = Annotated[int, Between(0)]
Amount = Annotated[float, Between(0)]
Positive = Annotated[float, Between(1e-30)]
Share = Annotated[float, Between(0, 1)]
Beta = Annotated[float, Between(0, 0.999999)]


@dataclass(frozen=True)
class Data:
    batch_size: Count = 32
    seq_len: Count | None = None
    early_seq_len: Count | None = None
    valid_tokens: Count = 2**19
    text_field: str = "text"


@dataclass(frozen=True)
class Objective:
    loss_weights: tuple[Amount, ...] | None = None
    z_loss: Amount = 1e-4
    selection: Literal["all", "max", "random", "sandwich", "max_random", "schedule"] = "all"
    schedule: tuple[str, ...] = ()
    sampled: tuple[Count, Count] | None = None
    distill: Literal["none", "max"] = "none"
    distill_weights: tuple[Amount, ...] | None = None
    distill_kl: Literal["forward", "reverse", "symmetric"] = "forward"
    distill_temperature: Positive = 1.0
    detach_trunk: bool = False

    def __post_init__(self) -> None:
        for rule in self.schedule:
            if not re.fullmatch(r"[0-9]+(/[1-9][0-9]*)?", rule):
                raise ConfigError(f'objective.schedule has the rule {rule!r}: write "a/b", "b" or "0".')
        if bool(self.schedule) != (self.selection == "schedule"):
            raise ConfigError('objective.schedule and objective.selection = "schedule" go together: set both.')
        if self.sampled and self.sampled[0] > self.sampled[1]:
            raise ConfigError("objective.sampled is [k, n], for the k-th of n models: k cannot be above n.")


@dataclass(frozen=True)
class Optim:
    lr: Positive = 0.002
    weight_decay: Amount = 0.01
    decoupled_wd: bool = True
    betas: tuple[Beta, Beta] = (0.95, 0.95)
    eps: Positive = 1e-14
    grad_clip: Positive = 4.0
    skip_from: Whole = 5000
    skip_above: Positive = 20.0
    max_skips: Whole = 100


@dataclass(frozen=True)
class Schedule:
    """Warmup, stable, decay."""

    steps: Count = 1000
    warmup_steps: Whole = 40
    decay_start: Whole = 800
    min_ratio: Share = 0.0

    def __post_init__(self) -> None:
        if not self.warmup_steps <= self.decay_start <= self.steps:
            raise ConfigError(
                f"The schedule needs warmup_steps <= decay_start <= steps, but has {self.warmup_steps}, "
                f"{self.decay_start} and {self.steps}: set all three, or use --steps, which scales them."
            )

    def factor(self, step: int) -> float:
        """What multiplies every learning rate at `step`, which counts from 1."""
        done = step - 1
        if done < self.warmup_steps:
            return done / self.warmup_steps
        if done <= self.decay_start:
            return 1.0
        return 1 - (1 - self.min_ratio) * (done - self.decay_start) / (self.steps - self.decay_start)

    def scaled(self, steps: int) -> "Schedule":
        warmup_steps, decay_start = (mark * steps // self.steps for mark in (self.warmup_steps, self.decay_start))
        return replace(self, steps=steps, warmup_steps=warmup_steps, decay_start=decay_start)

    def agrees(self, other: "Schedule", upto: int) -> bool:
        """Whether the two give the same learning rates to the first `upto` steps."""
        before_decay = upto <= min(self.decay_start, other.decay_start)
        return self == other or (before_decay and self.warmup_steps == other.warmup_steps)


@dataclass(frozen=True)
class System:
    """How a recipe is carried out. These may change when a run resumes."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    micro_batch: Count | None = None
    activation_checkpointing: bool = False
    compile: bool = False
    checkpoint_every: Count = 250
    valid_every: Count = 250
    tensorboard: bool = True


@dataclass(frozen=True)
class Config:
    seed: Annotated[int, Between(0, 2**32)] = 0
    model: dict[str, Any] = field(default_factory=dict)  # the keys of model.json
    data: Data = Data()
    objective: Objective = Objective()
    optim: Optim = Optim()
    schedule: Schedule = Schedule()
    system: System = System()
