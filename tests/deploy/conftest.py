import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def program():
    """Finds a program on PATH. Where it is missing the test is skipped."""

    def find(name):
        return shutil.which(name) or pytest.skip(f"{name} is not on PATH; .ci/install-tools installs it")

    return find


@pytest.fixture(scope="session")
def run(program):
    """Runs a program that must succeed, unless `check` is false."""

    def run(name, *arguments, check=True, **options):
        command = [program(name), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    return run
