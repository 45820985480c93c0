import random
from functools import cache

import pytest
import torch

from tests.backends.contract import CASES, build, check_golden, check_nesting, ints
from tests.backends.rounded import with_rounded_weights
from tests.native.shapes import NESTED, SHAPES, odd_model
from tierserve.backends.batch import Batch
from tierserve.backends.native._kernels import instruction_sets
from tierserve.backends.native.backend import NativeBackend
from tierserve.backends.torch_backend import TorchBackend
from tierserve.errors import TierserveError

DTYPES = ["float32", "bfloat16", "int8", "int4"]
# Relative to the logits' own size. bfloat16 rounds to 2^-9, and int8 and int4 round their inputs to about 2^-7, some
# twenty times in two layers. The twin has the same rounded weights.
TOLERANCES = {"float32": 1e-5, "bfloat16": 0.015, "int8": 0.04, "int4": 0.04}


def sequences(model):
    """One for each tier. The widest fills more than a band of rows."""
    rng, top = random.Random(0), len(model.spec.tiers) - 1
    lengths = [150 if tier == top else 19 + 18 * tier for tier in range(top + 1)]
    return [(f"at {tier}", tier, 0, rng.choices(range(531), k=length)) for tier, length in enumerate(lengths)]


@cache
def twin_logits(shape, dtype):
    def twin(network, setup):
        return TorchBackend(with_rounded_weights(network, dtype), setup)

    return build(twin, odd_model(shape)).step(sequences(odd_model(shape)))


@pytest.mark.parametrize("case", CASES)
def test_mixed_steps_give_the_authors_logits(instruction_set, case):
    check_golden(build(NativeBackend, case, threads=2), case)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_odd_shapes_match_the_torch_twin(instruction_set, shape, dtype):
    driver = build(NativeBackend, odd_model(shape), dtype)
    assert driver.backend.instruction_set == instruction_set
    for name, logits in driver.step(sequences(odd_model(shape))).items():
        wanted = twin_logits(shape, dtype)[name]
        assert (logits - wanted).norm() < TOLERANCES[dtype] * wanted.norm()
        assert (logits - wanted).abs().max() < 20 * TOLERANCES[dtype] * wanted.std()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_no_bit_depends_on_batching_chunking_threads_or_stale_pages(instruction_set, shape, dtype):
    model, rng = odd_model(shape), random.Random(1)
    runs = sequences(model)
    alone = build(NativeBackend, model, dtype, threads=1)
    wanted = {run[0]: alone.step([run])[run[0]] for run in runs}

    shared = build(NativeBackend, model, dtype, threads=3)
    shared.step([(name, tier, 0, ids[::-1]) for name, tier, _, ids in runs])
    done = dict.fromkeys(wanted, 0)
    while waiting := [run for run in runs if done[run[0]] < len(run[3])]:
        starts = {name: max(0, done[name] - rng.choice([0, 0, 2])) for name in done}  # some rewrite, as drafts do
        chunks = [
            (name, tier, starts[name], ids[starts[name] : done[name] + rng.choice([1, 1, 2, 3, 5, 7, 10, 13, 33])])
            for name, tier, _, ids in rng.sample(waiting, rng.randint(1, len(waiting)))
        ]
        for name, logits in shared.step(chunks).items():
            done[name] = starts[name] + len(logits)
            assert torch.equal(logits, wanted[name][starts[name] : done[name]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", [*map(odd_model, NESTED), "shell", "shell_uneven"], ids=[*NESTED, "golden", "uneven"])
def test_tiers_nest_to_the_bit(instruction_set, case, dtype):
    check_nesting(build(NativeBackend, case, dtype, threads=2), tolerance=0)


def two_runs(**changes):
    arrays = {"tiers": [1, 0], "starts": [0, 0], "lengths": [2, 1], "pages": ints(range(42)).reshape(2, 21, 1)}
    arrays |= {"tokens": [1, 2, 3], "carried": [-1] * 3, "output_rows": [1, 2], "output_tiers": [1, 0]}
    return Batch(**{name: ints(values) for name, values in (arrays | changes).items()})


def test_a_step_may_have_no_outputs_and_may_carry_a_token():
    backend = build(NativeBackend, odd_model("shell")).backend
    assert backend.forward(two_runs(output_rows=[], output_tiers=[]), None).shape == (0, 531)
    wanted = backend.forward(two_runs(), None).clone()
    assert torch.equal(backend.forward(two_runs(tokens=[1, 2, 0], carried=[-1, -1, 1]), torch.tensor([9, 3])), wanted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tiers": [0, 1]}, "sorted"),
        ({"tiers": [3, 0]}, "tier is unknown"),
        ({"starts": [0]}, "differ in length"),
        ({"starts": [15, 0]}, "past its pages"),
        ({"lengths": [1, 1]}, "add up"),
        ({"lengths": [2, 2]}, "add up"),
        ({"tokens": [1, 2, 531]}, "vocabulary"),
        ({"tokens": [1] * 257}, "more rows"),
        ({"pages": [[[1024]] * 21] * 2}, "outside the pool"),
        ({"pages": [[[0]]] * 2}, "some heads"),
        ({"pages": [[[0]] * 21]}, "no pages"),
        ({"output_rows": [1, 3]}, "names no row"),
        ({"output_tiers": [1, 1]}, "above its row"),
        ({"output_rows": [0] * 257, "output_tiers": [0] * 257}, "more outputs"),
    ],
)
def test_a_bad_batch_is_refused_and_the_next_one_runs(changes, message):
    backend = build(NativeBackend, odd_model("shell")).backend
    wanted = backend.forward(two_runs(), None).clone()
    with pytest.raises(ValueError, match=message):
        backend.forward(two_runs(**changes), None)
    assert torch.equal(backend.forward(two_runs(), None), wanted)


@pytest.mark.parametrize("name", sorted({"mmx", "avx512", "avx-vnni", "neon-i8mm"} - set(instruction_sets())))
def test_an_instruction_set_that_the_processor_lacks_is_refused_with_those_that_it_has(monkeypatch, name):
    monkeypatch.setenv("TIERSERVE_ISA", name)
    with pytest.raises(TierserveError, match=f"TIERSERVE_ISA.*{name}.*{', '.join(instruction_sets())}"):
        build(NativeBackend, odd_model("shell"))
