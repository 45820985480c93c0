"""The examples in the client's manual run as they are written."""

import re
import subprocess
import sys

import pytest

from tests.serving import ROOT, serving

PAGES = "".join((ROOT / page).read_text() for page in ("docs/client.md", "client/README.md"))
EXAMPLES = [block for block in re.findall(r"```(python|sh)\n(.*?)```", PAGES, re.S) if "127.0.0.1" in block[1]]


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_runs(server, language, code):
    command = [sys.executable, "-c"] if language == "python" else ["sh", "-ec"]
    done = subprocess.run([*command, code.replace("http://127.0.0.1:8000", server.url)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout and '"error"' not in done.stdout
