"""These tests run on the GPU where there is one, and in Triton's interpreter where there is none."""

from importlib.util import find_spec

from tests.skips import in_ci

collect_ignore_glob = [] if find_spec("triton") or in_ci() else ["test_*.py"]  # it is built for Linux only
