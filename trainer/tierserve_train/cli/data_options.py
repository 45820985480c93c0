"""The flags that name data."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tierserve.model.model import Model
    from tierserve_train.data.corpus import Corpus
    from tierserve_train.data.inputs import Inputs

DATA_HELP = "text, JSON Lines or Parquet files, tar shards, or one prepared folder"


def add_data(
    command: ArgumentParser, flag: str = "--data", summary: str = DATA_HELP, *, required: bool = False
) -> None:
    command.add_argument(flag, nargs="+", type=Path, default=[], required=required, metavar="FILE", help=summary)
    command.add_argument("--text-field", metavar="NAME", help="the key or column that holds the text (default: text)")


def add_inputs(command: ArgumentParser) -> None:
    add_data(command)
    command.add_argument("--valid", nargs="+", type=Path, default=[], metavar="FILE", help="default: the data's end")


def inputs(args: Namespace) -> "Inputs":
    from tierserve_train.data.inputs import Inputs

    return Inputs(args.data, args.valid)


def corpus_to_score(args: Namespace, paths: list[Path], model: "Model", scratch: Path) -> "Corpus":
    from tierserve_train.data.inputs import tokenized

    return tokenized(paths, scratch / "corpus", model.vocabulary, model.spec, args.text_field or "text")
