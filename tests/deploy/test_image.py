"""The parts of the image that can be checked with no container engine."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.deploy.chart import DEPLOY, ROOT


def test_the_build_context_holds_what_the_dockerfile_copies():
    copies = re.findall(r"^COPY (?!--from)(.+) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    sources = set(" ".join(copies).split())
    assert sources == set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert [source for source in sources if not (ROOT / source).exists()] == []


def test_triton_loads_its_launcher_with_no_compiler(run, program, tmp_path):
    pytest.importorskip("triton", minversion="3.7")
    built, tools = tmp_path / "built", tmp_path / "tools"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run("sh", DEPLOY / "image" / "build-triton-launcher", built, env={**os.environ, "PATH": path})

    # A stand-in for the driver, with every function that the launcher names.
    [launcher] = built.glob("*.so")
    wanted = re.findall(r" U (cu\w+)", run("nm", "--dynamic", launcher).stdout)
    source = "".join(f"int {name}(void) {{ return 0; }}" for name in wanted)
    run("gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1", input=source)

    tools.mkdir()
    for name in ("basename", "cp", "dirname"):
        (tools / name).symlink_to(program(name))
    env = {"PATH": tools, "HOME": tmp_path, "LD_LIBRARY_PATH": tmp_path, "TRITON_LIBCUDA_PATH": tmp_path}
    load = [sys.executable, "-c", "from triton.backends.nvidia.driver import CudaUtils; print(CudaUtils().launch)"]
    assert "Failed to find C compiler" in run(*load, env=env, check=False).stderr
    assert "built-in function launch" in run(*load, env={**env, "CC": built / "cc"}).stdout
