"""The manual's examples run as they are written, on the bundled supernet."""

import re
import subprocess
import sys

import pytest

from tests.serving import ROOT, serving

PAGES = "".join(
    (ROOT / page).read_text() for page in ("README.md", "docs/budgets.md", "docs/client.md", "client/README.md")
)
BLOCKS = re.findall(r"```(python|sh)\n(.*?)```", PAGES, re.S)
EXAMPLES = [(language, code) for language, code in BLOCKS if "127.0.0.1" in code or "tierserve.LLM" in code]
EXAMPLES = [example for example in EXAMPLES if "def weather" not in example[1]]  # client/test_agents.py runs those


@pytest.fixture(scope="module")
def server():
    with serving(None) as server:
        yield server


@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_runs(server, language, code):
    command = [sys.executable, "-c"] if language == "python" else ["sh", "-ec"]
    done = subprocess.run([*command, code.replace("http://127.0.0.1:8000", server.url)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout and '"error"' not in done.stdout
