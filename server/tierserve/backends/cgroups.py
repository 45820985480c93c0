"""The limits that Linux's control groups put on this process. A group's limit applies to all groups below it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path, PurePosixPath

ROOT = Path("/")
_INHERITED = "hierarchical_memory_limit"  # in version 1, it also covers the groups above a container's mount


def cpu_limit(root: Path = ROOT) -> float:
    """In cores. It is infinite if there is none."""
    quotas = (
        _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        for folder in _folders("cpu", root)
    )
    return min((int(quota[0]) / int(quota[1]) for quota in quotas if quota and quota[0].isdigit()), default=inf)


def memory_limit(root: Path = ROOT) -> float:
    """In bytes. It is infinite, or in version 1 huge, if there is none."""
    limits = list[str]()
    for folder in _folders("memory", root):
        stats = _words(folder / "memory.stat")
        limits += [value for name, value in zip(stats[::2], stats[1::2], strict=False) if name == _INHERITED]
        limits += _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
    return min((int(limit) for limit in limits if limit.isdigit()), default=inf)


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and its ancestors, as far up as they are mounted, under cgroup v1 and v2."""
    groups = {}
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(root / "proc/self/mountinfo"):
        _, _, _, top, mount, *_, kind, _, options = line.split(" ")  # `top` is the group that the mount shows
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            below = groups[kind].relative_to(top) if groups[kind].is_relative_to(top) else PurePosixPath()
            yield from (root / mount.lstrip("/") / each for each in (below, *below.parents))


def _lines(file: Path) -> list[str]:
    """Only a newline ends a line. `splitlines` would also cut at characters that a folder's name may hold."""
    return [line for line in _text(file).split("\n") if line]


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""
