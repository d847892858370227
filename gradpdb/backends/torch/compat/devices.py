"""What differs between accelerators, and between versions in how to ask."""

import torch

from .lookup import exists

#: Whether any accelerator's stream can say that it is capturing a graph, and not only CUDA's.
HAS_STREAM_CAPTURE_QUERY = exists("Stream.is_capturing")
#: The dispatch keys under which autograd runs, for each sort of device.
AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMPS", "AutogradXPU", "AutogradPrivateUse1")


def is_capturing(device: torch.device) -> bool:
    """While a graph is captured, no kernel runs, and a read by the host is an error."""
    if device.type in ("cpu", "meta"):
        return False
    if device.type == "cuda":
        return bool(torch.cuda.is_current_stream_capturing())
    try:
        return HAS_STREAM_CAPTURE_QUERY and torch.accelerator.current_stream(device).is_capturing()
    except (RuntimeError, ValueError):  # a device with no streams, or none that can capture
        return False
