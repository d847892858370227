"""The backend for HIPS autograd."""

from ...model import Backend, Framework

MARKER_MODULE = "autograd.core"
FRAMEWORK = Framework("autograd", array_module="np", numpy_names=True)


def load() -> Backend:
    from . import backend

    return backend
