import pytest

from tests.backends import not_finite
from tests.backends.contract import build
from tests.native.shapes import odd_model
from tierserve.backends.native.backend import NativeBackend

DTYPES = ["float32", "bfloat16", "int8", "int4"]


def test_only_a_broken_row_is_reported(instruction_set):
    not_finite.check_sampler(build(NativeBackend, odd_model("shell")).backend.sample, 531)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", ["shell", "every feature"])
def test_nan_stays_in_its_own_sequence(instruction_set, shape, dtype):
    not_finite.check_containment(NativeBackend, shape, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_overflow_anywhere_shows(instruction_set, dtype):
    weights = odd_model("every feature").weights
    vectors = [name for name, tensor in weights.items() if tensor.dim() == 1 and not name.startswith("blocks.0")]
    not_finite.check_nothing_is_hidden(NativeBackend, vectors, dtype)


def test_a_failed_sample_can_be_carried_over():
    not_finite.check_carrying(NativeBackend)
