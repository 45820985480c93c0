"""Score every tier, and their ensembles."""

import json
import tempfile
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from tierserve_train.cli.data_options import add_data, corpus_to_score
from tierserve_train.cli.options import DEVICES, MODEL_HELP, OTHER_TOKENIZER_HELP, count

if TYPE_CHECKING:
    from tierserve.model.model import Model
    from tierserve_train.scoring import Scores


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP} (default: the bundled supernet)")
    add_data(command, required=True)
    add_scoring(command)
    command.add_argument("--json", action="store_true", help="print JSON")


def add_scoring(command: ArgumentParser) -> None:
    command.add_argument("--tokenizer", help=OTHER_TOKENIZER_HELP)
    command.add_argument(
        "--seq-len", type=count, help="the length of a scored window (default: a supernet's context, or 2048)"
    )
    command.add_argument("--max-tokens", type=count, help="score only about this many")
    command.add_argument("--device", choices=DEVICES, default="auto")


def run(args: Namespace) -> None:
    from tierserve_train.runs.model_loader import open_trained

    scores = score_files(open_trained(args.model, args.tokenizer)[0], args.data, args)
    print(json.dumps(asdict(scores), indent=2) if args.json else f"{scores}\n\nOver {scores.tokens:,} tokens.")


def score_files(model: "Model", paths: list[Path], args: Namespace) -> "Scores":
    from tierserve_train.config import System
    from tierserve_train.learning.world import World
    from tierserve_train.scoring import score

    world = World.alone(System(device=args.device, precision="float32"))
    with tempfile.TemporaryDirectory() as scratch:
        return score(model, corpus_to_score(args, paths, model, Path(scratch)), world, args.seq_len, args.max_tokens)
