from dataclasses import replace

import pytest
import torch

from tests.backends.contract import ints
from tests.backends.shared_pool import check_shared_pool, llama, unlike_rungs
from tierserve.backends.base import Setup
from tierserve.backends.batch import Batch
from tierserve.backends.choose import choose_backends
from tierserve.backends.kv_pool import KVPool
from tierserve.backends.torch_backend import TorchBackend
from tierserve.errors import TierserveError
from tierserve.model.describe import describe
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.model import LazyWeights

CPU = torch.device("cpu")


def choose(ladder, backend="auto", kv_cache_mb=1):
    return choose_backends(ladder, device="cpu", backend=backend, threads=1, kv_cache_mb=kv_cache_mb)


def unreadable(ladder):
    def read():
        raise AssertionError("A weight was read.")

    models = [
        replace(rung.model, weights=LazyWeights(dict.fromkeys(rung.model.weights, read))) for rung in ladder.rungs
    ]
    return Ladder.of([replace(rung, model=model) for rung, model in zip(ladder.rungs, models, strict=True)])


def test_torch_rungs_in_one_pool_give_the_logits_of_each_alone():
    check_shared_pool(unlike_rungs("bfloat16", "float32", "bfloat16"), "torch", tolerance=1e-5)


def test_clear_zeroes_every_page_of_its_frames_and_no_other():
    pool = KVPool.zeros(unlike_rungs("bfloat16", "float32", "bfloat16").kv_layout(5), CPU)
    pool.memory.fill_(255)
    pool.clear([])
    pool.clear([4, 1])
    assert (pool.memory == 0).sum() == 2 * pool.layout.frame_bytes
    for rung, paging in enumerate(pool.layout.pagings):
        for frame in range(5):
            pages = pool.layers(rung, torch.int16)[:, paging.pages([frame], len(paging.offsets))]
            assert (pages == (0 if frame in (1, 4) else -1)).all()


def test_torch_never_reads_a_stale_page_past_a_runs_end():
    model = llama("one", 1, 2, 1, 16)
    backend = TorchBackend(describe(model), Setup(CPU, "float32", 1, 4, 16, 16, 272))
    backend.cache[:, 3] = torch.nan  # as another rung's bytes may read
    arrays = [0, 0], [16, 0], [1, 1], [[[0, 1]], [[2, 3]]], [5, 6], [-1, -1], [0, 1], [0, 0]
    assert backend.forward(Batch(*map(ints, arrays)), None).isfinite().all()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_bound_is_on_the_whole_pool_and_each_rung_has_its_own_setup(backend):
    small, large = llama("small", 1, 2, 1, 16, vocab_size=260), llama("large", 3, 4, 2, 32, vocab_size=320)
    large = replace(large, vocabulary=llama("padded", 1, 2, 1, 16).vocabulary)
    backends = choose(Ladder.of([Rung(large, "float32"), Rung(small, "bfloat16")]), backend)
    assert 2**20 - backends.layout.frame_bytes < backends.layout.pool_bytes <= 2**20
    low, top = (rung.setup for rung in backends.rungs)
    assert (top.dtype, top.sampled_ids, top.pages) == ("float32", 272, backends.layout.frames)
    assert low == replace(top, dtype="bfloat16", sampled_ids=260, most_tokens=24 * top.most_tokens)


def test_a_pool_larger_than_memory_is_refused_before_any_rung_loads():
    with pytest.raises(TierserveError, match=r"small:int8.*middle:int8.*Give --kv-cache-mb \d+ or less"):
        choose(unreadable(unlike_rungs("int8", "int8")), kv_cache_mb=1e9)
