"""Runs the GPU tests, a few trainer steps and the benchmarks, and writes the figures as JSON.

It runs from a bare checkout, with only torch, triton, numpy, safetensors, tokenizers and pytest, and no network.
"""

import argparse
import json
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.gpu import checks

PARTS = ("checks", "startup", "speed", "budgets", "accuracy", "products")
Report = dict[str, Any]
TARGETS: dict[str, tuple[float, str, Callable[[Report], float]]] = {
    "One stream at max, tokens/s": (600, "speed", lambda part: part["one_stream_max"]),
    "256 mixed streams, tokens/s": (25_000, "speed", lambda part: part["256_streams_mixed"]),
    "Prefill at max, tokens/s": (150_000, "speed", lambda part: part["prefill_max"]),
    "One stream against torch": (5, "speed", lambda part: part["one_stream_max"] / part["one_stream_max_torch"]),
    "Mixed against full width": (1.15, "speed", lambda part: part["256_streams_mixed"] / part["256_streams_max"]),
    "Rate of kept budgets against pinned max": (2, "budgets", lambda part: part["routed"] / part["pinned_max"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--model", default="random:shell-375m-906m")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"), help="default: %(default)s")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    args = parser.parse_args()
    sys.path[:0] = map(str, checks.SOURCES)
    import torch

    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU here. Without one, pytest tests/gpu checks the kernels in Triton's interpreter.")
    from benchmarks.gpu.figures import Figures

    started, figures = time.monotonic(), Figures(args.model)
    report: Report = {
        "model": args.model,
        "machine": {"gpu": torch.cuda.get_device_name(), "cores": os.cpu_count(), "python": platform.python_version()}
        | {package: metadata.version(package) for package in ("torch", "triton")},
        "failed": [],
    }
    for part in (part for part in PARTS if part in args.parts):
        with tempfile.TemporaryDirectory() as kernels:
            os.environ["TRITON_CACHE_DIR"] = kernels  # so that start-up is timed as a first start
            try:
                report[part] = checks.run() if part == "checks" else getattr(figures, part)()
            except Exception:  # the other parts may still have something to tell
                report["failed"].append(part)
                traceback.print_exc()
        report["seconds"] = round(time.monotonic() - started)
        print(f"{report['seconds']:4} s  {part}", flush=True)
        args.out.write_text(json.dumps(report, indent=2) + "\n")
    sys.exit(_conclude(report, args.out))


def _conclude(report: Report, out: Path) -> str | None:
    """A missed target is a figure, not a failure: the targets are an H100's."""
    for name, check in report.get("checks", {}).items():
        print(f"{name}: passed" if check["passed"] else f"{name}: FAILED\n{check['output']}")
        report["failed"] += [] if check["passed"] else [name]
    report["targets"] = {
        name: {"measured": read(report[part]), "target": target}
        for name, (target, part, read) in TARGETS.items()
        if part in report
    }
    for name, row in report["targets"].items():
        verdict = "met" if row["measured"] >= row["target"] else "MISSED"
        print(f"{name:40}{row['measured']:12,.2f}   target {row['target']:,}: {verdict}")
    out.write_text(json.dumps(report, indent=2) + "\n")
    print(f"The figures are in {out}.")
    return f"Failed: {', '.join(report['failed'])}." if report["failed"] else None


if __name__ == "__main__":
    main()
