"""What a call was given and what surrounded it, kept cheaply so that it can be made again."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from ... import frames
from ...model import Absent
from .holding import HeldTensor, evidence, hold_tensor
from .tensors import quiet

_DEEPEST = 4
DEVICES = ("cpu", "cuda")


class Argument(NamedTuple):
    held: Any
    requires_grad: bool


class Surroundings(NamedTuple):
    """What a call depends on, besides its arguments and its modules."""

    grad: bool
    inference: bool
    autocast: dict[str, torch.dtype]
    torch_random: list[Tensor]
    python_random: Any

    @classmethod
    def now(cls) -> "Surroundings":
        on = filter(torch.is_autocast_enabled, DEVICES)
        autocast = {device: torch.get_autocast_dtype(device) for device in on}
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return cls(*modes, autocast, random_state(), random.getstate())


def random_state() -> list[Tensor]:
    """The CPU's generator, then the current GPU's."""
    with quiet():
        states = [torch.get_rng_state()]
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            states.append(torch.cuda.get_rng_state())
    return states


def tensors_in(value: Any, depth: int = _DEEPEST) -> Iterator[Tensor]:
    """Those of an argument list or a result, always in the same order."""
    cls = type(value)
    if issubclass(cls, Tensor):
        yield value
    elif depth:
        members: Any = ()
        if issubclass(cls, (tuple, list)):
            members = (tuple if issubclass(cls, tuple) else list).__iter__(value)
        elif issubclass(cls, dict):
            members = dict.values(value)
        elif hasattr(cls, "__dataclass_fields__") or issubclass(cls, Distribution):
            members = getattr(value, "__dict__", {}).values()
        for member in members:
            yield from tensors_in(member, depth - 1)


def keep(value: Any, copy: bool, depth: int = _DEEPEST) -> Any:
    """Arguments, held as snapshots hold them. With `copy`, safe from writes too."""
    cls = type(value)
    if issubclass(cls, Tensor):
        copied = copy and cls is Tensor
        return Argument(evidence(value) if copied else hold_tensor(value), value.requires_grad)
    if depth and cls in (tuple, list):
        return [cls, [keep(each, copy, depth - 1) for each in value]]
    if depth and issubclass(cls, tuple) and hasattr(cls, "_make"):
        return [cls._make, [keep(each, copy, depth - 1) for each in value]]
    if depth and cls is dict:
        return {key: keep(each, copy, depth - 1) for key, each in value.items()}
    return (frames.hold(value),)


class Unrepeatable(Exception):
    """Why a region cannot be run again, as the end of a sentence."""


def rebuilt(arguments: Any) -> Any:
    """What `keep` was given, as it was then. Tensors come as new leaves."""
    made: dict[int, Tensor] = {}

    def build(kept: Any) -> Any:
        if type(kept) is Argument:
            if type(kept.held) is not HeldTensor:
                raise Unrepeatable("it was given a sparse, sharded or otherwise special tensor")
            if kept.held.is_stale():
                raise Unrepeatable("one of its arguments has been written to since")
            if (tensor := kept.held.tensor()) is None:
                raise Unrepeatable("one of its arguments was not kept (a larger budget keeps it)")
            return made.setdefault(kept.held.identity, tensor.requires_grad_(kept.requires_grad))
        if type(kept) is list:
            return kept[0](map(build, kept[1]))
        if type(kept) is dict:
            return {key: build(each) for key, each in kept.items()}
        value = frames.thawed(kept[0])
        if type(value) is Absent:
            raise Unrepeatable("one of its arguments was not kept")
        return value

    with quiet():
        return build(arguments)


def objects_in(arguments: Any) -> list[Any]:
    """The kept arguments that are no tensors, as far as they are still there."""
    found, queue = [], [arguments]
    for kept in queue:
        if type(kept) in (list, dict):
            queue += kept[1] if type(kept) is list else kept.values()
        elif type(kept) is tuple:
            found.append(frames.thawed(kept[0]))
    return found
