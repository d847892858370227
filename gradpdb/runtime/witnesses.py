"""Tell, with no trace function, when a `for` loop has been given its next item.

The batch of the last round is freed at that moment, unless something else holds it. So it is
trusted only after it has been seen to do so, and only while it has as many references as then.
"""

import ast
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType

from ..model import is_array
from ..source import StepStatements
from .live_frames import variables_of

_ROUNDS_TO_TRUST = 2
_MOST_ITEMS = 8


class Witness:
    """For one loop."""

    def __init__(self, step: StepStatements) -> None:
        self._step = step
        self._batch: weakref.ref[object] | None = None
        self._references = self._rounds = 0

    def watch(self, frame: FrameType, on_freed: Callable[[object], None]) -> bool:
        """The loop's frame is asking for an item. True if `on_freed` will be called in time."""
        loop = self._step.loop
        if self._batch is not None or not isinstance(loop, ast.For):
            return False
        if not loop.lineno <= frame.f_lineno < loop.body[0].lineno:
            return False
        if (batch := self._find(frame)) is None:
            return False
        references = sys.getrefcount(batch)
        if references != self._references:
            self._references, self._rounds = references, 0
        is_trusted = self._rounds >= _ROUNDS_TO_TRUST
        self._batch = weakref.ref(batch, on_freed if is_trusted else None)
        return is_trusted

    def _find(self, frame: FrameType) -> object:
        variables = variables_of(frame) or frame.f_globals
        given = [variables.get(name) for name in sorted(self._step.given)]
        return next(_arrays_in(given), None)

    def settle(self) -> None:
        """A step has begun."""
        batch, self._batch = self._batch, None
        if batch is not None:
            self._rounds = self._rounds + 1 if batch() is None else 0


def _arrays_in(value: object, depth: int = 3) -> Iterator[object]:
    if is_array(value):
        yield value
    elif depth and type(value) in (list, tuple, dict):
        members = list(value.values() if isinstance(value, dict) else value)  # type: ignore[call-overload]
        for each in members[:_MOST_ITEMS]:
            yield from _arrays_in(each, depth - 1)
