from tests.deploy.conftest import program, run  # noqa: F401
