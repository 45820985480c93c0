"""What `run`, `grow` and `sweep` share."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tierserve.errors import TierserveError
from tierserve_train.cli.data_options import add_inputs
from tierserve_train.cli.options import DEVICES, count, positive

if TYPE_CHECKING:
    from tierserve.model.model import Model
    from tierserve_train.recipes import Table
    from tierserve_train.runs.job import Job


def add_training(command: ArgumentParser) -> None:
    add_inputs(command)
    command.add_argument("--out", type=Path, metavar="DIR")
    command.add_argument("--steps", type=count, help="the schedule scales with it; more than before extends a run")
    command.add_argument("--teacher", metavar="MODEL", help="distil this model, of any architecture, into every tier")
    command.add_argument("--seed", type=int)
    command.add_argument("--device", choices=DEVICES)
    command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as optim.lr=0.004")
    command.add_argument("--keep", nargs="+", type=count, metavar="STEP", help="save these checkpoints for good")


def add_steering(command: ArgumentParser) -> None:
    command.add_argument("--lr", type=positive, help="the base learning rate, from the step that this resumes at")
    command.add_argument(
        "--cooldown", type=count, metavar="STEPS", help="begin the decay now, and end after so many steps"
    )
    command.add_argument("--dry-run", action="store_true", help="print sizes, memory and the expected time, and stop")


def recipe_changes(args: Namespace, file: Path | None) -> tuple[str | None, "Table"]:
    """The preset that the TOML file names, and what the file and then the flags change in it."""
    from tierserve_train.recipes import merge, nested, read_setting, read_toml

    recipe = read_toml(file) if file else {}
    flags = {"seed": args.seed, "system.device": args.device, "data.text_field": args.text_field}
    flags["system.keep_steps"] = args.keep
    given = [nested(key, value) for key, value in flags.items() if value is not None]
    return recipe.pop("preset", None), merge(recipe, *map(read_setting, args.set), *given)


def require_data_and_out(args: Namespace) -> None:
    if not (args.data and args.out):
        raise TierserveError("Give --data FILE... to train on, and --out DIR to train in.")


def check_new_out(model: str, out: Path | None) -> None:
    if out and out.resolve() == Path(model).resolve():
        raise TierserveError(f"{out} holds the model to start from, which is never overwritten: choose another --out.")


def with_teacher(job: "Job", teacher: "Model | None") -> "Job":
    """A job takes its teacher's tokenizer and chat template where it has none of its own."""
    from tierserve_train.data.tokenizer import role_template

    if teacher is None:
        return job
    vocabulary = job.vocabulary or (None if job.inputs.prepared_vocabulary() else teacher.vocabulary)
    reading = replace(job.inputs.reading, teacher_template=role_template(teacher.vocabulary))
    return replace(job, teacher=teacher, vocabulary=vocabulary, inputs=replace(job.inputs, reading=reading))


def open_teacher(args: Namespace) -> "Model | None":
    from tierserve_train.runs.model_loader import open_trained

    return open_trained(args.teacher)[0] if args.teacher else None


def run_job(job: "Job", args: Namespace) -> None:
    from tierserve.model.tensor_shapes import tier_parameters
    from tierserve_train.estimate import dry_run
    from tierserve_train.learning.world import join_world
    from tierserve_train.progress import table
    from tierserve_train.runs.steering import Steering
    from tierserve_train.runs.train import train

    job = replace(with_teacher(job, open_teacher(args)), steering=Steering(args.lr, args.cooldown))
    with join_world(job.config.system) as world:
        if args.dry_run:
            report = dry_run(job.spec(job.inputs.prepared_vocabulary()), job.config, world, job.teacher)
        else:
            require_data_and_out(args)
            spec = train(job, args.out, world)
            rows = [(tier.name, f"{tier_parameters(spec, tier):,}", tier.loss) for tier in spec.tiers]
            report = f"{table(('tier', 'parameters', 'validation loss'), rows)}\n\nServe it: tierserve serve {args.out}"
            if job.origin.kind == "grown" and (spec.tiers[-1].loss or 0) > (spec.tiers[-2].loss or 0):
                report += "\nThe new tier, which is the default, is worse than the one below it: give it more data."
        if world.rank == 0:
            print(report)
