import pytest

from tierserve.backends.native._kernels import instruction_sets


@pytest.fixture(params=["avx512", "avx2", "portable"])
def instruction_set(request, monkeypatch):
    if request.param not in instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv("TIERSERVE_ISA", request.param)
    return request.param
