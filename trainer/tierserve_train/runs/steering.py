"""Changes to a run under way. Each becomes a part of its schedule, so repeating the command changes nothing more."""

from dataclasses import dataclass, replace

from tierserve_train.config import ConfigError, Schedule


@dataclass(frozen=True)
class Steering:
    lr: float | None = None  # the new base learning rate
    cooldown: int | None = None  # the length of a decay that begins now

    def apply(self, schedule: Schedule, done: int, base_lr: float) -> Schedule:
        """The schedule from here on, for a run that has taken `done` steps."""
        if self.cooldown:
            schedule = _with_cooldown(schedule, done, self.cooldown)
        if self.lr and (level := self.lr / base_lr) != schedule.level(done + 1):
            if done >= schedule.steps:
                raise ConfigError("This run has finished: add more --steps to extend it at another --lr.")
            changes = dict(schedule.lr_changes) | {done: level}
            schedule = replace(schedule, lr_changes=tuple(sorted(changes.items())))
        return schedule


def _with_cooldown(schedule: Schedule, done: int, steps: int) -> Schedule:
    if done > schedule.decay_start:
        if steps == schedule.steps - schedule.decay_start:
            return schedule
        raise ConfigError(
            f"This run's decay began at step {schedule.decay_start}: for another, use --branch-from with its "
            f"checkpoints/step-{schedule.decay_start}."
        )
    if done < max(1, schedule.warmup_steps):
        raise ConfigError(
            f"--cooldown needs a checkpoint from after the warmup, and this run is at step {done}: leave it out."
        )
    return replace(schedule, decay_start=done, steps=done + steps)
