"""The peak memory of `tierserve-train prepare`, on a corpus and on ten times that corpus.

python -m benchmarks.prepare_memory FILE... [options of prepare]

The memory is the resident memory of the command and all its workers, added up twenty times a second.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tierserve_train.progress import table


def measure(paths: list[str], out: Path, options: list[str]) -> tuple[str, ...]:
    command = [sys.executable, "-m", "tierserve_train", "prepare", "--data", *paths, "--out", str(out), *options]
    start, process = time.perf_counter(), psutil.Popen(command, stdout=subprocess.DEVNULL)
    peak, cpu = 0, {}
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in family))
            cpu |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
        time.sleep(0.05)
    if process.returncode:
        sys.exit("prepare failed")
    seconds, tokens = time.perf_counter() - start, json.loads((out / "corpus.json").read_text())["tokens"]
    own_share = f"{cpu[process.pid] / sum(cpu.values()):.0%}"
    return f"{tokens:,}", f"{peak / 1e6:.0f} MB", f"{seconds:.0f} s", f"{sum(cpu.values()):.0f} s", own_share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(args.files * times, Path(folder, str(times)), options) for times in (1, 10)]
    print(table(("tokens", "peak memory", "time", "CPU time", "of which not in workers"), rows))


if __name__ == "__main__":
    main()
