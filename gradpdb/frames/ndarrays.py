"""Hold numpy's arrays and scalars. Importing this module switches that on.

Nothing imports it before a framework is loaded, since a script may have to set environment
variables before numpy starts.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ..model import Absent, describe
from .budget import SMALL
from .held import Held, Now, budget, freed, hold, register_holder
from .objects import hold_weakly

#: An array up to this size is compared whole at each snapshot; a larger one only by a sample.
_COMPARED = 128 << 10
#: One array may take this part of the budget.
_SHARE_OF_BUDGET = 0.5
_SAMPLE = 61


class _Small(Held):
    """A copy of a small array, outside the budget."""

    __slots__ = ("content", "dtype", "shape")

    def __init__(self, array: np.ndarray, content: bytes) -> None:
        self.dtype, self.shape, self.content = array.dtype, array.shape, content

    def thaw(self) -> Any:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape).copy()


class _Large(Held):
    """A copy of a large array, within the budget.

    The array itself is never referred to: it has no version that would tell of a write, and
    `resize` refuses one that has even a weak reference.
    """

    __slots__ = ("__weakref__", "dtype", "identity", "kept", "sample", "shape")

    def __init__(self, array: np.ndarray) -> None:
        self.dtype, self.shape, self.identity = array.dtype, array.shape, id(array)
        self.sample = _sample(array)
        fits = array.nbytes <= budget.limit * _SHARE_OF_BUDGET
        self.kept = budget.keep(array.copy("K"), array.nbytes) if fits else None

    def copy(self) -> np.ndarray | None:
        return None if self.kept is None else self.kept.get()  # type: ignore[no-any-return]

    def is_of(self, array: Any) -> bool:
        is_alike = type(array) is np.ndarray and id(array) == self.identity
        return is_alike and array.shape == self.shape and array.dtype == self.dtype

    def thaw(self) -> Any:
        copy = self.copy()
        return freed(describe(self.dtype.name, self.shape)) if copy is None else copy

    def large(self) -> list[Any]:
        return [self.copy()]

    def found_among(self, at_hand: Callable[[], dict[int, Any]]) -> Held:
        array: Any = None if self.copy() is not None else at_hand().get(self.identity)
        if not self.is_of(array):
            return self
        if _sample(array) != self.sample:
            return Now(array, "written to since")
        return Now(array, "not kept: this is the program's own, which may have been written to")


class _Earlier(Held):
    """A copy that was made for an earlier snapshot, and whose sample still agrees."""

    __slots__ = ("held",)

    def __init__(self, held: _Large) -> None:
        self.held = held

    def thaw(self) -> Any:
        return self.held.thaw()

    def note(self) -> str | None:
        is_copy = self.held.copy() is not None
        return "too large to copy each time: a copy from earlier on" if is_copy else None

    def large(self) -> list[Any]:
        return self.held.large()

    def found_among(self, at_hand: Callable[[], dict[int, Any]]) -> Held:
        found = self.held.found_among(at_hand)
        return self if found is self.held else found


class _Constant(Held):
    """A large array that a framework has made and nobody writes to. It needs no copy."""

    __slots__ = ("dtype", "kept", "shape")

    def __init__(self, array: np.ndarray) -> None:
        self.dtype, self.shape = array.dtype, array.shape
        base = array.base if isinstance(array.base, np.ndarray) else array
        self.kept = budget.keep(array, base.nbytes)

    def thaw(self) -> Any:
        array = self.kept.get()
        return freed(describe(self.dtype.name, self.shape)) if array is None else array

    def large(self) -> list[Any]:
        return [self.kept.get()]


#: So that an array which is passed from call to call is copied once.
_known: "weakref.WeakValueDictionary[int, _Large]" = weakref.WeakValueDictionary()


def _sample(array: np.ndarray) -> bytes:
    return array.flat[:: array.size // _SAMPLE + 1].tobytes()


def _hold_array(value: np.ndarray, previous: Any, depth: int) -> Any:
    if type(value) is not np.ndarray or value.dtype.hasobject:
        return hold_weakly(value, previous, depth)
    if value.nbytes <= SMALL:
        content = value.tobytes()
        is_same = type(previous) is _Small and previous.content == content
        if is_same and previous.shape == value.shape and previous.dtype == value.dtype:
            return previous
        return _Small(value, content) if value.itemsize else Absent("an array of nothing")
    held = _known.get(id(value))
    if held is not None and held.is_of(value) and held.sample == _sample(value):
        if value.nbytes > _COMPARED or (copy := held.copy()) is None:
            is_same = type(previous) is _Earlier and previous.held is held
            return previous if is_same else _Earlier(held)
        if copy.tobytes() == value.tobytes():
            return held
    held = _known[id(value)] = _Large(value)
    return held


def hold_constant(value: Any, previous: Any, depth: int) -> Any:
    """`hold` for a value that is part of a graph."""
    if type(value) is not np.ndarray or value.nbytes <= SMALL or value.dtype.hasobject:
        return hold(value, previous, depth)
    is_same = type(previous) is _Constant and previous.kept.get() is value
    return previous if is_same else _Constant(value)


register_holder(np.generic, None)
register_holder(np.dtype, None)
register_holder(np.ndarray, _hold_array)
