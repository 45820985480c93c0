import gc
from pathlib import Path

import pytest
import torch

from tests.backends.contract import Driver
from tests.backends.shared_pool import FRAMES, check_shared_pool, drivers_on, llama, load, unlike_rungs
from tierserve.model.ladder import Ladder, Rung

IDS = list(range(40, 80))


@pytest.mark.parametrize("dtypes", [("int8", "float32", "bfloat16"), ("float32", "int8", "int8")])
def test_rungs_in_one_pool_give_the_bits_of_each_alone(instruction_set, dtypes):
    check_shared_pool(unlike_rungs(*dtypes), "native", tolerance=0)


@pytest.mark.parametrize(("writer", "reader"), [(0, 1), (1, 0)])
def test_two_precisions_of_a_model_carry_on_from_each_others_kv(instruction_set, writer, reader):
    model = llama("one", 2, 4, 2, 24)
    ladder = Ladder.of([Rung(model, "int8"), Rung(model, "bfloat16")])
    drivers = drivers_on(load(ladder, "native"), ladder, [range(FRAMES)] * 2)
    drivers[reader].tables, drivers[reader].free = drivers[writer].tables, drivers[writer].free
    drivers[writer].step([("moved", 0, 0, IDS[:30])])
    moved = drivers[reader].step([("moved", 0, 30, IDS[30:])])["moved"]
    own = drivers[reader].step([("moved", 0, 0, IDS)])["moved"][30:]
    drivers[writer].step([("moved", 0, 0, IDS[:9:-1])])
    misled = drivers[reader].step([("moved", 0, 30, IDS[30:])])["moved"]
    assert 0 < (moved - own).norm() < (misled - own).norm() / 10


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads as Linux lists them")
def test_a_ladder_starts_the_threads_of_one_rung():
    ladder = unlike_rungs("int8", "int8", "int8")
    load(ladder, "native")  # whatever starts once has now started
    gc.collect()
    before = set(Path("/proc/self/task").iterdir())
    backends = load(ladder, "native")
    assert len(set(Path("/proc/self/task").iterdir()) - before) == backends.rungs[0].setup.threads - 1


def test_a_rung_and_clear_each_keep_the_shared_memory_alive():
    ladder = unlike_rungs("int8", "bfloat16")
    spec, kept = ladder.rungs[0].model.spec, load(ladder, "native")
    backend, clear = load(ladder, "native").rungs[0], load(ladder, "native").clear
    gc.collect()
    clear([0, FRAMES - 1])
    got, wanted = (Driver(each, spec).step([("a", 0, 0, IDS)])["a"] for each in (backend, kept.rungs[0]))
    assert torch.equal(got, wanted)


def test_a_page_past_a_rungs_last_is_refused():
    ladder = unlike_rungs("int8", "float32")
    backends = load(ladder, "native")
    limit = backends.layout.pagings[0].page_limit
    spec = ladder.rungs[0].model.spec
    Driver(backends.rungs[0], spec, range(limit - 3, limit)).step([("a", 0, 0, IDS[:16])])
    with pytest.raises(ValueError, match="outside the pool"):
        Driver(backends.rungs[0], spec, range(limit - 2, limit + 1)).step([("a", 0, 0, IDS[:16])])
