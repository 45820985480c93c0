"""A training recipe. Each class is a table of the TOML file, and docs/training-config.md describes each key."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from tierserve.errors import TierserveError
from tierserve.model.config import COUNT, FLAG, NUMBER, WHOLE, Rule, list_of


class ConfigError(TierserveError):
    """A recipe that cannot be trained."""


def _number(wanted: str, holds: Callable[[float], bool]) -> Rule:
    return Rule(f"a number {wanted}", lambda value: NUMBER.holds(value) and holds(value), float)


def _pair(first: Rule, second: Rule) -> Rule:
    return Rule(
        f"a list of 2: {first.wanted}, then {second.wanted}",
        lambda value: (
            isinstance(value, list | tuple) and len(value) == 2 and first.holds(value[0]) and second.holds(value[1])
        ),
        lambda value: (first.read(value[0]), second.read(value[1])),
    )


AMOUNT = _number("of 0 or more", lambda value: value >= 0)
POSITIVE = _number("above 0", lambda value: value > 0)
BETA = _number("from 0 to below 1", lambda value: 0 <= value < 1)
TEXT = Rule("a string", lambda value: isinstance(value, str))
TABLE = Rule("a table", lambda value: isinstance(value, Mapping), dict)
SEED = Rule("a whole number from 0 to 2^32", lambda value: WHOLE.holds(value) and value <= 2**32)

# A setting's annotation carries its rule.
Count = Annotated[int, COUNT]
Whole = Annotated[int, WHOLE]
Flag = Annotated[bool, FLAG]
Amount = Annotated[float, AMOUNT]
Positive = Annotated[float, POSITIVE]
Amounts = Annotated[tuple[float, ...], list_of(AMOUNT)]


@dataclass(frozen=True)
class Data:
    batch_size: Count = 32
    seq_len: Count | None = None
    early_seq_len: Count | None = None
    valid_tokens: Count = 2**19
    text_field: Annotated[str, TEXT] = "text"


@dataclass(frozen=True)
class Objective:
    loss_weights: Amounts | None = None
    z_loss: Amount = 1e-4
    selection: Literal["all", "max", "random", "sandwich", "max_random", "schedule"] = "all"
    schedule: Annotated[tuple[str, ...], list_of(TEXT)] = ()
    sampled: Annotated[tuple[int, int], _pair(COUNT, COUNT)] | None = None
    distill: Literal["none", "max", "ensemble", "oracle"] = "none"
    ensemble_weights: Literal["uniform", "loss_weights"] = "uniform"
    oracle_beta: Amount | None = None
    distill_weights: Amounts | None = None
    distill_kl: Literal["forward", "reverse", "symmetric"] = "forward"
    distill_temperature: Positive = 1.0
    detach_trunk: Flag = False

    def __post_init__(self) -> None:
        for rule in self.schedule:
            if not re.fullmatch(r"[0-9]+(/[1-9][0-9]*)?", rule):
                raise ConfigError(f'objective.schedule has the rule {rule!r}: write "a/b", "b" or "0".')
        if bool(self.schedule) != (self.selection == "schedule"):
            raise ConfigError('objective.schedule and objective.selection = "schedule" go together: set both.')
        if self.ensemble_weights != "uniform" and self.distill != "ensemble":
            raise ConfigError('objective.ensemble_weights needs objective.distill = "ensemble": set both, or neither.')
        if self.oracle_beta is not None and self.distill != "oracle":
            raise ConfigError('objective.oracle_beta needs objective.distill = "oracle": set both, or neither.')
        if self.sampled and self.sampled[0] > self.sampled[1]:
            raise ConfigError("objective.sampled is [k, n], for the k-th of n models: k cannot be above n.")


@dataclass(frozen=True)
class Optim:
    lr: Positive = 0.002
    weight_decay: Amount = 0.01
    decoupled_wd: Flag = True
    betas: Annotated[tuple[float, float], _pair(BETA, BETA)] = (0.95, 0.95)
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
    min_ratio: Annotated[float, _number("from 0 to 1", lambda value: 0 <= value <= 1)] = 0.0
    lr_changes: Annotated[tuple[tuple[int, float], ...], list_of(_pair(WHOLE, POSITIVE))] = ()

    def __post_init__(self) -> None:
        if not self.warmup_steps <= self.decay_start <= self.steps:
            raise ConfigError(
                f"The schedule needs warmup_steps <= decay_start <= steps, but has {self.warmup_steps}, "
                f"{self.decay_start} and {self.steps}: set all three, or use --steps, which scales them."
            )

    def factor(self, step: int) -> float:
        """What multiplies every learning rate at `step`, which counts from 1."""
        return self.level(step) * self._shape(step - 1)

    def level(self, step: int) -> float:
        """The multiplier of the last of `lr_changes` that came before `step`."""
        return max(self._changes_before(step), default=(0, 1.0))[1]

    def _changes_before(self, step: int) -> set[tuple[int, float]]:
        return {change for change in self.lr_changes if change[0] < step}

    def _shape(self, done: int) -> float:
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
        alike = replace(self, lr_changes=()) == replace(other, lr_changes=())
        same_shape = alike or (before_decay and self.warmup_steps == other.warmup_steps)
        return same_shape and self._changes_before(upto) == other._changes_before(upto)


@dataclass(frozen=True)
class System:
    """How a recipe is carried out. These may change when a run resumes."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    micro_batch: Count | None = None
    activation_checkpointing: Flag = False
    compile: Flag = False
    sharding: Literal["full", "hybrid"] = "full"
    peak_tflops: Positive | None = None
    checkpoint_every: Count = 250
    keep_steps: Annotated[tuple[int, ...], list_of(COUNT)] = ()
    keep_every: Count | None = None
    valid_every: Count = 250
    tensorboard: Flag = True

    def keeps(self, step: int) -> bool:
        """Whether this step's checkpoint is to be saved, and never pruned."""
        return step in self.keep_steps or bool(self.keep_every and step % self.keep_every == 0)


@dataclass(frozen=True)
class Config:
    seed: Annotated[int, SEED] = 0
    model: Annotated[dict[str, Any], TABLE] = field(default_factory=dict)  # the keys of model.json
    data: Data = Data()
    objective: Objective = Objective()
    optim: Optim = Optim()
    schedule: Schedule = Schedule()
    system: System = System()
