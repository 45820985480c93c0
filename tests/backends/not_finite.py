"""What every back end must do with NaN and infinity: report the row, and let nothing reach another sequence."""

from dataclasses import replace

import torch

from tests.backends.contract import build, draws, ints
from tests.native.shapes import odd_model
from tierserve.backends.batch import Batch
from tierserve.backends.sampling import NOT_FINITE

POISON = 7  # a token whose embedding is NaN


def spoilt(model, name, place, value):
    tensor = model.weights[name].clone()
    tensor[place] = value
    return replace(model, weights={**model.weights, name: tensor})


def samples(driver, logits):
    return driver.backend.sample(logits.to(driver.backend.setup.device), draws(len(logits), 0)).tolist()


def check_sampler(sample, ids, device="cpu"):
    sound = torch.randn(ids, generator=torch.Generator().manual_seed(0))
    logits = sound.repeat(8, 1)
    logits[1] = torch.nan
    logits[2, 0] = logits[3, -1] = torch.nan
    logits[4, ids // 2] = torch.inf
    logits[5] = logits[6, 3:] = -torch.inf  # the second is only a mask
    for settings in ({"temperature": 0}, {}, {"top_k": 5, "top_p": 0.5, "min_p": 0.1}):
        got, wanted = (sample(each.to(device), draws(8, **settings)).tolist() for each in (logits, sound.repeat(8, 1)))
        assert got[:6] == [wanted[0], *[NOT_FINITE] * 5] and 0 <= got[6] < 3 and got[7] == wanted[7]


def check_containment(backend_class, shape, dtype="float32", device="cpu"):
    driver = build(backend_class, spoilt(odd_model(shape), "embed.weight", POISON, torch.nan), dtype, device)
    top, prefix = len(driver.spec.tiers) - 1, list(range(20, 36))

    def step(*runs):
        return driver.step([(name, top, start, ids) for name, start, ids in runs])

    # Each step has a twin of the same shape with no poison, so that even the rounding agrees.
    clean = step(("clean", 0, [*prefix, 1, 2, 3, 4]), ("beside", 0, [1, 2, 3]))
    sick = step(("sick", 0, [*prefix, 1, POISON, 3, 4]), ("beside", 0, [1, 2, 3]))
    assert torch.equal(sick["beside"], clean["beside"])
    assert torch.equal(sick["sick"][:17], clean["clean"][:17])
    assert samples(driver, sick["sick"][17:]) == [NOT_FINITE] * 3
    assert samples(driver, step(("sick", 20, [5]))["sick"]) == [NOT_FINITE]
    # Another request finds the first block in the cache, and gets the second one's page with the NaN still in it.
    assert torch.equal(step(("sick", 16, [9]))["sick"], step(("clean", 16, [9]))["clean"])


def check_nothing_is_hidden(backend_class, names, dtype="float32", device="cpu"):
    """Wherever an activation overflows, no later kernel rounds it back into a number."""
    for name in names:
        driver = build(backend_class, spoilt(odd_model("every feature"), name, -1, torch.inf), dtype, device)
        assert samples(driver, driver.step([("a", 0, 0, [1, 2])])["a"]) == [NOT_FINITE] * 2, name


def check_carrying(backend_class, device="cpu"):
    """An overlapped step is launched before anyone has seen that the last one failed."""
    backend = build(backend_class, odd_model("llama"), device=device).backend
    arrays = [0, 0], [0, 0], [1, 1], [[[0], [1]], [[2], [3]]], [0, 5], [0, 1], [0, 1], [0, 0]
    batch = Batch(*map(ints, arrays))
    wanted = backend.forward(replace(batch, carried=ints([-1, -1])), None).clone()
    assert torch.equal(backend.forward(batch, torch.tensor([NOT_FINITE, 5], device=device)), wanted)
