"""The backend for PyTorch."""

from ...model import Backend, Framework

MARKER_MODULE = "torch.autograd"
FRAMEWORK = Framework("torch", array_module="torch", numpy_names=False)


def load() -> Backend:
    from . import backend

    return backend
