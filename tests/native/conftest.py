import pytest

from tierserve.backends.native._kernels import instruction_sets


@pytest.fixture(params=instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("TIERSERVE_ISA", request.param)
    return request.param
