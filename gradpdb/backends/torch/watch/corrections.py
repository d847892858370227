"""Find what the user has changed in the frames at the prompt, and carry it over to the real step.

Those frames are a replay's snapshots. A change to a live object needs no help. An assignment does,
and so does a change to a small container, which a snapshot has copied.
"""

import inspect
import sys
from collections import UserDict
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....model import Failure, Frame
from ....model.mending import Edit, Fate, Shown
from ..replay.holders import UNBOUND, write_variable
from ..replay.object_state import has_same_bits
from ..replay.reach import THOROUGH
from ..replay.sorts import is_copyable
from ..replay.sources import Take
from ..tensors import quiet
from .shown_copies import ShownCopy, copies_in
from .step import TrainingStep

_MOST_ITEMS, _DEEPEST, _LARGEST = 64, 3, 2**27
Path = tuple[object, ...]


class Correction(NamedTuple):
    """One variable of a shown frame."""

    frame: Frame
    name: str
    value: object
    #: Whether the name was assigned to. Otherwise its value was changed in place.
    is_assigned: bool
    #: The tensors and arrays in it that were replaced, each with what replaced it.
    replaced: list[tuple[object, object]]
    #: The containers in it that have changed otherwise.
    containers: list[ShownCopy]


class Baseline:
    """What the frames of a failure held when the prompt opened on it."""

    def __init__(self, failure: Failure) -> None:
        self._values: dict[tuple[Frame, str], object] = {}
        self._arrays: dict[tuple[Frame, str], dict[Path, object]] = {}
        self._containers: dict[tuple[Frame, str], list[ShownCopy]] = {}
        #: By the id of an array that `_arrays` keeps alive.
        self._copies: dict[int, Any] = {}
        for frame in failure.culprit.stack if failure.culprit else failure.call:
            for name, value in frame.locals.items():
                self._note(frame, name, value)

    def _note(self, frame: Frame, name: str, value: object) -> None:
        self._values[frame, name] = value
        self._containers[frame, name] = list(copies_in(value))
        self._arrays[frame, name] = arrays = dict(_arrays_in((), value))
        with quiet():
            for each in arrays.values():
                if each.nbytes <= _LARGEST and not getattr(each, "requires_grad", False):
                    is_tensor = isinstance(each, Tensor)
                    self._copies[id(each)] = each.to("cpu", copy=True) if is_tensor else each.copy()

    def corrections(self, shown: Sequence[Shown]) -> list[Correction]:
        """Each is reported once."""
        found = []
        for frame, variables in shown:
            for name, value in variables.items():
                old = self._values.get((frame, name), frame.locals.get(name, UNBOUND))
                before = self._arrays.get((frame, name)) or dict(_arrays_in((), old))
                now = dict(_arrays_in((), value))
                replaced = [(a, now[p]) for p, a in before.items() if now.get(p, a) is not a]
                changed = [c for c in self._containers.get((frame, name), ()) if c.has_changed()]
                is_assigned = value is not old
                if is_assigned or replaced or changed or any(map(self._is_written, now.values())):
                    found.append(Correction(frame, name, value, is_assigned, replaced, changed))
        for each in found:
            self._note(each.frame, each.name, each.value)
        return found

    def _is_written(self, array: Any) -> bool:
        if (copy := self._copies.get(id(array))) is None:
            return False
        if isinstance(array, Tensor):
            return not has_same_bits(array, copy)
        return bool(array.tobytes() != copy.tobytes())


def _arrays_in(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    cls = type(value)
    if cls is np.ndarray or (cls is torch.Tensor and is_copyable(value)):
        yield path, value
    elif (
        issubclass(cls, dict | list | tuple) and len(path) < _DEEPEST and len(value) <= _MOST_ITEMS
    ):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays_in((*path, key), member)


def apply(correction: Correction, step: TrainingStep, takes: Sequence[Take]) -> Edit | None:
    """None for what needs no carrying over: a live object, or a name of the user's own choosing."""
    frame, name = correction.frame, correction.name
    used = Edit(Fate.USED, name)
    hits: list[object] = []
    for old, new in correction.replaced:
        step.args, step.kwargs = _swapped((step.args, step.kwargs), old, new, hits)
        for take in takes:
            take.item = _swapped(take.item, old, new, hits)
    if correction.containers and not correction.is_assigned:
        return apply_to_containers(correction, step)
    if hits or _set_argument(correction, step):
        return used
    if not correction.is_assigned:
        return None
    if _set_outer_variable(correction, step):
        return used
    return Edit(Fate.COMPUTED, name) if name in frame.locals else None


def apply_to_containers(correction: Correction, step: TrainingStep) -> Edit:
    reach = step.reach(THOROUGH)
    done = [each.carry_over(reach) for each in correction.containers]
    return Edit(Fate.USED if all(done) else Fate.COPY, correction.name)


def _swapped(value: Any, old: object, new: object, hits: list[object], depth: int = 5) -> Any:
    if value is old:
        hits.append(new)
        return new
    if depth and isinstance(value, UserDict):  # such as a tokenizer's batch
        _swapped(value.data, old, new, hits, depth - 1)
    if not depth or not isinstance(value, dict | list | tuple):
        return value
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    members = {key: _swapped(each, old, new, hits, depth - 1) for key, each in pairs}
    changed = {key: each for key, each in members.items() if each is not value[key]}
    if changed and isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(members.values())
    for key, each in changed.items():
        value[key] = each  # type: ignore[index]
    return value


def _set_argument(correction: Correction, step: TrainingStep) -> bool:
    function = inspect.unwrap(step.function)
    code = getattr(function, "__code__", None)
    frame = correction.frame
    if code is None or (code.co_filename, code.co_name) != (frame.file, frame.function):
        return False
    try:
        bound = inspect.signature(function).bind(*step.args, **step.kwargs)
    except (TypeError, ValueError):
        return False
    bound.apply_defaults()
    if correction.name not in bound.arguments:
        return False
    if correction.is_assigned or not _shares(bound.arguments[correction.name], correction.value):
        bound.arguments[correction.name] = correction.value
        step.args, step.kwargs = bound.args, bound.kwargs
    return True


def _shares(argument: object, shown: object) -> bool:
    """Whether a write to the tensors that are shown has reached the argument."""
    own, seen = ([each for _, each in _arrays_in((), value)] for value in (argument, shown))
    memory = {each.untyped_storage() for each in own if isinstance(each, Tensor)}
    return all(isinstance(each, Tensor) and each.untyped_storage() in memory for each in seen)


def _set_outer_variable(correction: Correction, step: TrainingStep) -> bool:
    """A variable of a closure, or a global one."""
    frame, name, code = correction.frame, correction.name, correction.frame.code
    if code is None or name in (*code.co_varnames, *code.co_cellvars):
        return False
    functions = step.reach(THOROUGH).of(FunctionType)
    own = [
        each
        for each in functions
        if (each.__code__.co_filename, each.__code__.co_qualname) == (frame.file, code.co_qualname)
    ]
    if name in code.co_freevars:
        cells = [
            cell
            for each in own
            for free, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True)
            if free == name
        ]
        for cell in cells:
            write_variable(cell, name, correction.value)
        return bool(cells)
    module = sys.modules.get(frame.globals.get("__name__", ""))
    namespace = own[0].__globals__ if own else getattr(module, "__dict__", {})
    if name in namespace:
        namespace[name] = correction.value
    return name in namespace
