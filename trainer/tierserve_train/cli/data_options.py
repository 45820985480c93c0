"""The flags that name data."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from tierserve_train.cli.options import count, positive

if TYPE_CHECKING:
    from tierserve.model.model import Model
    from tierserve_train.data.corpus import Corpus
    from tierserve_train.data.inputs import Inputs
    from tierserve_train.data.preparing import ReadOptions

DATA_HELP = "text or conversations: files, folders, patterns, prepared folders or Hugging Face data sets"


def add_data(
    command: ArgumentParser, flag: str = "--data", summary: str = DATA_HELP, *, required: bool = False
) -> None:
    command.add_argument(flag, nargs="+", type=Path, default=[], required=required, metavar="FILE", help=summary)
    command.add_argument("--text-field", metavar="NAME", help="the key or column to read (default: text or messages)")
    command.add_argument(
        "--chat-template", type=_template, metavar="FILE", help="a Jinja template, in place of the model's own"
    )
    command.add_argument("--skip-unanswered", action="store_true", help="leave out conversations with no answer")
    command.add_argument("--workers", type=count, help="processes that tokenize (default: one for each core)")


def add_inputs(command: ArgumentParser) -> None:
    add_data(command)
    command.add_argument("--valid", nargs="+", type=Path, default=[], metavar="FILE", help="default: the data's end")
    command.add_argument(
        "--weights", nargs="+", type=positive, default=[], metavar="W", help="each --data entry's share of the batches"
    )
    command.add_argument("--no-packing", action="store_true", help="give each conversation a sequence of its own")


def reading(args: Namespace) -> "ReadOptions":
    from tierserve_train.data.preparing import ReadOptions

    return ReadOptions(args.text_field, args.chat_template, args.skip_unanswered, args.workers)


def inputs(args: Namespace) -> "Inputs":
    from tierserve_train.data.inputs import Inputs

    return Inputs(args.data, args.valid, args.weights, reading(args), packing=not args.no_packing)


def corpus_to_score(args: Namespace, paths: list[Path], model: "Model", scratch: Path) -> "Corpus":
    from tierserve_train.data.inputs import scoring_corpus

    return scoring_corpus(paths, scratch / "corpus", model.vocabulary, model.spec, reading(args))


def _template(name: str) -> str:
    try:
        source = Path(name).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ArgumentTypeError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
    if not source.strip():
        raise ArgumentTypeError(f"{name} is empty")
    return source
