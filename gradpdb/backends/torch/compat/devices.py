"""What differs between accelerators, and between versions in how to ask."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from .lookup import exists, optional

#: Whether any accelerator's stream can say that it is capturing a graph, and not only CUDA's.
HAS_STREAM_CAPTURE_QUERY = exists("Stream.is_capturing")
#: The dispatch keys under which autograd runs, for each sort of device.
AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMPS", "AutogradXPU", "AutogradPrivateUse1")
#: `torch.accelerator.current_stream` without its parsing of arguments, which would cost each op.
_current_stream = optional("_C._accelerator_getStream")
_accelerator = optional("_C._accelerator_getAccelerator")

#: None for a device that has no streams, such as the CPU.
Stream = torch.Stream | None


def stream_of(tensor: torch.Tensor) -> Stream:
    """The stream on which this thread's next op on that tensor will run."""
    if tensor.is_cpu or _current_stream is None:
        return None
    try:
        return _current_stream(tensor.get_device())  # type: ignore[no-any-return]
    except RuntimeError:  # its device is not torch's current sort of accelerator
        return None


def stream_on(device: torch.device) -> Stream:
    if _current_stream is None or device.type != accelerator_type():
        return None
    try:
        return _current_stream(device.index or 0)  # type: ignore[no-any-return]
    except RuntimeError:  # a device with no streams
        return None


def is_capturing(stream: Stream) -> bool:
    """While a graph is captured, no kernel runs, and a read by the host is an error."""
    if stream is None:
        return False
    try:
        if HAS_STREAM_CAPTURE_QUERY:
            return stream.is_capturing()
        return stream.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # a device that cannot capture
        return False


def current_beside(stream: torch.Stream) -> torch.Stream:
    """This thread's current stream on the same device."""
    return torch.accelerator.current_stream(stream.device_index)


@contextmanager
def running_on(stream: Stream) -> Iterator[None]:
    if stream is None or (before := current_beside(stream)) == stream:
        yield
        return
    selected = torch.accelerator.current_stream()  # setting a stream also selects its device
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)
        torch.accelerator.set_stream(selected)


def accelerator_type() -> str | None:
    """The sort of accelerator that this torch has, whether or not the machine has one."""
    try:
        device = torch.device("cuda") if _accelerator is None else _accelerator()
    except RuntimeError:  # where later versions give None, torch 2.6 raises
        return None
    return None if device is None or device.type == "cpu" else device.type


def autocast_types() -> tuple[str, ...]:
    return _autocast_types(accelerator_type())


@cache
def _autocast_types(kind: str | None) -> tuple[str, ...]:
    return ("cpu", kind) if kind and torch.amp.is_autocast_available(kind) else ("cpu",)


def current() -> list[torch.device]:
    """The accelerator's current device, once the program has begun to use it."""
    kind = accelerator_type()
    module: Any = getattr(torch, kind, None) if kind else None
    if kind and hasattr(module, "is_initialized") and module.is_initialized():
        return [torch.device(kind, module.current_device())]
    return []
