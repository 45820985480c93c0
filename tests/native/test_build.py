import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_with_no_compiler_the_build_warns_and_succeeds(tmp_path):
    def cmake(*arguments):
        env = os.environ | {"CXX": str(tmp_path / "missing")}
        return subprocess.run(["cmake", *arguments], env=env, capture_output=True, text=True, check=True)

    assert "run on PyTorch" in " ".join(cmake("-S", ROOT, "-B", tmp_path).stderr.split())
    cmake("--build", tmp_path)
    cmake("--install", tmp_path, "--prefix", tmp_path / "site")
    assert not list(tmp_path.rglob("*.so"))
