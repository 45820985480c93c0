"""The training loop, from a job to a folder that is ready to serve."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from tierserve.errors import ModelError, TierserveError
from tierserve.model.formats.export import write_model
from tierserve.model.formats.files import SPEC_FILE
from tierserve.model.model import Model
from tierserve.model.spec import Spec
from tierserve_train import files
from tierserve_train.config import Config, ConfigError
from tierserve_train.data.batches import Batches
from tierserve_train.data.loader import chat_parts
from tierserve_train.learning.flops import peak_flops, token_flops
from tierserve_train.learning.frozen import FrozenModel
from tierserve_train.learning.learner import Batch, Learner
from tierserve_train.learning.memory import fitting_sequences, measure_needs
from tierserve_train.learning.selection import select
from tierserve_train.learning.world import World
from tierserve_train.plots import plot_curves
from tierserve_train.progress import say
from tierserve_train.runs import checkpoints
from tierserve_train.runs.checkpoints import Checkpoint
from tierserve_train.runs.folder import check_no_foreign_files, claim
from tierserve_train.runs.job import Job
from tierserve_train.runs.model_loader import open_served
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

        def set_up() -> tuple[Config, Checkpoint | None]:
            identity = job.identity()
            out.mkdir(parents=True, exist_ok=True)
            check_no_foreign_files(out)
            stack.enter_context(files.locked(out))
            claimed = claim(out, job, identity)
            if job.parent:  # this run's command will need it again, to resume
                with suppress(OSError):  # the parent's folder may be read-only
                    job.parent.keep()
            job.corpora(out / "data")
            return claimed

        config, checkpoint = world.once(set_up)
        if checkpoint is None or checkpoint.step < config.schedule.steps:
            checkpoint = _Run(replace(job, config=config), out, world, quiet).resume(checkpoint)
        world.once(lambda: _write_final_model(checkpoint, out))
    return checkpoint.spec


def _write_final_model(checkpoint: Checkpoint, out: Path) -> None:
    model = checkpoint.model()
    if (out / SPEC_FILE).exists():
        _set_aside_model(out, model)
    write_model(model, out, torch.float32)
    if find_spec("matplotlib"):
        plot_curves({out.name: read_metrics(out)}, out / "curves.png")


def _set_aside_model(out: Path, model: Model) -> None:
    """Sets aside the finished model that `model` is about to replace."""
    try:
        old = open_served(str(out.resolve()))
    except ModelError:  # a damaged model is simply written again from the checkpoint
        return
    if not all(torch.equal(tensor, model.weights[name]) for name, tensor in old.weights.items()):
        folder = checkpoints.free_path(out / checkpoints.EARLIER / "model")
        with files.new_folder(folder) as scratch:
            write_model(old, scratch)
        say(f"The model that this run had finished before is now {folder}.")


class _Run:
    def __init__(self, job: Job, out: Path, world: World, quiet: bool) -> None:
        self.config, self.out, self.world, self.verbose = job.config, out, world, world.rank == 0 and not quiet
        self.train, self.valid = (
            Batches(corpus, job.seq_len, job.config.data.batch_size, job.config.seed, world.rank, world.size)
            for corpus in job.corpora(out / "data")
        )
        self.vocabulary = self.train.corpus.vocabulary
        spec = job.spec(self.vocabulary)
        teacher = FrozenModel(job.teacher, world.device, world.dtype).loaded().top_head if job.teacher else None
        most = fitting_sequences(
            job.config, world, partial(measure_needs, spec, job.config, world, has_teacher=bool(teacher))
        )
        self.learner, self.job = Learner(spec, job.config, world, job.start, most, teacher), job

    def resume(self, checkpoint: Checkpoint | None) -> Checkpoint:
        config, learner, done = self.config, self.learner, checkpoint.step if checkpoint else 0
        if checkpoint:
            checkpoint.restore(learner)
        else:
            learner.initialise()
        if self.verbose:
            say(self._plan(done))
        with ExitStack() as stack:
            signals = stack.enter_context(_caught_signals())
            monitor = None
            if self.world.rank == 0:
                step_tokens = self.train.batch_size * self.train.seq_len
                peak = self.world.size * peak_flops(self.world, config.system)
                monitor = stack.enter_context(Monitor(self.out, config, done, step_tokens, peak, show_bar=self.verbose))
            for step in range(done + 1, config.schedule.steps + 1):
                if sizes := select(learner.spec, config.objective, config.seed, step):
                    batch = self._batch(step)
                    report = learner.step(step, batch, sizes)
                    if monitor:
                        monitor.trained(report, token_flops(learner.spec, sizes, batch[0].shape[1]))
                # A signal may reach the ranks at different steps, or only one of them.
                stopping = step < config.schedule.steps and bool(self.world.total(torch.tensor(len(signals))))
                milestone = step in (config.schedule.decay_start, config.schedule.steps) or config.system.keeps(step)
                saving = milestone or step % config.system.checkpoint_every == 0
                losses = {}
                if (saving or step % config.system.valid_every == 0) and not stopping:
                    losses = learner.validate(self.valid.in_order(config.data.valid_tokens))
                    if monitor:
                        monitor.validated(step, losses)
                if saving or stopping:
                    checkpoint = checkpoints.save(
                        self.out, step, learner, self.vocabulary, losses, self.job.lineage(step)
                    )
                if stopping:
                    raise Stopped(f"Stopped and saved at step {step}: run the same command to resume.", *signals[:1])
        assert checkpoint is not None
        return checkpoint

    def _batch(self, step: int) -> Batch:
        """Until the decay, sequences may be cut into shorter ones: the same tokens, for less attention."""
        inputs, targets = self.train.for_step(step)
        if chat_parts(self.train.corpus):  # a cut would part an answer from its prompt
            return inputs, targets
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
