"""Limits on made-up hosts, each a folder with a /proc and a /sys of its own."""

import os

import pytest

from tierserve.backends.memory_budget import memory_limit
from tierserve.backends.threads import available_threads

pytestmark = pytest.mark.timeout(30)
MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
MB = 2**20


@pytest.fixture(autouse=True)
def big_host(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)


def host(root, version, group, limits, top="/"):
    """`limits` has cores and megabytes for folders below the mount, which shows the group `top`."""
    mounts = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw", "23 22 0:5 / /mnt/a\\040b rw - tmpfs  rw"]
    if version == 2:
        groups = [f"0::{group}"]
        mounts += [f"30 22 0:26 {top} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"]
    else:
        groups = ["5:cpuset:/other", f"4:memory:{group}", f"3:cpu,cpuacct:{group}", "0::/other"]
        mounts += [
            f"31 22 0:27 {top} /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}"
            for name in ("cpuset", "memory", "cpu,cpuacct")
        ]
        mounts += ["32 22 0:28 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"]
    files = {"proc/self/cgroup": "\n".join(groups), "proc/self/mountinfo": "\n".join(mounts)}
    for folder, (cores, megabytes) in limits.items():
        quota, size = cores and int(cores * 50_000), megabytes and megabytes * MB
        if version == 2:
            own = {f"{folder}/cpu.max": f"{quota or 'max'} 50000", f"{folder}/memory.max": size or "max"}
        else:
            own = {
                f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota or -1,
                f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 50_000,
                f"memory/{folder}/memory.limit_in_bytes": size or 9223372036854771712,
            }
        files |= {f"sys/fs/cgroup/{name}": text for name, text in own.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("group", "top", "limits", "threads", "megabytes"),
    [
        pytest.param("/a/b", "/", {"a": (None, None), "a/b": (None, None)}, 64, None, id="none"),
        pytest.param("/a/b", "/", {"a/b": (2.5, 100)}, 2, 100, id="own"),
        pytest.param("/a/b:c/d", "/", {"a": (3, 100), "a/b:c/d": (None, None)}, 3, 100, id="a grandparent's"),
        pytest.param("/a/b", "/", {"": (9, 300), "a": (0.5, 200), "a/b": (4, 100)}, 1, 100, id="the tightest"),
        pytest.param("/a/b", "/", {"a/c": (1, 1), "a/b/c": (1, 1), "other": (1, 1)}, 64, None, id="others'"),
        pytest.param("/", "/", {"": (2, 100)}, 2, 100, id="in a namespace"),
        pytest.param("/docker/x/a", "/docker/x", {"": (2, 200), "a": (3, 100)}, 2, 100, id="in a mounted subtree"),
        pytest.param("/", "/../..", {"": (2, 100)}, 2, 100, id="mounted from outside the namespace"),
        pytest.param("/a", "/", {"a": (128, 2**30)}, 64, None, id="more than the machine"),
    ],
)
def test_the_tightest_limit_on_the_path_holds(tmp_path, version, group, top, limits, threads, megabytes):
    root = host(tmp_path, version, group, limits, top)
    assert (available_threads(root), memory_limit(root)) == (threads, megabytes * MB if megabytes else MACHINE)


def test_version_1_tells_of_a_memory_limit_above_the_mount(tmp_path):
    root = host(tmp_path, 1, "/pod/x", {"": (None, None)}, top="/pod/x")
    (root / "sys/fs/cgroup/memory/memory.stat").write_text(f"cache 4096\nhierarchical_memory_limit {MB}\nrss 0\n")
    assert memory_limit(root) == MB


def test_a_system_with_no_cgroups_has_the_whole_machine(tmp_path):
    assert (available_threads(tmp_path), memory_limit(tmp_path)) == (64, MACHINE)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", [b"data\r", b"a\x0cb", "a\u2028b".encode(), "a\x85b".encode(), b"caf\xe9"], ids=repr)
def test_another_mount_may_have_any_name(tmp_path, version, name):
    """The kernel escapes only spaces, tabs, newlines and backslashes. A script with CRLF makes the first name."""
    mounts = host(tmp_path, version, "/a", {"a": (2, 100)}) / "proc/self/mountinfo"
    mounts.write_bytes(mounts.read_bytes() + b"40 22 8:2 / /mnt/" + name + b" rw - ext4 /dev/sda2 rw\n")
    assert (available_threads(tmp_path), memory_limit(tmp_path)) == (2, 100 * MB)
