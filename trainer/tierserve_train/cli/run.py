"""Train a model and leave it ready to serve. Run again, it resumes."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from tierserve_train.cli.data_options import inputs
from tierserve_train.cli.options import TOKENIZER_HELP
from tierserve_train.cli.training import add_training, carry_out, recipe_changes


def add_arguments(command: ArgumentParser) -> None:
    add_training(command)
    command.add_argument("--preset", help="a named recipe (default: shell-demo)")
    command.add_argument("--config", type=Path, metavar="FILE", help="a TOML recipe, applied on top of the preset")
    command.add_argument("--tokenizer", help=f"{TOKENIZER_HELP} (default: train one)")
    command.add_argument("--init-from", metavar="MODEL", help="fine-tune this model")
    command.add_argument("--dry-run", action="store_true", help="print sizes, memory and the expected time, and stop")


def run(args: Namespace) -> None:
    from tierserve.model.config import parse_spec, spec_json
    from tierserve.model.source import open_vocabulary
    from tierserve_train import growth
    from tierserve_train.presets import DEFAULT, FINE_TUNE, preset
    from tierserve_train.recipes import build_config
    from tierserve_train.runs.folder import trained_model_keys
    from tierserve_train.runs.job import Job
    from tierserve_train.runs.trained import open_trained

    name, changes = recipe_changes(args, args.config)
    name = args.preset or name
    if not args.init_from:
        config = build_config(preset(name or DEFAULT), changes, args.steps)
        carry_out(Job(config, inputs(args), open_vocabulary(args.tokenizer) if args.tokenizer else None), args)
        return
    model, _ = open_trained(args.init_from, args.tokenizer)
    spec, begun = replace(model.spec, tier_losses={}), args.out and trained_model_keys(args.out)
    if begun and "rope_rounding" not in begun:  # it began before the released MatFormer's angles were rounded
        spec = replace(spec, rope_rounding="none")
    own = {"model": spec_json(spec)}
    config = build_config((preset(name) if name else FINE_TUNE) | own, changes, args.steps)
    start = growth.fine_tuning(model, parse_spec(config.model))
    carry_out(Job(config, inputs(args), model.vocabulary, start), args)
