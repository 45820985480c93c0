"""A request whose logits turn non-finite fails alone, on every path that a token can take."""

import pytest
import torch

from tests.backends.contract import GOLDEN
from tests.backends.not_finite import spoilt
from tests.engine.driving import Transcript, ladder_engine, make_engine, request, run
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.source import open_model
from tierserve.scheduling.messages import Sampling

SICK, SOUND = list(b"The cat sat"), list(b"A dog")
HOT = Sampling(temperature=3, seed=1)


@pytest.mark.parametrize("settings", [{}, {"speculate": "on"}, {"rows": 3}], ids=str)
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("fields", [{}, {"top_logprobs": 1}, {"top_logprobs": 0, "score_prompt": True}], ids=str)
@pytest.mark.parametrize("in_prompt", [False, True])
def test_it_ends_with_an_error_after_its_last_sound_token(settings, overlap, fields, in_prompt):
    def requests():
        return [request(SICK, 4, 12, sampling=HOT, **fields), request(SOUND, 2, 12)]

    sick, sound = (answer.ids for answer in run(make_engine(), requests()))
    written = next(n for n in range(4, 11) if sick[n] not in [*sick[:n], *sound, *SICK, *SOUND]) + 1
    poison, written = (ord("c"), 0) if in_prompt else (sick[written - 1], written)
    model = spoilt(open_model(str(GOLDEN / "shell")), "embed.weight", poison, torch.nan)
    engine = ladder_engine(Ladder.of([Rung(model, "float32")]), **settings)
    engine.overlap = overlap
    engine.submit(asked := requests())
    failed, beside = Transcript(engine, lambda: False).finish(asked)
    assert (failed.ids, failed.ending.reason, failed.ending.not_finite) == (sick[:written], "error", True)
    assert (beside.ids, beside.ending.reason) == (sound, "length")
