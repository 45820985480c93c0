"""Inputs that would take seconds or gigabytes, and a cap for the tests that send them."""

import os
import resource
from contextlib import contextmanager

import psutil

from tierserve.text.sandbox import resource_limits


def slow_schema(prefix):
    return {"type": "object", "properties": {f"{prefix}{index}": {"type": "string"} for index in range(4000)}}


def own_pid(_):
    return os.getpid()


def spin(_):
    with resource_limits(0.05, 2**20):
        return sum(range(10**12))  # one call of C, which no thread or signal handler could interrupt


def leave_little_memory():
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**22, hard))


@contextmanager
def no_more_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@contextmanager
def memory_cap(gigabytes=2):
    """Of address space, above what this process has. A guard that fails then ends a test, and not the machine."""
    usual, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + gigabytes * 2**30, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (usual, hard))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
