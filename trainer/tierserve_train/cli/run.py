"""Train a model and leave it ready to serve. Run again, it resumes."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tierserve.errors import TierserveError
from tierserve_train.cli.data_options import inputs
from tierserve_train.cli.options import TOKENIZER_HELP
from tierserve_train.cli.training import add_steering, add_training, check_new_out, recipe_changes, run_job

if TYPE_CHECKING:
    from tierserve_train.recipes import Table
    from tierserve_train.runs.job import Job


def add_arguments(command: ArgumentParser) -> None:
    add_training(command)
    command.add_argument("--preset", help="a named recipe (default: shell-demo)")
    command.add_argument("--config", type=Path, metavar="FILE", help="a TOML recipe, applied on top of the preset")
    command.add_argument("--tokenizer", help=f"{TOKENIZER_HELP} (default: the model's, or a new one)")
    start = command.add_mutually_exclusive_group()
    start.add_argument("--init-from", metavar="MODEL", help="fine-tune this model")
    start.add_argument(
        "--branch-from", type=Path, metavar="CHECKPOINT", help="carry on from another run's checkpoint, with its recipe"
    )
    add_steering(command)


def run(args: Namespace) -> None:
    name, changes = recipe_changes(args, args.config)
    build = _branch if args.branch_from else _fine_tuning if args.init_from else _pretraining
    run_job(build(args, args.preset or name, changes), args)


def _pretraining(args: Namespace, name: str | None, changes: "Table") -> "Job":
    from tierserve_train.presets import DEFAULT, preset
    from tierserve_train.recipes import build_config
    from tierserve_train.runs.job import Job
    from tierserve_train.runs.model_loader import open_tokenizer

    return Job(build_config(preset(name or DEFAULT), changes, args.steps), inputs(args), open_tokenizer(args.tokenizer))


def _fine_tuning(args: Namespace, name: str | None, changes: "Table") -> "Job":
    from tierserve.model.config import parse_spec, spec_json
    from tierserve_train import growth
    from tierserve_train.presets import FINE_TUNE, preset
    from tierserve_train.recipes import build_config
    from tierserve_train.runs.folder import trained_model_keys
    from tierserve_train.runs.job import Job
    from tierserve_train.runs.lineage import Origin
    from tierserve_train.runs.model_loader import open_trained

    check_new_out(args.init_from, args.out)
    model, _ = open_trained(args.init_from, args.tokenizer)
    spec, begun = replace(model.spec, tier_losses={}), args.out and trained_model_keys(args.out)
    if begun and "rope_rounding" not in begun:  # it began before the released MatFormer's angles were rounded
        spec = replace(spec, rope_rounding="none")
    own = {"model": spec_json(spec)}
    config = build_config((preset(name) if name else FINE_TUNE) | own, changes, args.steps)
    start = growth.fine_tuning_start(model, parse_spec(config.model))
    return Job(config, inputs(args), model.vocabulary, start, origin=Origin.of("fine-tuned", model))


def _branch(args: Namespace, name: str | None, changes: "Table") -> "Job":
    from tierserve_train.progress import say
    from tierserve_train.runs.branching import branch
    from tierserve_train.runs.model_loader import open_trained

    if name or "model" in changes:
        raise TierserveError(
            "A branch takes its model and recipe from the checkpoint: leave out the preset and [model]."
        )
    if not args.branch_from.is_dir():
        raise TierserveError(
            f"There is no folder {args.branch_from}: give --branch-from a RUN/checkpoints/step-N, "
            "or use --init-from for a model."
        )
    model, parent = open_trained(str(args.branch_from), args.tokenizer)
    if parent is None:
        raise TierserveError(f"{args.branch_from} has no checkpoint to branch from: use --init-from for a model.")
    if args.out and args.out.resolve() == parent.folder.resolve().parents[1]:
        raise TierserveError("A branch is a run of its own: choose another --out.")
    if parent.lineage and parent.lineage[-1].teacher and not args.teacher:
        say(f"The run had the teacher {parent.lineage[-1].teacher}. Its branch has none, unless you add --teacher.")
    return branch(model, parent, inputs(args), changes, args.steps)
