import pytest

from tests.backends import not_finite
from tests.backends.contract import build
from tests.gpu.devices import DEVICE, on_gpu
from tests.native.shapes import odd_model
from tierserve.backends.triton.backend import TritonBackend

pytestmark = [pytest.mark.timeout(600), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def test_only_a_broken_row_is_reported():
    not_finite.check_sampler(build(TritonBackend, odd_model("shell"), device=DEVICE).backend.sample, 531, DEVICE)


@pytest.mark.parametrize("dtype", ["float32", *on_gpu("bfloat16", "int4")])
def test_nan_stays_in_its_own_sequence(dtype):
    not_finite.check_containment(TritonBackend, "every feature", dtype, DEVICE)


def test_a_value_that_overflows_shows_though_it_is_not_stored():
    not_finite.check_nothing_is_hidden(TritonBackend, ["blocks.1.attn.qkv.bias"], device=DEVICE)


def test_a_failed_sample_can_be_carried_over():
    not_finite.check_carrying(TritonBackend, DEVICE)
