"""The peak memory of `tierserve-train prepare`, on a corpus and on ten times that corpus.

python -m benchmarks.prepare_memory FILE...
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tierserve_train.progress import table


def measure(paths: list[Path], out: Path, *options: str) -> tuple[str, ...]:
    command = [sys.executable, "-m", "tierserve_train", "prepare", "--data", *map(str, paths), "--out", str(out)]
    start, process = time.perf_counter(), subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("prepare failed")
    text = json.loads((out / "corpus.json").read_text())["bytes"]
    return f"{text / 1e6:.0f} MB", f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB", f"{time.perf_counter() - start:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    paths = parser.parse_args().files
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(paths * times, Path(folder, str(times))) for times in (1, 10)]
    print(table(("text", "peak memory", "time"), rows))


if __name__ == "__main__":
    main()
