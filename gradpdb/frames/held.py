"""Keep a variable's value as it is now, without keeping alive what it refers to.

A snapshot that held a tensor with a graph, even inside a list or an object, would keep that graph
alive through its own nodes. So whatever can refer to something else is wrapped in a `Held`.
"""

import enum
import pathlib
import types
import weakref
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

from ..model import Absent, Holder
from ..model.settings import option
from .budget import Budget

#: Containers and objects of up to this many items are copied.
COPIED_ITEMS = 32
#: How deep in other containers and objects they still are.
DEPTH = 3

budget = Budget()


class Held:
    """A variable's value as a snapshot keeps it."""

    __slots__ = ()
    #: Whether the value was part of a graph.
    attached = False

    def thaw(self) -> Any:
        """The value, or an `Absent`."""
        raise NotImplementedError

    def note(self) -> str | None:
        """How `thaw()` differs from the value at the time, if it does."""
        return None

    def large(self) -> list[Any]:
        """What the budget may let go of. Whoever holds these keeps the value whole."""
        return []

    def found_among(self, at_hand: Callable[[], dict[int, Any]]) -> "Held":
        """For one whose value is gone: it may be among the program's objects, given by id."""
        return self


class Now(Held):
    """A value that could not be kept, and that the program still has."""

    __slots__ = ("remark", "value")

    def __init__(self, value: Any, remark: str | None) -> None:
        self.value, self.remark = value, remark

    def thaw(self) -> Any:
        return self.value

    def note(self) -> str | None:
        return self.remark


#: By exact type; None for a value that is kept as it is.
holders: dict[type, Holder | None] = {}
_registered: dict[type, Holder | None] = {}
_UNKNOWN: Any = object()


def register_holder(cls: type, holder: Holder | None) -> None:
    """Say how to hold instances of `cls` and of its subclasses."""
    _registered[cls] = holder
    holders.clear()


def hold(value: Any, previous: Any = None, depth: int = 0) -> Any:
    holder = holders.get(type(value), _UNKNOWN)
    if holder is _UNKNOWN:
        holder = _choose(type(value))
    return value if holder is None else holder(value, previous, depth)


def hold_all(values: Any, previous: Any, depth: int) -> list[Any]:
    """`hold` for each value, where `previous` is no shorter. This is the recorder's inner loop."""
    found = []
    for value, before in zip(values, previous, strict=False):
        holder = holders.get(type(value), hold)
        found.append(value if holder is None else holder(value, before, depth))
    return found


def are_atoms(values: Iterable[Any]) -> bool:
    return not any(map(holders.get, map(type, values), repeat(_UNKNOWN)))


def thawed(held: Any) -> Any:
    return held.thaw() if issubclass(type(held), Held) else held


def is_attached(held: Any) -> bool:
    return issubclass(type(held), Held) and held.attached


def note_of(held: Any) -> str | None:
    return held.note() if issubclass(type(held), Held) else None


def large_in(values: Iterable[Any]) -> list[Any]:
    return [each for held in values if issubclass(type(held), Held) for each in held.large()]


def freed(label: str) -> Absent:
    return Absent.of_freed(label, f"raise {option('--budget')}, or budget=, to keep it")


def _choose(cls: type) -> Holder | None:
    if len(holders) > 5000:  # a program that keeps making classes
        holders.clear()
    found = next(_registered[base] for base in cls.__mro__ if base in _registered)
    holders[cls] = found
    return found


def weak(value: Any) -> "weakref.ref[Any] | None":
    return weakref.ref(value) if type(value).__weakrefoffset__ else None


for _cls in (
    *(type(None), bool, int, float, complex, range, slice, type, type(...)),
    *(types.ModuleType, enum.Enum, pathlib.PurePath, Absent),
):
    register_holder(_cls, None)
