"""For the no-gradient check: note the lines that replace a parameter, or that clear gradients."""

import functools
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from ....frames import Snapshot
from ....runtime import session
from ....runtime.faults import contained, own_frames_hidden
from ..compat import dispatch, dynamo, training
from ..record import node_stacks
from ..record.patches import patch_eager
from ..record.recording import recording

_MOST_KEPT = 4096


class Replacement(NamedTuple):
    """A line that took a parameter out of its module."""

    owner: "weakref.ref[nn.Module]"
    #: From the owner to the old parameter, and to what was assigned.
    path: str
    attribute: str
    snapshot: Snapshot | None
    #: The old one's storage. Its id alone may have passed to a parameter that was made since.
    storage: "weakref.ref[torch.UntypedStorage]"


class Replacements:
    """What the hooks have seen."""

    def __init__(self) -> None:
        self._by_id: dict[int, Replacement] = {}
        #: The first `zero_grad` since the last backward call: its object, and where.
        self.clearings: dict[int, tuple[weakref.ref[Any], Snapshot | None]] = {}

    def of(self, parameter: Tensor) -> Replacement | None:
        found = self._by_id.get(id(parameter))
        with dispatch.no_torch_function():
            return found if found and found.storage() is parameter.untyped_storage() else None

    def note(self, owner: nn.Module, attribute: str, old: Iterable[tuple[str, Tensor]]) -> None:
        snapshot = node_stacks.capture(2)
        lasting = None if snapshot is None else snapshot.lasting()
        if len(self._by_id) > _MOST_KEPT:
            self._by_id = {key: each for key, each in self._by_id.items() if each.storage()}
        for path, each in old:
            if type(each) is nn.Parameter and each.layout is torch.strided:
                storage = weakref.ref(each.untyped_storage())
                self._by_id[id(each)] = Replacement(
                    weakref.ref(owner), path, attribute, lasting, storage
                )

    def clearing_of(self, parameter: Tensor) -> Snapshot | None:
        for reference, snapshot in self.clearings.values():
            if isinstance(owner := reference(), nn.Module):
                held: list[Tensor] = list(owner.parameters())
            else:
                held = [] if owner is None else training.parameters_of(owner)
            if any(each is parameter for each in held):
                return snapshot
        return None

    def clear(self) -> None:
        self._by_id.clear()
        self.clearings.clear()


def install(undo: ExitStack) -> None:
    undo.callback(modules.register_module_parameter_registration_hook(_parameter_set).remove)
    undo.callback(modules.register_module_module_registration_hook(_module_set).remove)
    for cls in (torch.optim.Optimizer, nn.Module):
        patch_eager(undo, cls, "zero_grad", _noting_place(cls.zero_grad))


def _parameter_set(owner: nn.Module, name: str, new: Tensor | None) -> None:
    if torch.compiler.is_compiling() or session.pauses:
        return
    with contained("noting a new parameter"):
        old = training.module_tables(vars(owner))[1].get(name)
        if old is not None and old is not new:
            recording.feature(Replacements).note(owner, name, [(name, old)])


def _module_set(owner: nn.Module, name: str, new: nn.Module | None) -> None:
    if torch.compiler.is_compiling() or session.pauses:
        return
    with contained("noting a new module"):
        old = training.module_tables(vars(owner))[0].get(name)
        if old is not None and old is not new:
            kept = set(map(id, () if new is None else new.parameters()))  # a wrapper keeps them
            lost = [pair for pair in old.named_parameters(name) if id(pair[1]) not in kept]
            recording.feature(Replacements).note(owner, name, lost)


def _noting_place(zero_grad: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(zero_grad)
    def noting_zero_grad(self: Any, *args: Any, **kwargs: Any) -> None:
        if not (torch.compiler.is_compiling() or session.pauses):
            with contained("noting zero_grad"):
                clearings = recording.feature(Replacements).clearings
                if id(self) not in clearings and len(clearings) < _MOST_KEPT:
                    clearings[id(self)] = weakref.ref(self), node_stacks.capture()
        with own_frames_hidden:
            return zero_grad(self, *args, **kwargs)

    dynamo.hide(noting_zero_grad, and_callees=False)
    return noting_zero_grad
