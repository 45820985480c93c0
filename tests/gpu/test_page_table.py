"""The device's page table, which takes only the rows that changed, agrees with the scheduler's at every step."""

import random
from dataclasses import replace

import pytest
import torch

from tests.backends.contract import GOLDEN
from tests.engine.driving import make_engine, request, run
from tests.gpu.devices import DEVICE
from tierserve.backends.triton.page_table import PageTable
from tierserve.model.kv_layout import blocks_for
from tierserve.model.source import open_model


@pytest.mark.parametrize("settings", [{}, {"pages": 80}, {"rows": 7}, {"speculate": "on"}], ids=str)
def test_through_chunks_shared_prefixes_preemption_and_drafts(settings):
    rng, engine, kept = random.Random(0), make_engine(**settings), []
    backend, spec = engine.backends.rungs[0], open_model(str(GOLDEN / "shell")).spec
    table, forward = PageTable(spec, replace(backend.setup, device=torch.device(DEVICE))), backend.forward

    def checked(batch, previous):
        before = table.pages.clone()
        table.upload(batch)
        kept.append(torch.equal(before, table.pages))
        for row, tier, end in zip(batch.page_rows, batch.tiers, batch.starts + batch.lengths, strict=True):
            used = row, slice(spec.tiers[tier].kv_heads), slice(blocks_for(end))
            assert table.pages[used].tolist() == batch.pages[used].tolist()
        return forward(batch, previous)

    backend.forward, opening = checked, rng.choices(range(200), k=40)
    for _ in range(3):
        run(engine, [request(opening[: rng.randint(1, 40)], rng.randrange(5), rng.randint(1, 23)) for _ in range(8)])
    assert any(kept)
