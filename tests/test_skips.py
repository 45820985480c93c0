import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = {
    "test_whole_file.py": "import pytest\npytest.importorskip('no_such_module')",
    "test_single.py": """
import pytest
def test_download(): pytest.skip("cannot be downloaded")
@pytest.mark.skipif(True, reason="needs cmake")
def test_program(): pass
@pytest.mark.skipif(True, reason="needs a GPU")
def test_card(): pass
""",
}


@pytest.mark.parametrize(("ci", "summary"), [("true", "1 failed, 1 skipped, 2 errors"), ("", "4 skipped")])
def test_ci_lets_only_hardware_explain_a_skip(tmp_path, ci, summary):
    for name, text in CASES.items():
        (tmp_path / name).write_text(text)
    env = os.environ | {"CI": ci, "PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "skips", "--continue-on-collection-errors"]
    assert summary in subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
