"""What a call was given and what surrounded it, kept cheaply so that it can be made again."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from .... import frames
from ....model import Absent
from ....model.findings.doubts import CannotRerunError, Obstacle
from ..compat import devices
from ..record.holding import HeldTensor, evidence, hold_tensor
from ..tensors import quiet
from .random_state import RandomStates, global_generators

_DEEPEST = 4


class _KeptTensor(NamedTuple):
    """A tensor among the arguments that `keep` was given."""

    held: object
    requires_grad: bool


class Modes(NamedTuple):
    """This thread's switches for autograd and autocast."""

    grad: bool
    inference: bool
    autocast: dict[str, torch.dtype]

    @classmethod
    def now(cls) -> "Modes":
        on = filter(torch.is_autocast_enabled, devices.autocast_types())
        autocast = {device: torch.get_autocast_dtype(device) for device in on}
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    def enter(self, undo: ExitStack, caches_casts: bool | None = None) -> None:
        """Set them until `undo` closes."""
        undo.enter_context(torch.inference_mode(self.inference))
        undo.enter_context(torch.set_grad_enabled(self.grad))
        for device in devices.autocast_types():
            on, dtype = device in self.autocast, self.autocast.get(device)
            if on or torch.is_autocast_enabled(device):
                undo.enter_context(torch.autocast(device, dtype, on, caches_casts))


class Surroundings(NamedTuple):
    """What a call depends on, besides its arguments and its modules."""

    modes: Modes
    random: RandomStates

    @classmethod
    def now(cls) -> "Surroundings":
        # This runs at every call, and numpy's state is slow to read once it has changed.
        return cls(Modes.now(), RandomStates(global_generators(numpy=False)))

    def enter(self, undo: ExitStack) -> None:
        """Set the modes until `undo` closes. The generators are wound back, and stay so."""
        self.modes.enter(undo, caches_casts=False)
        self.random.restore()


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
        return _KeptTensor(evidence(value) if copied else hold_tensor(value), value.requires_grad)
    if depth and cls in (tuple, list):
        return [cls, [keep(each, copy, depth - 1) for each in value]]
    if depth and issubclass(cls, tuple) and hasattr(cls, "_make"):
        return [cls._make, [keep(each, copy, depth - 1) for each in value]]
    if depth and cls is dict:
        return {key: keep(each, copy, depth - 1) for key, each in value.items()}
    return (frames.hold(value),)


def rebuilt(arguments: Any) -> Any:
    """What `keep` was given, as it was then. Tensors come as new leaves."""
    made: dict[int, Tensor] = {}

    def build(kept: Any) -> Any:
        if type(kept) is _KeptTensor:
            if type(kept.held) is not HeldTensor:
                raise CannotRerunError(Obstacle.SPECIAL_ARGUMENT)
            if kept.held.is_stale():
                raise CannotRerunError(Obstacle.ARGUMENT_OVERWRITTEN)
            if (tensor := kept.held.tensor()) is None:
                raise CannotRerunError(Obstacle.ARGUMENT_OVER_BUDGET)
            return made.setdefault(kept.held.identity, tensor.requires_grad_(kept.requires_grad))
        if type(kept) is list:
            return kept[0](map(build, kept[1]))
        if type(kept) is dict:
            return {key: build(each) for key, each in kept.items()}
        value = frames.thawed(kept[0])
        if type(value) is Absent:
            raise CannotRerunError(Obstacle.ARGUMENT_NOT_KEPT)
        return value

    with quiet():
        return build(arguments)


def objects_in(arguments: Any) -> list[object]:
    """The kept arguments that are no tensors, as far as they are still there."""
    found, queue = [], [arguments]
    for kept in queue:
        if type(kept) in (list, dict):
            queue += kept[1] if type(kept) is list else kept.values()
        elif type(kept) is tuple:
            found.append(frames.thawed(kept[0]))
    return found
