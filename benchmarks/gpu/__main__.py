"""Checks and times a GPU within ten minutes, and writes a report that is fit to attach to a bug.

It runs from a bare checkout, with only torch, triton, numpy, safetensors, tokenizers and pytest, and no network. Each
part has a process and a time of its own, so a crash or a hang costs that part alone.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu.processes import run_python
from benchmarks.gpu.report import markdown

# The most telling come first. Each has this share of the time, and whatever those before it left.
PARTS = {
    "machine": 3,
    "startup": 14,
    "speed": 10,
    "tests": 17,
    "ladder": 19,
    "int4": 13,
    "vllm": 11,
    "trainer": 4,
    "budgets": 6,
    "products": 3,
}


def run_part(part: str, args: argparse.Namespace, seconds: float, folder: Path) -> dict[str, Any]:
    """Keeps the figures that it gave before any failure."""
    (lines := folder / f"{part}.jsonl").touch()
    command = ["-m", "benchmarks.gpu.parts", part, str(lines), args.model, *["rehearse"] * args.rehearse]
    outcome = run_python(command, seconds)
    figures = dict(json.loads(line) for line in lines.read_text().splitlines())
    log = {} if outcome.passed else {"log": outcome.output}
    return {"passed": outcome.passed, "seconds": outcome.seconds, "figures": figures} | log


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--model", default="random:shell-375m-906m")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"), help="default: %(default)s, and gpu.md beside it")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    parser.add_argument("--minutes", type=float, default=9.5, help="default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU: tiny shapes, in Triton's interpreter")
    args = parser.parse_args()

    shares = {part: share for part, share in PARTS.items() if part in args.parts}
    report: dict[str, Any] = {"version": 1, "model": args.model, "rehearsal": args.rehearse, "parts": {}}
    started = deadline = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder  # so that start-up is timed as a first start
        os.environ |= {"TRITON_INTERPRET": "1"} if args.rehearse else {}
        for part, share in shares.items():
            deadline += 60 * args.minutes * share / sum(shares.values())
            report["parts"][part] = result = run_part(part, args, deadline - time.monotonic(), Path(folder))
            args.out.write_text(json.dumps(report, indent=2) + "\n")
            args.out.with_suffix(".md").write_text(markdown(report))
            print(
                f"{time.monotonic() - started:4.0f} s  {part}: {'done' if result['passed'] else 'FAILED'}", flush=True
            )
            if result["figures"].get("gpu") == "none" and not args.rehearse:
                sys.exit("PyTorch finds no GPU here. Install a CUDA build of it, or try the command with --rehearse.")
    print(f"\n{markdown(report)}\nThis report is {args.out.with_suffix('.md')}, and its figures are in {args.out}.")
    # A missed target is a figure, not a failure: the targets are an H100's.
    failed = [part for part, result in report["parts"].items() if not result["passed"]]
    sys.exit(f"Failed: {', '.join(failed)}." if failed else None)


if __name__ == "__main__":
    main()
