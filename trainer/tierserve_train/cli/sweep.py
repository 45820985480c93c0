"""Train every point of a grid, and compare them."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tierserve_train.cli.data_options import inputs
from tierserve_train.cli.options import TOKENIZER_HELP, count
from tierserve_train.cli.training import add_training, open_teacher, recipe_changes, require_data_and_out, with_teacher


def add_arguments(command: ArgumentParser) -> None:
    add_training(command)
    command.add_argument("--preset", nargs="+", default=[], help="the recipes to sweep (default: shell-demo)")
    command.add_argument("--config", nargs="+", default=[], type=Path, metavar="FILE", help="more recipes, in TOML")
    command.add_argument("--grid", action="append", default=[], metavar="KEY=A,B", help="an axis; may be repeated")
    command.add_argument("--tokenizer", help=f"{TOKENIZER_HELP} (default: train one)")
    command.add_argument("--jobs", type=count, help="how many runs to train at once (default: one on each GPU)")


def run(args: Namespace) -> None:
    from tierserve_train.presets import DEFAULT, preset
    from tierserve_train.recipes import build_config, merge
    from tierserve_train.runs.job import Job
    from tierserve_train.runs.model_loader import open_tokenizer
    from tierserve_train.sweep import Point, grid, summary, sweep

    require_data_and_out(args)
    recipes = [(name, name, recipe_changes(args, None)[1]) for name in args.preset or [DEFAULT] * (not args.config)]
    recipes += [(path.stem, *recipe_changes(args, path)) for path in args.config]
    vocabulary, teacher, jobs = open_tokenizer(args.tokenizer), open_teacher(args), []
    for label, name, changes in recipes:
        for settings, point in grid(args.grid):
            config = build_config(preset(name or DEFAULT), merge(changes, point), args.steps)
            jobs.append((Point(label, settings), with_teacher(Job(config, inputs(args), vocabulary), teacher)))
    print(summary(sweep(jobs, args.out, args.jobs)))
