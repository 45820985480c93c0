"""Write a folder fit to publish, with a model card."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from tierserve_train.cli.data_options import add_data
from tierserve_train.cli.evaluate import add_scoring, scored
from tierserve_train.cli.options import MODEL_HELP


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    command.add_argument("--out", type=Path, required=True, metavar="DIR")
    command.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    command.add_argument("--license", help="an identifier for the model card, such as apache-2.0")
    add_data(command, "--valid", "score the exported weights on this (default: keep the run's losses)")
    add_scoring(command)


def run(args: Namespace) -> None:
    import torch

    from tierserve_train.publishing.folder import publish
    from tierserve_train.runs.trained import open_trained

    model, checkpoint = open_trained(args.model, args.tokenizer)
    dtype = getattr(torch, args.dtype)
    scores = None
    if args.valid:
        rounded = {name: model.weights[name].to(dtype) for name in model.weights}
        scores = scored(replace(model, weights=rounded), args.valid, args)
    publish(model, args.out, dtype, checkpoint, scores, args.license)
    print(f"Wrote {args.out}. Add your data's origin and licence to its README.md before you publish it.")
