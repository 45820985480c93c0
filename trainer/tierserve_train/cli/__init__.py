"""The `tierserve-train` command line. A command imports nothing heavy until its arguments have been read."""

import argparse
import sys
from collections.abc import Sequence

from tierserve.errors import TierserveError
from tierserve_train.cli import evaluate, export, grow, plot, prepare, presets, run, sweep, tasks

COMMANDS = {
    "run": run,
    "grow": grow,
    "prepare": prepare,
    "eval": evaluate,
    "tasks": tasks,
    "export": export,
    "sweep": sweep,
    "plot": plot,
    "presets": presets,
}


def main(argv: Sequence[str] | None = None) -> None:
    args = parser().parse_args(argv)
    try:
        COMMANDS[args.command].run(args)
    except TierserveError as error:
        print(f"tierserve-train: {error}", file=sys.stderr)
        sys.exit(128 + error.signal_number if hasattr(error, "signal_number") else 1)
    except OSError as error:
        sys.exit(f"tierserve-train: {error.filename or 'Cannot write'}: {error.strerror or error}.")
    except KeyboardInterrupt:
        sys.exit(130)


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="tierserve-train", description="Trains elastic language models that tierserve serves."
    )
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return root
