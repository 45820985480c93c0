import pytest

from tests.puppet import puppet_server


@pytest.fixture(scope="session")
def puppet():
    with puppet_server("--served-model-name", "local", "--step-ms", 0.05) as server:
        yield server
