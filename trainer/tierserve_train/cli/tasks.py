"""Run the paper's 13 tasks on every tier, through lm-evaluation-harness."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from tierserve.errors import TierserveError
from tierserve_train.cli.options import DEVICES, MODEL_HELP, OTHER_TOKENIZER_HELP, count
from tierserve_train.tasks.results import PAPER_SHOTS, PAPER_TASKS


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP} (default: the bundled supernet)")
    command.add_argument(
        "--tasks", nargs="+", default=PAPER_TASKS, metavar="NAME", help=f"(default: {' '.join(PAPER_TASKS)})"
    )
    command.add_argument("--shots", type=shots, default=PAPER_SHOTS, help="examples in a prompt (default: %(default)s)")
    command.add_argument("--limit", type=count, help="take only the first so many items of each task")
    command.add_argument(
        "--include-path",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="task files of your own, which replace the harness's of the same name",
    )
    command.add_argument("--tokenizer", help=OTHER_TOKENIZER_HELP)
    command.add_argument("--device", choices=DEVICES, default="auto")
    command.add_argument("--json", action="store_true", help="print JSON")


def shots(text: str) -> int:
    return 0 if text == "0" else count(text)


def run(args: Namespace) -> None:
    if missing := [folder for folder in args.include_path if not folder.is_dir()]:
        raise TierserveError(f"There is no folder {missing[0]}: give --include-path a folder of task files.")
    if not find_spec("lm_eval"):
        raise TierserveError("This needs lm-evaluation-harness: install tierserve with its `tasks` extra.")
    from tierserve_train.config import System
    from tierserve_train.learning.world import World
    from tierserve_train.runs.model_loader import open_trained
    from tierserve_train.tasks.harness import run_tasks

    world = World.alone(System(device=args.device, precision="float32"))
    model = open_trained(args.model, args.tokenizer)[0]
    names = [name for given in args.tasks for name in given.split(",")]  # the harness's own flag takes commas
    with redirect_stdout(sys.stderr):
        results = run_tasks(model, world, names, args.shots, args.limit, args.include_path)
    print(json.dumps(asdict(results) | {"means": results.means}, indent=2) if args.json else results)
