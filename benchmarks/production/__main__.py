"""Runs the production trials, and fails if one misses a target."""

import argparse
import json
import resource
import shlex
import sys
from pathlib import Path

from benchmarks.figures import table
from benchmarks.harness import machine
from benchmarks.production import mixed_restart, overload, restart, soak, streams
from benchmarks.production.trial import Options

TRIALS = {"soak": soak, "overload": overload, "streams": streams, "restart": restart, "mixed-restart": mixed_restart}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.production", description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--model", nargs="+", help="several make a ladder; by default, each trial has its own")
    parser.add_argument("--flags", type=shlex.split, default=[], help='for the servers: --flags="--dtype int8"')
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each trial's count or duration")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    args = parser.parse_args()

    # A socket for each open request.
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    results = {}
    for name in args.trials:
        trial = TRIALS[name]
        results[name] = trial.run(Options(args.model or trial.MODELS, args.flags, args.scale))
        print(f"\n{name}: {str(trial.__doc__).splitlines()[0]}\n\n{table(results[name])}", flush=True)
    if args.out:
        trials = {name: [figure._asdict() for figure in figures] for name, figures in results.items()}
        args.out.write_text(json.dumps({"command": sys.argv[1:], "machine": machine(), "trials": trials}, indent=2))
    return any(figure.met is False for figures in results.values() for figure in figures)


if __name__ == "__main__":
    sys.exit(main())
