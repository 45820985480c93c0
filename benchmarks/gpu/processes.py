"""Runs Python on the checkout's sources, for a bounded time."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
KEPT_CHARACTERS = 6000


class Outcome(NamedTuple):
    passed: bool
    seconds: float
    output: str  # its end, with the checkout and the home folder unnamed


def run_python(arguments: list[str], seconds: float) -> Outcome:
    """Ends whatever the process started too, since that would hold the card."""
    paths = [ROOT, ROOT / "server", ROOT / "trainer", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment, started = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}, time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, "-X", "faulthandler", *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            ending = f"It ended with status {process.wait(seconds)}."
        except subprocess.TimeoutExpired:
            ending = f"It was stopped after {seconds:.0f} s. For more time, run this part alone or raise --minutes."
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read().replace(str(ROOT), ".").replace(str(Path.home()), "~")
    return Outcome(process.wait() == 0, round(time.monotonic() - started, 1), output[-KEPT_CHARACTERS:] + ending)
