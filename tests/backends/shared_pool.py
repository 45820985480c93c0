"""The check that every back end must pass with a ladder: rungs that share a pool compute as each does alone."""

import random
from dataclasses import replace

import torch

from tests.backends.contract import Driver
from tierserve.backends.base import Setup
from tierserve.backends.choose import build_backends
from tierserve.model.config import parse_spec
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.synthetic import random_model

FRAMES = 48


def llama(name, layers, heads, kv_heads, head_dim, vocab_size=272):
    shape = {"n_layers": layers, "n_heads": heads, "n_kv_heads": kv_heads, "head_dim": head_dim}
    spec = parse_spec(shape | {"type": "llama", "vocab_size": vocab_size, "base_width": 48, "ffn_hidden": 40})
    return replace(random_model(spec), name=name)


def unlike_rungs(*dtypes):
    """No two have the same depth, head size or number of KV heads."""
    models = [llama("small", 1, 3, 3, 16), llama("middle", 2, 4, 2, 24), llama("large", 3, 4, 1, 32)]
    return Ladder.of([Rung(model, dtype) for model, dtype in zip(models, dtypes, strict=False)])


def load(ladder, name, device="cpu", frames=FRAMES, rows=64):
    return build_backends(ladder, Setup(torch.device(device), "float32", 2, frames, rows, rows, 272), name)


def drivers_on(backends, ladder, frames):
    """A driver for each rung, on the pages of that rung's `frames`."""
    return [
        Driver(backend, rung.model.spec, paging.pages(own, len(own) * len(paging.offsets)))
        for backend, rung, paging, own in zip(
            backends.rungs, ladder.rungs, backends.layout.pagings, frames, strict=True
        )
    ]


def check_shared_pool(ladder, name, tolerance, device="cpu", chunks=(19, 1, 14)):
    """The rungs take turns, on neighbouring frames. Then the frames change hands, and they do it again."""
    backends, count, rng = load(ladder, name, device), len(ladder.rungs), random.Random(0)
    steps, start = [], 0
    for length in chunks:
        steps.append([(sequence, 0, start, rng.choices(range(272), k=length)) for sequence in "ab"])
        start += length
    wanted = []
    for rung in ladder.rungs:
        alone = Driver(load(Ladder.of([rung]), name, device).rungs[0], rung.model.spec)
        wanted.append([alone.step(runs) for runs in steps])

    assert [backend.name for backend in backends.rungs] == [name] * count
    for turn in range(2):
        drivers = drivers_on(backends, ladder, [range((rung + turn) % count, FRAMES, count) for rung in range(count)])
        for index, runs in enumerate(steps):
            for driver, expected in zip(drivers, wanted, strict=True):
                torch.testing.assert_close(driver.step(runs), expected[index], atol=tolerance, rtol=0)
        backends.clear(list(range(FRAMES)))
