import argparse
import shutil
import socket
import subprocess
import sys
import tomllib

import psutil
import pytest

import tierserve
from tests.serving import ROOT, SHELL, serving
from tierserve.cli import generate
from tierserve.cli.main import COMMANDS, build_parser, main
from tierserve.engine import launch


def last_words(*arguments):
    """Runs a command that must fail, and gives what it said beside its log."""
    command = [sys.executable, "-m", "tierserve", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 1
    [line] = [line for line in result.stderr.splitlines() if " INFO " not in line and " WARNING " not in line]
    return line


def test_the_version_is_the_projects(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"tierserve {version}\n"
    assert tierserve.__version__ == version


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_flag_with_its_default(name, monkeypatch):
    monkeypatch.setenv("TIERSERVE_API_KEY", "a-secret")
    parser = argparse.ArgumentParser(add_help=False)
    COMMANDS[name].add_arguments(parser)
    assert "a-secret" not in parser.format_help()
    for action in parser._actions:
        assert action.help
        assert name not in ("serve", "generate") or "(default: " in action.help


def test_every_flag_of_serve_is_in_the_docs():
    parser = argparse.ArgumentParser(add_help=False)
    COMMANDS["serve"].add_arguments(parser)
    page = (ROOT / "docs/server.md").read_text()
    assert [flag for action in parser._actions for flag in action.option_strings if f"`{flag}" not in page] == []


def test_flags_come_from_the_environment_unless_given(monkeypatch):
    environment = {"MODEL": "a/b", "MAX_QUEUE": "7", "DTYPE": "int8", "NO_CALIBRATE": "true", "API_KEY": ""}
    for name, value in (environment | {"PORT": "tcp://10.0.0.1:80"}).items():
        monkeypatch.setenv(f"TIERSERVE_{name}", value)
    args = build_parser().parse_args(["serve", "--dtype", "float32"])
    assert (args.models, args.max_queue, args.dtype, args.no_calibrate) == (["a/b"], 7, "float32", True)
    assert (args.host, args.port, args.api_key) == ("127.0.0.1", 8000, None)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DTYPE", "int2"),
        ("THREADS", "0"),
        ("KV_CACHE_MB", "nan"),
        ("PORT", "http"),
        ("API_KEY", ","),
        ("MODEL", "[a/b, a/c]"),
        ("MODEL", '["a/b", 1]'),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, capsys, name, value):
    monkeypatch.setenv(f"TIERSERVE_{name}", value)
    with pytest.raises(SystemExit):
        main(["serve"])
    assert f"(from TIERSERVE_{name})" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variable", "arguments", "models"),
    [
        ("", [], []),
        (' ["a/b", "a/c:int8"] ', [], ["a/b", "a/c:int8"]),
        ("[broken", ["--port", "0", "a/d", "a/e"], ["a/d", "a/e"]),
    ],
)
def test_a_ladder_comes_from_the_command_or_a_json_list(monkeypatch, variable, arguments, models):
    monkeypatch.setenv("TIERSERVE_MODEL", variable)
    assert build_parser().parse_args(["serve", *arguments]).models == models


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        assert "in use" in last_words("serve", SHELL, "--port", holder.getsockname()[1])


@pytest.mark.parametrize("damage", ["missing", "truncated", "mismatched"])
def test_a_bad_checkpoint_is_one_line(tmp_path, damage):
    folder = tmp_path / "checkpoint"
    if damage != "missing":
        shutil.copytree(SHELL, folder, copy_function=shutil.copyfile)
        weights = (SHELL if damage == "truncated" else SHELL.with_name("shell_uneven")) / "model.safetensors"
        (folder / "model.safetensors").write_bytes(weights.read_bytes()[: -100 if damage == "truncated" else None])
    assert "checkpoint" in last_words("serve", folder, "--port", 0)


def test_an_unknown_default_tier_is_one_line():
    assert "low, medium" in last_words("serve", SHELL, "--port", 0, "--default-tier", "huge", "--no-calibrate")


def test_the_banner_has_the_tiers_and_a_request_that_works_and_torch_stays_out():
    with serving(SHELL, "--device", "cpu", "--no-calibrate") as server:
        banner = server.log()
        assert "on cpu" in banner and "  medium " in banner
        [curl] = [line.split("'") for line in banner.splitlines() if "curl" in line]
        assert server.http.post(curl[0].split()[1], content=curl[1]).json()["tier"] == "low"
        if sys.platform == "linux":
            mapped = [region.path for region in psutil.Process(server.process.pid).memory_maps()]
            assert not any("libtorch" in path for path in mapped)


@pytest.fixture
def own_logging(monkeypatch):
    """A command would point this process's log at a stream that closes with the test."""
    monkeypatch.setattr(generate, "configure_logging", lambda: None)


def test_generate_writes_each_tier_in_turn(capsys, own_logging):
    arguments = ["generate", str(SHELL), "--prompt", "Say", "--max-tokens", "5", "--seed", "1", "--threads", "1"]
    assert main([*arguments, "--tier", "all"]) == 0
    out, err = capsys.readouterr()
    assert out.count("Say") == 5
    assert [line.split(":")[0] for line in err.split() if line.startswith("[")] == [
        "[low",
        "[medium",
        "[high",
        "[extra",
        "[max",
    ]


def test_generate_guesses_that_a_prompt_was_given_as_the_model(capsys, own_logging):
    assert main(["generate", "Once upon a time"]) == 1
    assert "--prompt" in capsys.readouterr().err


def test_a_long_load_logs_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(launch, "PROGRESS_INTERVAL", 0)
    with caplog.at_level("INFO", "tierserve"):
        tierserve.LLM(SHELL, device="cpu", threads=1, kv_cache_mb=1)
    progress = [record.args for record in caplog.records if record.msg.startswith("Loading")]
    assert [read for read, _ in progress] == list(range(len(progress)))
    assert len(progress) > progress[0][1] / 2
