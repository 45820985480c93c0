"""The `tierserve-train` command line. It imports nothing heavy until the arguments have been read."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from tierserve.errors import TierserveError

Parser = argparse.ArgumentParser

DATA_HELP = "text, JSON Lines or Parquet files, tar shards, or one prepared folder"
MODEL_HELP = "a run, one of its checkpoints, a model folder or a Hugging Face id"
TOKENIZER_HELP = "a tokenizer.json, a folder with one, or a Hugging Face id"


def main(argv: Sequence[str] | None = None) -> None:
    args = parser().parse_args(argv)
    try:
        from tierserve_train import commands

        getattr(commands, args.command)(args)
    except TierserveError as error:
        print(f"tierserve-train: {error}", file=sys.stderr)
        sys.exit(128 + error.signal_number if hasattr(error, "signal_number") else 1)
    except OSError as error:
        sys.exit(f"tierserve-train: {error.filename or 'Cannot write'}: {error.strerror or error}.")
    except KeyboardInterrupt:
        sys.exit(130)


def parser() -> Parser:
    root = Parser(prog="tierserve-train", description="Trains elastic language models that tierserve serves.")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Parser:
        return commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")

    run = command("run", "train a model and leave it ready to serve; run again, it resumes")
    _add_training(run)
    run.add_argument("--preset", help="a named recipe (default: shell-demo)")
    run.add_argument("--config", type=Path, metavar="FILE", help="a TOML recipe, applied on top of the preset")
    run.add_argument("--tokenizer", help=f"{TOKENIZER_HELP} (default: train one)")
    run.add_argument("--init-from", metavar="MODEL", help="fine-tune this model")
    run.add_argument("--dry-run", action="store_true", help="print sizes, memory and the expected time, and stop")

    grow = command("grow", "append a shell as a new top tier, with every trained weight frozen")
    grow.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    _add_training(grow)
    grow.add_argument("--size", type=_count, help="the new tier's size in base widths (default: one more shell)")
    grow.add_argument("--config", type=Path, metavar="FILE", help="a TOML recipe")
    grow.add_argument("--tokenizer", help="for a model that has none")
    grow.add_argument("--dry-run", action="store_true", help="print sizes, memory and the expected time, and stop")

    prepare = command("prepare", "tokenize a corpus once, for any number of runs")
    _add_data(prepare, required=True)
    prepare.add_argument("--out", type=Path, required=True, metavar="DIR")
    prepare.add_argument("--tokenizer", help=f"{TOKENIZER_HELP} (default: train one)")
    prepare.add_argument("--vocab-size", type=_count, help="default: shell-demo's for text, and 50432 for tar shards")
    prepare.add_argument("--seq-len", type=_count, default=2048, help="the context that tar shards are packed for")

    score = command("eval", "score every tier, and their ensembles")
    score.add_argument("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP} (default: the bundled supernet)")
    _add_data(score, required=True)
    _add_scoring(score)
    score.add_argument("--json", action="store_true", help="print JSON")

    export = command("export", "write a folder fit to publish, with a model card")
    export.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    export.add_argument("--out", type=Path, required=True, metavar="DIR")
    export.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    export.add_argument("--license", help="an identifier for the model card, such as apache-2.0")
    _add_data(export, "--valid", "score the exported weights on this (default: keep the run's losses)")
    _add_scoring(export)

    sweep = command("sweep", "train every point of a grid, and compare them")
    _add_training(sweep)
    sweep.add_argument("--preset", nargs="+", default=[], help="the recipes to sweep (default: shell-demo)")
    sweep.add_argument("--config", nargs="+", default=[], type=Path, metavar="FILE", help="more recipes, in TOML")
    sweep.add_argument("--grid", action="append", default=[], metavar="KEY=A,B", help="an axis; may be repeated")
    sweep.add_argument("--tokenizer", help=f"{TOKENIZER_HELP} (default: train one)")
    sweep.add_argument("--jobs", type=_count, default=1, help="how many runs to train at once")

    plot = command("plot", "draw the loss curves of runs, finished or not")
    plot.add_argument("runs", nargs="+", type=Path, metavar="DIR")
    plot.add_argument("--out", type=Path, default=Path("curves.png"), metavar="FILE")

    command("presets", "list the named recipes")
    return root


def _add_data(command: Parser, flag: str = "--data", summary: str = DATA_HELP, *, required: bool = False) -> None:
    command.add_argument(flag, nargs="+", type=Path, default=[], required=required, metavar="FILE", help=summary)
    command.add_argument("--text-field", metavar="NAME", help="the key or column that holds the text (default: text)")


def _add_training(command: Parser) -> None:
    _add_data(command)
    command.add_argument("--valid", nargs="+", type=Path, default=[], metavar="FILE", help="default: the data's end")
    command.add_argument("--out", type=Path, metavar="DIR")
    command.add_argument("--steps", type=_count, help="the schedule scales with it; more than before extends a run")
    command.add_argument("--seed", type=int)
    command.add_argument("--device", choices=["auto", "cpu", "cuda"])
    command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as optim.lr=0.004")


def _add_scoring(command: Parser) -> None:
    command.add_argument("--tokenizer", help="for a model that has none")
    command.add_argument("--seq-len", type=_count, help="the length of a scored window (default: the model's context)")
    command.add_argument("--max-tokens", type=_count, help="score only about this many")
    command.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)
