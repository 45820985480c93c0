import pytest
import torch

from benchmarks.published import CONFIGS
from tierserve.backends import memory_budget
from tierserve.backends.base import Setup
from tierserve.backends.choose import choose_setup
from tierserve.errors import TierserveError
from tierserve.model.architectures import hub_spec
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.model import Model
from tierserve.model.source import open_model

GB = 2**30


@pytest.fixture(scope="module")
def model():
    return open_model("random:shell-375m-906m")


@pytest.fixture
def on_a_card(model, monkeypatch):
    def choose(free, dtype="bfloat16", kv_cache_mb=None):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, 80 * GB))
        return choose_setup(Ladder.of([Rung(model, dtype)]), "auto", 1, kv_cache_mb)

    return choose


def test_weights_are_counted_as_the_paper_stores_them(model):
    assert memory_budget.weight_bytes(Rung(model)) == pytest.approx(2 * 1_195_515_397, rel=1e-3)


@pytest.mark.parametrize("free", [8 * GB, 79 * GB])
def test_auto_takes_the_gpu_and_most_of_its_free_memory(model, on_a_card, free):
    setup = on_a_card(free)
    used = memory_budget.weight_bytes(Rung(model)) + Ladder.of([Rung(model)]).kv_layout(setup.pages).pool_bytes
    assert (setup.device.type, setup.dtype) == ("cuda", "bfloat16")
    assert 0.8 * free < used < 0.9 * free


def test_a_given_pool_is_taken_as_it_is(on_a_card):
    assert on_a_card(79 * GB, kv_cache_mb=100).pages == 400


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"free": 2 * GB}, "2,280 MB for weights.* of the 2,048 MB that are free.*tierserve extract"),
        ({"free": 3 * GB}, r"Use --dtype int8 \(1,238 MB of weights\)"),
        ({"free": 2 * GB}, r"Use --dtype int4 \(\d+ MB of weights\)"),
        ({"free": 4 * GB, "dtype": "float32"}, "4,560 MB for weights.*--dtype bfloat16"),
        ({"free": 8 * GB, "kv_cache_mb": 8000}, r"8,000 MB for the KV pool.*--kv-cache-mb 4\d{3} or less"),
        ({"free": 8 * GB, "kv_cache_mb": 1}, "holds no token: give 4.00 or more"),
    ],
)
def test_what_cannot_run_is_refused_with_the_sizes_and_a_fix(on_a_card, settings, message):
    with pytest.raises(TierserveError, match=message):
        on_a_card(**settings)


@pytest.fixture(scope="module")
def ladder(model):
    return Ladder.of([Rung(model, "int8"), Rung(model, "bfloat16")])


@pytest.mark.parametrize(("limit", "megabytes"), [(64 * GB, 1024), (4 * GB, 767), (2.5 * GB, 32)])
def test_the_cpu_pool_stays_within_a_containers_limit(model, limit, megabytes):
    assert memory_budget.cpu_frames(Ladder.of([Rung(model)]), limit, 0, None) / 4 == pytest.approx(megabytes, abs=1)


def published(name, **changes):
    return Ladder.of([Rung(Model(name, hub_spec(CONFIGS[name] | changes), {}, vocabulary=None))])


def test_the_default_pool_holds_a_request_of_4096_tokens_if_memory_allows():
    phi_3 = published("Phi-4-mini", num_key_value_heads=24)
    assert memory_budget.cpu_frames(phi_3, 64 * GB, 0, None) // memory_budget.block_frames(phi_3) * 16 == 4096


def test_the_default_pool_leaves_room_for_a_large_vocabulary():
    gemma = published("Gemma-3-270M")
    pool = memory_budget.cpu_frames(gemma, 3 * GB, 0, None) * gemma.kv_layout().frame_bytes
    assert 0.9 * 3 * GB - pool - memory_budget.weight_bytes(gemma.rungs[0]) > memory_budget.PROCESS_BYTES + 0.75 * GB


@pytest.mark.parametrize("free", [6 * GB, 79 * GB])
def test_the_page_tables_of_a_long_context_are_counted_on_a_gpu(free):
    pytest.importorskip("triton")
    from tierserve.backends.triton.page_table import PageTable

    llama = published("Llama-3.2-1B")
    (rung,), frames = llama.rungs, memory_budget.gpu_frames(llama, 8192, 256, 512, free, None)
    setup = Setup(torch.device("meta"), "bfloat16", 1, frames, 8192, 256, 1, most_tokens=frames * 16 // 8)
    tables = PageTable(rung.model.spec, setup).pages.nbytes
    used = (
        memory_budget.weight_bytes(rung)
        + memory_budget.activation_bytes(rung, 8192, 256)
        + llama.kv_layout(frames).pool_bytes
    )
    assert 0.89 * free < used + tables <= 0.9 * free


def test_the_default_pool_leaves_room_for_every_rung(ladder):
    used = memory_budget.cpu_frames(ladder, 5 * GB, 0, None) * ladder.kv_layout().frame_bytes
    used += sum(map(memory_budget.weight_bytes, ladder.rungs)) + memory_budget.PROCESS_BYTES
    assert used == pytest.approx(memory_budget.USABLE_SHARE * 5 * GB, rel=1e-3)


@pytest.mark.parametrize(
    ("limit", "given", "message"),
    [
        (
            4 * GB,
            None,
            r"906m:int8 1,\d+, .*906m:bfloat16 2,280.*there are 4,096 MB. Leave out a rung",
        ),
        (5 * GB, 8000, r"2,000 MB for the KV pool.*Give --kv-cache-mb \d{3} or less"),
    ],
)
def test_a_ladder_that_does_not_fit_in_memory_is_refused_by_its_rungs(ladder, limit, given, message):
    with pytest.raises(TierserveError, match=message):
        memory_budget.cpu_frames(ladder, limit, 64 * GB, given)


def test_a_ladder_that_does_not_fit_the_gpu_is_refused_by_its_rungs(model):
    ladder = Ladder.of([Rung(model, "float32"), Rung(model, "bfloat16")])
    with pytest.raises(TierserveError, match=r"906m:bfloat16 2,280, .*906m:float32 4,560.*Leave out a rung"):
        memory_budget.gpu_frames(ladder, 8192, 256, 512, 8 * GB, None)


def test_a_lone_model_is_refused_only_if_swap_cannot_hold_it_either(model):
    lone = Ladder.of([Rung(model)])
    assert memory_budget.cpu_frames(lone, 2 * GB, GB, None) == memory_budget.cpu_frames(lone, 2 * GB, None, None) == 128
    with pytest.raises(TierserveError, match=r"The model does not fit in memory.*tierserve extract"):
        memory_budget.cpu_frames(lone, 2 * GB, 0, None)


def test_swap_is_read_where_the_system_lists_it(tmp_path):
    assert memory_budget.swap_bytes(tmp_path / "meminfo") is None
    (tmp_path / "meminfo").write_text("SwapCached:  1 kB\nSwapTotal:    2048 kB\n")
    assert memory_budget.swap_bytes(tmp_path / "meminfo") == 2 * 2**20
