import pytest


@pytest.fixture(autouse=True)
def nothing_is_left_patched():
    import torch

    from gradpdb.backends.torch.compat import autodiff, training

    def patchable():
        scaler = torch.amp.GradScaler
        return (
            getattr(*autodiff.RUN_BACKWARD),
            scaler.scale,
            scaler.step,
            {**training.BEFORE_UPDATE},
        )

    before = patchable()
    yield
    assert patchable() == before
