"""Append a shell as a new top tier, with every trained weight frozen."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from tierserve_train.cli.data_options import inputs
from tierserve_train.cli.options import MODEL_HELP, OTHER_TOKENIZER_HELP, count
from tierserve_train.cli.training import add_steering, add_training, check_new_out, recipe_changes, run_job


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_training(command)
    command.add_argument("--size", type=count, help="the new tier's size in base widths (default: one more shell)")
    command.add_argument("--config", type=Path, metavar="FILE", help="a TOML recipe")
    command.add_argument("--tokenizer", help=OTHER_TOKENIZER_HELP)
    add_steering(command)


def run(args: Namespace) -> None:
    from tierserve.model.config import spec_json
    from tierserve_train import growth
    from tierserve_train.config import ConfigError
    from tierserve_train.presets import GROW, preset
    from tierserve_train.recipes import build_config, merge
    from tierserve_train.runs import checkpoints
    from tierserve_train.runs.job import Job
    from tierserve_train.runs.lineage import Origin
    from tierserve_train.runs.model_loader import open_trained

    name, changes = recipe_changes(args, args.config)
    if "model" in changes:
        raise ConfigError("`grow` takes its model from MODEL and --size: leave the recipe's [model] out.")
    check_new_out(args.model, args.out)
    model, _ = open_trained(args.model, args.tokenizer)
    spec = growth.grown_spec(model.spec, args.size)
    begun = next(reversed(checkpoints.saved(args.out)), None) if args.out else None
    began_at_random = begun is not None and growth.began_at_random(begun.spec, begun.frozen or {})
    if begun and began_at_random:
        spec = replace(spec, readout=begun.spec.readout, separate_terminal_norms=begun.spec.separate_terminal_norms)
    config = build_config(merge(preset(name) if name else {}, GROW) | {"model": spec_json(spec)}, changes, args.steps)
    if config.objective.selection != "max":
        raise ConfigError("`grow` trains the new tier alone: leave objective.selection out.")
    start = (growth.random_start if began_at_random else growth.start_as_tier_below)(model, spec)
    run_job(Job(config, inputs(args), model.vocabulary, start, origin=Origin.of("grown", model)), args)
