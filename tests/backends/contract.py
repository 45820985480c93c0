"""Drives any back end by hand, with no engine, and holds the checks that all of them must pass."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from tierserve.backends.base import Setup
from tierserve.backends.batch import Batch, SamplingBatch
from tierserve.backends.choose import build_backends
from tierserve.backends.sampling import noise_keys
from tierserve.model.describe import describe
from tierserve.model.kv_layout import PAGE_TOKENS
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.source import open_model
from tierserve.scheduling.messages import Sampling

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = ["shell", "shell_uneven", "stairformer", "standalone", "matformer", "matformer_hub", "fully_elastic"]


def ints(values):
    return np.array(values, dtype=np.int32)


def build(backend_class, case, dtype="float32", device="cpu", threads=1):
    """`case` is a golden's name or an opened model."""
    model = open_model(str(GOLDEN / case)) if isinstance(case, str) else case
    setup = Setup(torch.device(device), dtype, threads, 1024, 256, 256, model.vocabulary.size)
    return Driver(backend_class(describe(model), setup), model.spec)


class Driver:
    """Gives each named sequence scattered pages of its own."""

    def __init__(self, backend, spec, pages=None):
        self.backend, self.spec, self.tables = backend, spec, {}
        self.free = np.random.default_rng(0).permutation(pages or backend.setup.pages).tolist()

    def step(self, runs, read_at=None, horizon=0):
        """Runs (name, tier, start, ids) together, and gives every row's logits by name, at `read_at` if given."""
        runs = sorted(runs, key=lambda run: -run[1])
        names, tiers, starts, ids = zip(*runs, strict=True)
        lengths = [len(each) for each in ids]
        blocks = max(-(-(start + length) // PAGE_TOKENS) for start, length in zip(starts, lengths, strict=True))
        pages = ints([self._pages(name, blocks) for name in names]).transpose(0, 2, 1).copy()
        rows = sum(lengths)
        output_tiers = np.repeat(tiers, lengths) if read_at is None else [read_at] * rows
        tokens = [token for each in ids for token in each]
        batch = Batch(
            *map(ints, (tiers, starts, lengths)),
            pages,
            *map(ints, (tokens, [-1] * rows, range(rows), output_tiers)),
            ints([horizon] * len(runs)),
        )
        return dict(zip(names, self.backend.forward(batch, None).cpu().clone().split(lengths), strict=True))

    def _pages(self, name, blocks):
        table = self.tables.setdefault(name, [])
        while len(table) < blocks:
            table.append([self.free.pop() for _ in range(self.spec.tiers[-1].kv_heads)])
        return table[:blocks]


def check_golden(driver, case, tolerance=5e-4):
    """All tiers share ragged steps, of chunks and of single tokens, and each gives the authors' logits.

    The mean error must be ten times under the tolerance.
    """
    expected = load_file(GOLDEN / case / "expected.safetensors")
    ids = expected["input_ids"].tolist()
    got = {tier: [] for tier in driver.spec.tiers}
    for step in range(4):
        runs = []
        for tier in got:
            cuts = [0, 17 + tier.index, 18 + tier.index, 47, 48] if tier.index % 2 else [0, 1, 30, 33, 48]
            runs.append((tier.name, tier.index, cuts[step], ids[tier.index % 2][cuts[step] : cuts[step + 1]]))
        logits = driver.step(runs)
        for tier, parts in got.items():
            parts.append(logits[tier.name])
    for tier, parts in got.items():
        wanted = expected[f"logits.{tier.name}"][tier.index % 2]
        torch.testing.assert_close(torch.cat(parts), wanted, atol=tolerance, rtol=0)
        assert (torch.cat(parts) - wanted).abs().mean() < tolerance / 10


def check_nesting(driver, tolerance):
    """A wide pass gives low's logits too, and leaves KV that low can continue from."""
    ids, top = list(range(40, 64)), len(driver.spec.tiers) - 1
    alone = driver.step([("low", 0, 0, ids)])["low"]
    read = driver.step([("wide", top, 0, ids[:20])], read_at=0)["wide"]
    moved = driver.step([("wide", 0, 20, ids[20:])])["wide"]
    torch.testing.assert_close(torch.cat([read, moved]), alone, atol=tolerance, rtol=0)


def check_window(model, backend, device="cpu"):
    """For a model whose windows are all under 30. NaN in the pages before them would show even under a mask."""
    backends = build_backends(
        Ladder.of([Rung(model, "float32")]), Setup(torch.device(device), "float32", 1, 32, 64, 64, 9), backend
    )
    driver, ids = Driver(backends.rungs[0], model.spec), list(range(64))
    assert driver.backend.name == backend
    wanted = driver.step([("a", 0, 0, ids)])["a"]
    pool = backends.clear.__self__
    pool.layers(0, torch.float32)[:, np.ravel(driver.tables["a"][:2]).tolist()] = torch.nan
    torch.testing.assert_close(driver.step([("a", 0, 61, ids[61:])])["a"], wanted[61:], atol=1e-4, rtol=0)


def draws(count, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    return SamplingBatch(
        np.full(count, temperature, np.float32),
        np.full(count, top_k, np.int32),
        np.full(count, top_p, np.float32),
        np.full(count, min_p, np.float32),
        noise_keys(np.array([Sampling().noise_seed]), np.arange(count)),
    )
