"""How many threads this process can really run."""

import os
from pathlib import Path

from tierserve.backends import cgroups


def available_threads(root: Path = cgroups.ROOT) -> int:
    """The cores of the affinity mask, capped by the CPU quota: a container sees all of its host's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, cgroups.cpu_limit(root))))
