"""The backend for PyTorch."""

from ...model import Framework

MARKER_MODULE = "torch.autograd"
FRAMEWORK = Framework("torch", array_module="torch", numpy_names=False)
