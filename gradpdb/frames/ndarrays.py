"""Hold numpy's arrays and scalars. Importing this module switches that on.

Nothing imports it before a framework is loaded, since a script may have to set environment
variables before numpy starts.
"""

from typing import Any

import numpy as np

from ..model import describe
from .budget import SMALL
from .held import Held, budget, freed, register_holder
from .objects import hold_weakly


class _Array(Held):
    """A numpy array. It has no version, so a small one is copied and a large one sampled."""

    __slots__ = ("content", "dtype", "kept", "shape")

    def __init__(self, array: np.ndarray, content: bytes) -> None:
        self.dtype, self.shape, self.content = array.dtype, array.shape, content
        base = array.base if isinstance(array.base, np.ndarray) else array
        self.kept = budget.keep(array, base.nbytes) if array.nbytes > SMALL else None

    def thaw(self) -> Any:
        if self.kept is None:
            return np.frombuffer(self.content, self.dtype).reshape(self.shape).copy()
        array = self.kept.get()
        return freed(describe(self.dtype.name, self.shape)) if array is None else array

    def note(self) -> str | None:
        array = self.kept.get() if self.kept else None
        return "written to since" if array is not None and _sample(array) != self.content else None

    def large(self) -> list[Any]:
        return [self.kept.get()] if self.kept else []


def _sample(array: np.ndarray) -> bytes:
    plain = np.asarray(array)
    return (plain if plain.nbytes <= SMALL else plain.flat[:: plain.size // 61 + 1]).tobytes()


def _hold_array(value: np.ndarray, previous: Any, depth: int) -> Any:
    if type(value) is not np.ndarray or value.dtype.hasobject or not value.nbytes:
        return hold_weakly(value, previous, depth)
    content = _sample(value)
    if (
        type(previous) is _Array
        and previous.content == content
        and previous.shape == value.shape
        and previous.dtype == value.dtype
        and (previous.kept is None or previous.kept.get() is value)
    ):
        return previous
    return _Array(value, content)


register_holder(np.generic, None)
register_holder(np.dtype, None)
register_holder(np.ndarray, _hold_array)
