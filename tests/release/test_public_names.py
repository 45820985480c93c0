"""A program written against release c414a4f finds all that it used."""

import pytest

from tests.release import surface
from tests.release.record import STORED
from tests.serving import serving

pytestmark = pytest.mark.timeout(300)


def lost(name, lines):
    return sorted(set((STORED / f"{name}.txt").read_text().splitlines()) - set(lines))


def test_names_and_signatures():
    assert lost("python", surface.python()) == []


def test_commands_flags_and_variables():
    assert lost("commands", surface.commands()) == []


def test_routes_fields_and_metrics():
    with serving(None, "--no-calibrate", "--device", "cpu") as server:
        assert lost("http", surface.http(server.http)) == []
