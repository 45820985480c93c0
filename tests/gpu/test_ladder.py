import pytest
import torch

from tests.backends.contract import draws, ints
from tests.backends.shared_pool import check_shared_pool, load, unlike_rungs
from tests.gpu.devices import DEVICE
from tierserve.backends.batch import Batch
from tierserve.backends.triton import backend
from tierserve.errors import KernelFault


@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("int4", "int8")])
def test_rungs_in_one_pool_give_the_logits_of_each_alone(dtypes):
    check_shared_pool(unlike_rungs(*dtypes), "triton", 1e-5, DEVICE, chunks=(17, 1))


def test_the_check_leaves_the_pool_empty_and_a_token_carries_from_one_rung_to_another():
    backends = load(unlike_rungs("bfloat16", "float32"), "triton", DEVICE, frames=8)
    assert not any(rung.memory.cache.any() for rung in backends.rungs)

    def step(rung, token, previous=None):
        pages = [[[page] for page in backends.layout.pagings[rung].pages([rung, rung + 2, rung + 4], 3 - rung)]]
        arrays = [0], [0], [1], pages, [token], [-1 if previous is None else 0], [0], [0]
        return backends.rungs[rung].forward(Batch(*map(ints, arrays)), previous).clone()

    sampled = backends.rungs[0].sample(step(0, 5), draws(1))
    token = int(sampled)
    assert torch.equal(step(1, (token + 1) % 272, sampled), step(1, token))


def test_a_fault_in_any_rung_fails_the_check(monkeypatch, caplog):
    sound = backend.TritonBackend.forward

    def forward(self, batch, previous):
        return sound(self, batch, previous) * (-1 if self.setup.dtype == "float32" else 1)

    monkeypatch.setattr(backend.TritonBackend, "forward", forward)
    with pytest.raises(KernelFault):
        load(unlike_rungs("bfloat16", "float32"), "triton", DEVICE)
    assert "in float32, logits differ" in caplog.text
