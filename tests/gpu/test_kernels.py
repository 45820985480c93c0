"""The Triton back end against its twin, on shapes that the goldens lack."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.architectures import CASES as ARCHITECTURES
from tests.architectures import reference_logits, saved
from tests.backends.contract import CASES, build, check_golden, check_nesting, check_window, ints
from tests.backends.rounded import with_rounded_weights
from tests.gpu.devices import DEVICE, needs_gpu, on_gpu
from tests.gpu.offline import TARGETS
from tests.native.shapes import EVERY_FEATURE
from tierserve.backends.base import Setup
from tierserve.backends.torch_backend import TorchBackend
from tierserve.backends.triton.backend import TritonBackend
from tierserve.backends.triton.check_batches import batches_of, covering_batches
from tierserve.backends.triton.descriptor import Descriptor
from tierserve.backends.triton.startup import TOLERANCE, row_errors
from tierserve.model.config import parse_spec
from tierserve.model.describe import describe
from tierserve.model.presets import PRESETS
from tierserve.model.source import open_model
from tierserve.model.synthetic import random_model

TINY = {"vocab_size": 301, "seq_len": 512, "n_layers": 1, "residual_scale": 1 / 32}
SHAPES = {
    "grouped-queries": {"type": "llama", "base_width": 48, "head_dim": 8, "ffn_hidden": 40}
    | {"n_heads": 6, "n_kv_heads": 2},
    "every-feature": EVERY_FEATURE | {"n_layers": 3, "base_width": 40, "head_dim": 12, "n_heads": 4, "ffn_hidden": 24},
    "layer-norm": {"base_width": 24, "head_dim": 24, "ffn_hidden": 21, "supported": [1, 2]}
    | {"norm": "layer", "trunk_norm": "cumulative", "terminal_norm": "trunk"},
    "no-gate": {"base_width": 104, "head_dim": 104, "ffn_hidden": 236, "supported": [1, 2, 3], "trained": [1, 3]}
    | {"gated_attention": False, "trunk_norm": "block"},
}
SMALL = {"base_width": 16, "head_dim": 16, "ffn_hidden": 16, "supported": [1, 2]}


def twins(config, dtype="float32", max_rows=256):
    """Gains are drawn too: a preset's are all one, which would hide a gain read from the wrong place."""
    model = random_model(parse_spec(config))
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: tensor if tensor.dim() > 1 else 0.5 + torch.rand(tensor.shape, generator=generator)
        for name, tensor in model.weights.items()
    }
    network = describe(replace(model, weights=weights))
    setup = Setup(torch.device(DEVICE), dtype, 4, 8192, max_rows, 256, model.spec.vocab_size)
    backend = TritonBackend(network, setup)
    for memory in (backend.memory.cache, backend.memory.logits, *backend.memory.activations.values()):
        memory.fill_(torch.nan)  # whatever is read before it is written will show
    return backend, TorchBackend(with_rounded_weights(network, dtype), replace(setup, dtype="float32"))


def batches_for(reference, steps):
    """Each step gives the lengths of runs at tiers from the top to the lowest."""
    spec = reference.network.spec
    tiers = np.linspace(len(spec.tiers) - 1, 0, len(steps[0])).round().astype(int)
    runs = [list(zip(tiers, step, strict=False)) for step in steps]
    return batches_of(spec, reference.setup, runs, sum(map(max, steps)))


def relative_error(got, wanted):
    return float(row_errors(got, wanted).max())


def check_alike(backend, reference, batches):
    assert batches
    for batch in batches:
        error = relative_error(backend.forward(batch, None), reference.forward(batch, None))
        assert error < TOLERANCE[backend.memory.dtype] / 2, batch.lengths


@pytest.mark.parametrize("case", ["shell_uneven", *on_gpu(*(case for case in CASES if case != "shell_uneven"))])
def test_mixed_steps_give_the_authors_logits(case):
    check_golden(build(TritonBackend, case, device=DEVICE), case)


@needs_gpu
@pytest.mark.parametrize("case", ["shell", "stairformer"])
def test_tiers_nest(case):
    check_nesting(build(TritonBackend, case, device=DEVICE), tolerance=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "int4", *on_gpu("bfloat16", "int8")])
@pytest.mark.parametrize("shape", SHAPES)
def test_odd_shapes_match_torch(shape, dtype):
    backend, reference = twins(TINY | SHAPES[shape], dtype)
    check_alike(backend, reference, batches_for(reference, [(140, 7), (3, 1)]))


@pytest.mark.parametrize("case", ["phi-4-mini", *on_gpu(*(case for case in ARCHITECTURES if case != "phi-4-mini"))])
def test_an_architecture_matches_transformers_past_its_window_and_original_context(case):
    driver, ids = build(TritonBackend, open_model(str(saved(case)[1])), device=DEVICE), list(range(50))
    logits = [driver.step([("a", 0, start, ids[start:stop])], horizon=50)["a"] for start, stop in ((0, 49), (49, 50))]
    torch.testing.assert_close(torch.cat(logits), reference_logits(case, ids), atol=2e-4, rtol=0)


def test_pages_before_the_window_are_never_read():
    check_window(random_model(parse_spec(TINY | SHAPES["grouped-queries"] | {"windows": [19]})), "triton", DEVICE)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
def test_a_real_cards_tiles_match_torch(monkeypatch, dtype):
    monkeypatch.setattr("tierserve.backends.triton.backend.INTERPRETER", TARGETS[80])
    backend, reference = twins(TINY | SMALL | {"base_width": 48, "ffn_hidden": 40}, dtype)
    check_alike(backend, reference, batches_for(reference, [(20, 3), (1, 1)]))


@needs_gpu
@pytest.mark.parametrize(
    "preset", ["shell-375m-906m", "stairformer-119m-285m", "matformer-119m-285m", "fully-elastic-375m-906m"]
)
@pytest.mark.parametrize("dtype", ["bfloat16", "int4"])
def test_the_papers_shapes_match_torch_at_every_tile_size(preset, dtype):
    backend, reference = twins(PRESETS[preset] | {"n_layers": 2, "residual_scale": 1 / 16}, dtype, 4096)
    check_alike(backend, reference, covering_batches(reference.network.spec, reference.setup))


def test_one_recording_serves_every_mix_of_tiers():
    backend, reference = twins(TINY | SMALL)
    (batch,) = batches_for(reference, [(3, 2, 2)])
    mixes = [ints(tiers) for tiers in ([0, 0, 0], [1, 1, 1], [1, 0, 0])]
    check_alike(
        backend, reference, [replace(batch, tiers=tiers, output_tiers=tiers.repeat(batch.lengths)) for tiers in mixes]
    )


def test_a_step_may_have_no_outputs_or_more_outputs_than_rows():
    backend, reference = twins(TINY | SMALL)
    silent, last = batches_for(reference, [(5,), (1,)])
    for each in (backend, reference):
        assert each.forward(replace(silent, output_rows=ints([]), output_tiers=ints([])), None).shape == (0, 301)
    check_alike(backend, reference, [replace(last, output_rows=ints([0, 0]), output_tiers=ints([1, 0]))])


def test_a_run_may_rewrite_rejected_drafts():
    backend, reference = twins(TINY | SMALL)
    prompt, drafts = batches_for(reference, [(14,), (4,)])
    retry = replace(drafts, starts=drafts.starts + 1, tokens=drafts.tokens[::-1].copy())
    check_alike(backend, reference, [prompt, drafts, retry])


def test_rows_carry_tokens_over_from_the_last_sample():
    backend, reference = twins(TINY | SMALL)
    (batch,) = batches_for(reference, [(1, 1, 1)])
    previous, tokens = torch.tensor([7, 8, 9], device=DEVICE), ints([9, batch.tokens[1], 7])
    got = backend.forward(replace(batch, carried=ints([2, -1, 0])), previous)
    assert relative_error(got, reference.forward(replace(batch, tokens=tokens), None)) < 1e-4


@needs_gpu
def test_steps_launched_far_ahead_give_the_same_bits_as_steps_that_wait():
    """A race between overlapping kernels, or a staging buffer reused too soon, would change some bit."""
    backend, reference = twins(PRESETS["shell-375m-906m"] | {"n_layers": 4}, "bfloat16", 512)
    batches = batches_for(reference, [(130, 90, 70, 40, 20), (1, 100, 1, 60, 3)] + [(1, 1, 1, 1, 1), (1,), (2, 1)] * 30)
    waited = [backend.forward(batch, None).cpu() for batch in batches]
    for _ in range(3):
        backend.memory.cache.fill_(torch.nan)
        torch.cuda._sleep(200_000_000)
        torch.cuda.set_sync_debug_mode("error")
        try:
            ahead = [backend.forward(batch, None).clone() for batch in batches]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert np.all([torch.equal(one.cpu(), other) for one, other in zip(ahead, waited, strict=True)])


def test_an_upload_of_what_changed_leaves_what_a_whole_upload_would():
    spec, rng = parse_spec(TINY | SMALL), np.random.default_rng(0)
    setup = Setup(torch.device(DEVICE), "float32", 1, 512, 64, 64, 301)
    kept, batch = Descriptor(spec, setup, 64, (4, 16)), None
    for _ in range(100):
        if batch is None or rng.random() < 0.3:
            runs = sorted(
                ((rng.integers(2), rng.choice([1, 1, 3, 20])) for _ in range(rng.integers(1, 4))), reverse=True
            )
            (batch,) = batches_of(spec, setup, [runs], rng.choice([32, 48]))
        rows = rng.permutation(8)[: len(batch.tiers)].astype(np.int32) if rng.random() < 0.3 else batch.page_rows
        batch = replace(batch, starts=batch.starts + 1, tokens=rng.permutation(batch.tokens), page_rows=rows)
        whole = Descriptor(spec, setup, 64, (4, 16))
        for each in (kept, whole):
            each.words[each.sections["tokens"]] = -1
            each.upload(batch)
        used = {"output_rows": len(batch.output_rows), "output_tiers": len(batch.output_rows)}
        used |= {f"{kind}_pieces": 4 * int(whole[f"{kind}_count"]) for kind in ("short", "long")}
        for name in whole.sections:
            count = used.get(name, None if name.endswith(("stairs", "count")) else len(batch.tokens))
            assert torch.equal(kept[name][:count], whole[name][:count]), name
