import sys

import pytest


@pytest.fixture(autouse=True)
def nothing_is_left_patched():
    import torch

    from gradpdb.backends.torch.compat import autodiff

    def patchable():
        scaler = torch.amp.GradScaler
        return (
            getattr(*autodiff.RUN_BACKWARD),
            scaler.scale,
            scaler.step,
            {**sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks},
        )

    before = patchable()
    yield
    assert patchable() == before
