"""Draw the loss curves of runs, finished or not."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tierserve.errors import TierserveError


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("runs", nargs="+", type=Path, metavar="DIR")
    command.add_argument("--out", type=Path, default=Path("curves.png"), metavar="FILE")


def run(args: Namespace) -> None:
    from tierserve_train.plots import plot_curves
    from tierserve_train.runs.monitor import read_metrics

    runs = {str(folder): read_metrics(folder) for folder in args.runs}
    for folder, records in runs.items():
        if not records:
            raise TierserveError(f"{folder} has no metrics.jsonl with a step in it: give the --out of a run.")
    plot_curves(runs, args.out)
    print(f"Wrote {args.out}.")
