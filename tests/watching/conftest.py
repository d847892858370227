import pytest


@pytest.fixture(autouse=True)
def nothing_is_left_patched():
    import torch

    from gradpdb.backends.torch import private

    def patchable():
        scaler = torch.amp.GradScaler
        return getattr(*private.RUN_BACKWARD), scaler.scale, scaler.step, {**private.BEFORE_UPDATE}

    before = patchable()
    yield
    assert patchable() == before
