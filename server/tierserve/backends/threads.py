"""How many threads this process can really run."""

import math
import os
from pathlib import Path


def available_threads(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores of the affinity mask, capped by the CPU quota: a container sees all of its host's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    files = [cgroup / "cpu.max", cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us"]  # v2, then v1
    words = [word for file in files if file.exists() for word in file.read_text().split()]
    if words and words[0].isdigit():
        return max(1, min(cores, math.floor(int(words[0]) / int(words[1]))))
    return cores
