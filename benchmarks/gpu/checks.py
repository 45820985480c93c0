"""The parts that pass or fail: the GPU tests, and a few trainer steps. They run side by side."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
SOURCES = [ROOT, ROOT / "server", ROOT / "trainer"]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
TIME_LIMIT = 200  # seconds
TRAINER_STEPS = 20


def run() -> dict[str, Any]:
    with ThreadPoolExecutor() as pool:
        trainer = pool.submit(_train)
        return {"tests": _test(), "trainer": trainer.result()}


def _test() -> dict[str, Any]:
    """Their time goes into compiling kernels, so they are dealt out among the cores."""
    listing = _python(*PYTEST, "--collect-only", "tests/gpu", "--ignore", "tests/gpu/test_compile.py")
    tests = [line for line in listing["output"].splitlines() if "::" in line]
    shards = min(len(os.sched_getaffinity(0)), 12, len(tests))
    with ThreadPoolExecutor(max(shards, 1)) as pool:
        results = list(pool.map(lambda shard: _python(*PYTEST, *tests[shard::shards]), range(shards)))
    failures = [result["output"] for result in (listing, *results) if not result["passed"]]
    seconds = max((result["seconds"] for result in results), default=0)
    return {"passed": not failures, "count": len(tests), "seconds": seconds, "output": "\n".join(failures)}


def _train() -> dict[str, Any]:
    texts = sorted(map(str, (ROOT / "docs").glob("*.md")))
    with tempfile.TemporaryDirectory() as folder:
        options = ["--out", f"{folder}/run", "--steps", str(TRAINER_STEPS), "--device", "cuda"]
        return _python("-m", "tierserve_train", "run", "--data", *texts, *options) | {"steps": TRAINER_STEPS}


def _python(*arguments: str) -> dict[str, Any]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, SOURCES)), "OMP_NUM_THREADS": "2"}
    command, started = [sys.executable, *arguments], time.monotonic()
    try:
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=TIME_LIMIT)
        passed, output = done.returncode == 0, done.stdout + done.stderr
    except subprocess.TimeoutExpired:
        passed, output = False, f"Stopped after {TIME_LIMIT} s: {' '.join(command)}"
    return {"passed": passed, "seconds": round(time.monotonic() - started, 1), "output": output}
