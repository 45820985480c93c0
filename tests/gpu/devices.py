import pytest
import torch

from tests.skips import NO_GPU

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason=NO_GPU)


def on_gpu(*values):
    """Parameters that the interpreter would take too long over."""
    return [pytest.param(value, marks=needs_gpu) for value in values]
