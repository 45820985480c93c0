"""What `run`, `grow` and `sweep` share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from tierserve.errors import TierserveError
from tierserve_train.cli.data_options import add_inputs
from tierserve_train.cli.options import count

if TYPE_CHECKING:
    from tierserve_train.recipes import Table
    from tierserve_train.runs.job import Job


def add_training(command: ArgumentParser) -> None:
    add_inputs(command)
    command.add_argument("--out", type=Path, metavar="DIR")
    command.add_argument("--steps", type=count, help="the schedule scales with it; more than before extends a run")
    command.add_argument("--seed", type=int)
    command.add_argument("--device", choices=["auto", "cpu", "cuda"])
    command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as optim.lr=0.004")


def recipe_changes(args: Namespace, file: Path | None) -> tuple[str | None, "Table"]:
    """The preset that the TOML file names, and what the file and then the flags change in it."""
    from tierserve_train.recipes import merge, nested, read_setting, read_toml

    recipe = read_toml(file) if file else {}
    flags = {"seed": args.seed, "system.device": args.device, "data.text_field": args.text_field}
    given = [nested(key, value) for key, value in flags.items() if value is not None]
    return recipe.pop("preset", None), merge(recipe, *map(read_setting, args.set), *given)


def require_data_and_out(args: Namespace) -> None:
    if not (args.data and args.out):
        raise TierserveError("Give --data FILE... to train on, and --out DIR to train in.")


def carry_out(job: "Job", args: Namespace) -> None:
    from tierserve.model.layout import tier_parameters
    from tierserve_train.estimate import dry_run
    from tierserve_train.learning.world import join_world
    from tierserve_train.progress import table
    from tierserve_train.runs.train import train

    with join_world(job.config.system) as world:
        if args.dry_run:
            report = dry_run(job.spec(job.inputs.prepared_vocabulary()), job.config, world)
        else:
            require_data_and_out(args)
            spec = train(job, args.out, world)
            rows = [(tier.name, f"{tier_parameters(spec, tier):,}", tier.loss) for tier in spec.tiers]
            report = f"{table(('tier', 'parameters', 'validation loss'), rows)}\n\nServe it: tierserve serve {args.out}"
        if world.rank == 0:
            print(report)
