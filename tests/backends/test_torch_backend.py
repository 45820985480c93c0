import pytest

from tests.backends.contract import CASES, build, check_golden, check_nesting
from tierserve.backends.torch_backend import TorchBackend


@pytest.mark.parametrize("case", CASES)
def test_mixed_steps_give_the_authors_logits(case):
    check_golden(build(TorchBackend, case), case)


def test_bfloat16_stays_near_the_authors_logits():
    check_golden(build(TorchBackend, "shell", "bfloat16"), "shell", tolerance=0.8)


@pytest.mark.parametrize("case", ["shell", "shell_uneven", "stairformer"])
def test_tiers_nest(case):
    check_nesting(build(TorchBackend, case), tolerance=1e-4)
