"""The training loop, from a job to a folder that is ready to serve."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from tierserve.errors import TierserveError
from tierserve.model.export import write_model
from tierserve.model.spec import Spec
from tierserve_train import files
from tierserve_train.config import ConfigError, Schedule
from tierserve_train.data.batches import Batches
from tierserve_train.learning.learner import Batch, Learner
from tierserve_train.learning.memory import fitting_sequences
from tierserve_train.learning.selection import select
from tierserve_train.learning.world import World
from tierserve_train.plots import plot_curves
from tierserve_train.progress import say
from tierserve_train.runs import checkpoints
from tierserve_train.runs.checkpoints import Checkpoint
from tierserve_train.runs.folder import claim
from tierserve_train.runs.job import Job
from tierserve_train.runs.monitor import Monitor, read_metrics


class Stopped(TierserveError):
    """A signal ended the run, after a checkpoint."""

    def __init__(self, message: str, signal_number: int = signal.SIGTERM) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def train(job: Job, out: Path, world: World, *, quiet: bool = False) -> Spec:
    """Starts, resumes or extends the run in `out`. Returns its spec, which holds the validation losses."""
    job.spec()  # a bad recipe is refused before anything is written
    if job.config.data.batch_size % world.size:
        raise ConfigError(f"data.batch_size must be a multiple of the number of ranks, which is {world.size}.")
    with ExitStack() as stack:

        def set_up() -> Schedule:
            identity = job.identity()
            out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(files.locked(out))
            schedule = claim(out, identity, job.config.schedule)
            job.corpora(out / "data")
            return schedule

        config = replace(job.config, schedule=world.once(set_up))
        checkpoint = checkpoints.latest(out, config.schedule)
        if checkpoint is None or checkpoint.step < config.schedule.steps:
            checkpoint = _Run(replace(job, config=config), out, world, quiet).resume(checkpoint)
        world.once(lambda: _deliver(checkpoint, out))
    return checkpoint.spec


def _deliver(checkpoint: Checkpoint, out: Path) -> None:
    write_model(checkpoint.model(), out, torch.float32)
    if find_spec("matplotlib"):
        plot_curves({out.name: read_metrics(out)}, out / "curves.png")


class _Run:
    def __init__(self, job: Job, out: Path, world: World, quiet: bool) -> None:
        self.config, self.out, self.world, self.talks = job.config, out, world, world.rank == 0 and not quiet
        self.train, self.valid = (
            Batches(corpus, job.seq_len, job.config.data.batch_size, job.config.seed, world.rank, world.size)
            for corpus in job.corpora(out / "data")
        )
        self.vocabulary = self.train.corpus.vocabulary
        spec = job.spec(self.vocabulary)
        self.learner = Learner(spec, job.config, world, job.start, fitting_sequences(spec, job.config, world))

    def resume(self, checkpoint: Checkpoint | None) -> Checkpoint:
        config, learner, done = self.config, self.learner, checkpoint.step if checkpoint else 0
        if checkpoint:
            checkpoint.restore(learner)
        else:
            learner.initialise()
        if self.talks:
            say(self._plan(done))
        with ExitStack() as stack:
            signals = stack.enter_context(_caught_signals())
            monitor = None
            if self.world.rank == 0:
                step_tokens = self.train.batch_size * self.train.seq_len
                monitor = stack.enter_context(Monitor(self.out, config, done, step_tokens, show_bar=self.talks))
            for step in range(done + 1, config.schedule.steps + 1):
                if sizes := select(learner.spec, config.objective, config.seed, step):
                    report = learner.step(step, self._batch(step), sizes)
                    if monitor:
                        monitor.trained(report)
                # A signal may reach the ranks at different steps, or only one of them.
                stopping = step < config.schedule.steps and bool(self.world.total(torch.tensor(len(signals))))
                milestone = step in (config.schedule.decay_start, config.schedule.steps)
                saving = milestone or step % config.system.checkpoint_every == 0
                losses = {}
                if (saving or step % config.system.valid_every == 0) and not stopping:
                    losses = learner.validate(self.valid.in_order(config.data.valid_tokens))
                    if monitor:
                        monitor.validated(step, losses)
                if saving or stopping:
                    checkpoint = checkpoints.save(self.out, step, learner, self.vocabulary, losses)
                if stopping:
                    raise Stopped(f"Stopped and saved at step {step}: run the same command to resume.", *signals[:1])
        assert checkpoint is not None
        return checkpoint

    def _batch(self, step: int) -> Batch:
        """Until the decay, sequences may be cut into shorter ones: the same tokens, for less attention."""
        inputs, targets = self.train.for_step(step)
        early = self.config.data.early_seq_len if step <= self.config.schedule.decay_start else None
        length = min(self.train.seq_len, early or self.train.seq_len)
        return inputs.view(-1, length), targets.view(-1, length)

    def _plan(self, done: int) -> str:
        steps, batches, world = self.config.schedule.steps, self.train, self.world
        return (
            f"{f'Resuming at step {done} of' if done else 'Training for'} {steps:,} steps of "
            f"{batches.batch_size * batches.seq_len:,} tokens, {steps * batches.batch_size / batches.windows:.2f} "
            f"passes over the data, on {world.size} x {world.device.type} in {str(world.dtype).split('.')[1]}."
        )


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Turns SIGTERM and Ctrl-C into entries of a list, so that the loop can stop between steps."""
    caught: list[int] = []
    numbers = (signal.SIGTERM, signal.SIGINT)
    previous = [signal.signal(number, lambda number, _: caught.append(number)) for number in numbers]
    try:
        yield caught
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)
