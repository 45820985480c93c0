import pytest
import torch

from tests.train.training import RECIPE, command, stories, write_jsonl
from tierserve_train.runs import train


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As the launched commands have: sums must be taken in the same order for weights to be equal."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing them takes longer than a tiny run. The `trained` run draws its own."""
    monkeypatch.setattr(train, "plot_curves", lambda *_: None)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "stories.jsonl", stories())


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    path.write_text(RECIPE)
    return path


@pytest.fixture(scope="session")
def run(corpus, recipe):
    """The arguments of a tiny run, short of --out."""
    return ["run", "--data", corpus, "--config", recipe]


@pytest.fixture(scope="module")
def trained(run, one_thread, tmp_path_factory):
    """A finished run. Copy it before changing it."""
    out = tmp_path_factory.mktemp("trained") / "run"
    command(*run, "--out", out, "--steps", 40, "--set", "system.tensorboard=true")
    return out
