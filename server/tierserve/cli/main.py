"""The `tierserve` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from tierserve import __version__
from tierserve.cli import bench, compare, extract, generate, inspect, serve
from tierserve.errors import TierserveError

COMMANDS = {
    "serve": serve,
    "generate": generate,
    "inspect": inspect,
    "compare": compare,
    "extract": extract,
    "bench": bench,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tierserve",
        description="An inference server for elastic language models. To begin, run: tierserve serve",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tierserve {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    if "run" not in args:
        parser.print_help()
        return 2
    try:
        return args.run(args) or 0
    except TierserveError as error:
        print(f"tierserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the output went to a reader such as `head`, which has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
