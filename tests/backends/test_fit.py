import pytest
import torch

from tierserve.backends import fit
from tierserve.backends.base import page_bytes
from tierserve.backends.choose import choose_setup
from tierserve.errors import TierserveError
from tierserve.model.describe import describe
from tierserve.model.source import open_model

GB = 2**30


@pytest.fixture(scope="module")
def network():
    return describe(open_model("random:shell-375m-906m"))


@pytest.fixture
def on_a_card(network, monkeypatch):
    def choose(free, dtype=None, kv_cache_mb=None):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, 80 * GB))
        return choose_setup(network, 50_277, "auto", dtype, 1, kv_cache_mb)

    return choose


def test_weights_are_counted_as_the_paper_stores_them(network):
    assert fit.weight_bytes(network, "bfloat16") == pytest.approx(2 * 1_195_515_397, rel=1e-3)


@pytest.mark.parametrize("free", [8 * GB, 79 * GB])
def test_auto_takes_the_gpu_and_most_of_its_free_memory(network, on_a_card, free):
    setup = on_a_card(free)
    used = fit.weight_bytes(network, "bfloat16") + setup.pages * page_bytes(network.spec, "bfloat16")
    assert (setup.device.type, setup.dtype) == ("cuda", "bfloat16")
    assert 0.8 * free < used < 0.9 * free


def test_a_given_pool_is_taken_as_it_is(on_a_card):
    assert on_a_card(79 * GB, kv_cache_mb=100).pages == 400


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"free": 2 * GB}, "2,280 MB for weights.* of the 2,048 MB that are free.*tierserve extract"),
        ({"free": 4 * GB, "dtype": "float32"}, "4,560 MB for weights.*--dtype bfloat16"),
        ({"free": 8 * GB, "kv_cache_mb": 8000}, r"8,000 MB for the KV pool.*--kv-cache-mb 4\d{3} or less"),
        ({"free": 8 * GB, "kv_cache_mb": 1}, "holds no token: give 4.00 or more"),
        ({"free": 8 * GB, "dtype": "int8"}, "int8 runs on a CPU only"),
    ],
)
def test_what_cannot_run_is_refused_with_the_sizes_and_a_fix(on_a_card, settings, message):
    with pytest.raises(TierserveError, match=message):
        on_a_card(**settings)


@pytest.mark.parametrize(("limit", "megabytes"), [(None, 1024), (64 * GB, 1024), (4 * GB, 767), (GB, 32)])
def test_the_cpu_pool_stays_within_a_containers_limit(network, limit, megabytes):
    assert fit.cpu_pages(network, "bfloat16", limit) / 4 == pytest.approx(megabytes, abs=1)


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [("memory.max", "max\n", None), ("memory.max", "4096\n", 4096), ("memory/memory.limit_in_bytes", "8192\n", 8192)],
)
def test_the_limit_is_read_from_either_kind_of_cgroup(tmp_path, name, text, limit):
    (tmp_path / "memory").mkdir()
    assert fit.memory_limit(tmp_path) is None
    (tmp_path / name).write_text(text)
    assert fit.memory_limit(tmp_path) == limit
