import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["immediate", "deferred"])
def both_paths(request, monkeypatch):
    """Run a test as on the CPU, and as on an accelerator."""
    monkeypatch.setenv("GRADPDB_DEFER", "1" if request.param == "deferred" else "0")
    return request.param
