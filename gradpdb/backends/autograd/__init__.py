"""The backend for HIPS autograd."""

from ...model import Framework

MARKER_MODULE = "autograd.core"
FRAMEWORK = Framework("autograd", array_module="np", numpy_names=True)
