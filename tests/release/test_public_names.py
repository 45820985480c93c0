"""A program written against release c414a4f finds all that it used."""

import pytest

from tests.release import surface
from tests.release.record import STORED
from tests.serving import serving

pytestmark = pytest.mark.timeout(300)


# Each of these is now declared otherwise, and a command that worked still gives the same files.
LOOSENED = [
    "tierserve-train export --dtype is bfloat16 by default",  # filled in later, so that a bare upload can refuse it
    "tierserve-train export needs --out, an argument",  # not for a bare upload
    "tierserve-train sweep --jobs is 1 by default",  # still so on a CPU, and one for each GPU
]


def lost(name, lines):
    return sorted(set((STORED / f"{name}.txt").read_text().splitlines()) - set(lines))


def test_names_and_signatures():
    assert lost("python", surface.python()) == []


def test_commands_flags_and_variables():
    assert lost("commands", surface.commands()) == LOOSENED


def test_routes_fields_and_metrics():
    with serving(None, "--no-calibrate", "--device", "cpu") as server:
        assert lost("http", surface.http(server.http)) == []
