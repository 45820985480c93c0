import pytest

from tests.api.calls import scripted_server
from tests.puppet import puppet_server
from tests.serving import SHELL, serving


@pytest.fixture(scope="session")
def server():
    with serving(SHELL, "--device", "cpu", "--dtype", "float32", "--kv-cache-mb", 64) as server:
        yield server


@pytest.fixture(scope="session")
def cramped():
    """Runs one choice at a time, slowly, with a KV pool that holds about half a context at max."""
    flags = ["--device", "cpu", "--backend", "torch", "--dtype", "float32", "--no-calibrate", "--speculate", "off"]
    with serving(SHELL, *flags, "--max-running", 1, "--max-queue", 200, "--kv-cache-mb", 0.4) as server:
        yield server


@pytest.fixture(scope="session")
def scripted():
    with scripted_server("--engine-timeout", 600) as server:
        yield server


@pytest.fixture(scope="session")
def puppet():
    with puppet_server("--step-ms", 0.05) as server:
        yield server
