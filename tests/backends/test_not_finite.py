import pytest

from tests.backends import not_finite
from tests.native.shapes import odd_model
from tierserve.backends.sampling import sample
from tierserve.backends.torch_backend import TorchBackend

pytestmark = pytest.mark.timeout(120)


def test_only_a_broken_row_is_reported():
    not_finite.check_sampler(sample, 531)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4"])
@pytest.mark.parametrize("shape", ["shell", "every feature"])
def test_nan_stays_in_its_own_sequence(shape, dtype):
    not_finite.check_containment(TorchBackend, shape, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_overflow_anywhere_shows(dtype):
    vectors = [name for name, tensor in odd_model("every feature").weights.items() if tensor.dim() == 1]
    not_finite.check_nothing_is_hidden(TorchBackend, vectors, dtype)


def test_a_failed_sample_can_be_carried_over():
    not_finite.check_carrying(TorchBackend)
