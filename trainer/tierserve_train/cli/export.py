"""Write a folder that tierserve and transformers load, with a model card, and upload it."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tierserve.errors import TierserveError
from tierserve_train.cli.data_options import add_data
from tierserve_train.cli.evaluate import add_scoring, score_files
from tierserve_train.cli.options import MODEL_HELP, count
from tierserve_train.progress import say

WRITE_FLAGS = (
    "step",
    "dtype",
    "license",
    "valid",
    "tokenizer",
    "chat_template",
)  # the flags that change what is written
VALID_FLAGS = ("text_field", "skip_unanswered", "seq_len", "max_tokens")  # those that apply only to --valid


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    command.add_argument("--out", type=Path, metavar="DIR")
    command.add_argument(
        "--step",
        type=step,
        metavar="N|last",
        help="which checkpoint of a run (default: its finished model if it has one, else the last)",
    )
    command.add_argument("--dtype", choices=["bfloat16", "float32"], help="of the weights (default: bfloat16)")
    command.add_argument("--license", help="an identifier for the model card, such as apache-2.0")
    command.add_argument(
        "--push-to-hub", metavar="OWNER/NAME", help="upload the export; without --out, MODEL is an export to upload"
    )
    command.add_argument("--public", action="store_true", help="make a new repository public (default: private)")
    add_data(command, "--valid", "score the exported weights on this (default: keep the run's losses)")
    add_scoring(command)


def step(text: str) -> int | str:
    return text if text == "last" else count(text)


def run(args: Namespace) -> None:
    from tierserve_train.publishing import upload

    if args.push_to_hub is not None:
        upload.check_name(args.push_to_hub)
    elif args.public:
        raise TierserveError("--public is for an upload: add --push-to-hub OWNER/NAME.")
    elif not args.out:
        raise TierserveError("Give --out DIR to write the export in.")
    if not args.valid and (given := _given(args, VALID_FLAGS)):
        say(f"{given[0]} was not used: it applies to the data of --valid.")
    if args.out:
        _write(args)
    elif given := _given(args, WRITE_FLAGS):
        raise TierserveError(f"Without --out an export is uploaded as it is: give --out, or leave out {given[0]}.")
    else:
        upload.check_export(Path(args.model))
    if args.push_to_hub:
        print(f"Uploaded to {upload.upload(args.out or Path(args.model), args.push_to_hub, args.public)}.")


def _given(args: Namespace, names: Sequence[str]) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name in names if getattr(args, name)]


def _write(args: Namespace) -> None:
    import torch

    from tierserve_train.data.chat_tokenizer import chat_vocabulary
    from tierserve_train.publishing.checkpoint_selection import select_weights
    from tierserve_train.publishing.folder import publish

    model, checkpoint, message = select_weights(args.model, args.step, args.tokenizer)
    print(message, flush=True)
    if args.chat_template:
        model = replace(model, vocabulary=chat_vocabulary(model.vocabulary, args.chat_template))
        args.chat_template = None  # it is now the model's own, and --valid need not hold conversations
    dtype = getattr(torch, args.dtype or "bfloat16")
    scores = None
    if args.valid:
        rounded = {name: model.weights[name].to(dtype) for name in model.weights}
        scores = score_files(replace(model, weights=rounded), args.valid, args)
    publish(model, args.out, dtype, checkpoint, scores, args.license)
    print(f"Wrote {args.out}. Add your data's origin and licence to its README.md before you make it public.")
