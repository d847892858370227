"""The log of bad values that have left a framework, or that a truth test has read.

Backends write to it. It is read only when the program raises or exits.
"""

import cmath
import sys
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import NamedTuple

from ... import frames
from ...frames import Snapshot
from ...model import Stack, ValueHistory, blamed_frame
from ...model.findings.values import Number

_MOST_PLACES = 64

#: Each frame's code and instruction, innermost first.
Position = tuple[tuple[CodeType, int], ...]


class Place(NamedTuple):
    """Where the program was when a value left, for one that is noted only later."""

    position: Position
    snapshot: Snapshot | None


@dataclass(eq=False)
class Departure:
    """The bad values that left at one position in the program."""

    snapshot: Snapshot | None
    value: Number
    first: ValueHistory
    last: ValueHistory
    #: As `Arrival.detail` names it. "test" if only an answer about it left, such as that of
    #: `isnan`, and "cast" if an integer that was cast from it did.
    way: str
    #: Whether the last value to leave at this position was bad too.
    is_current: bool = True


@dataclass
class Forgiven:
    """The last bad value that was no failure because code of an ignored module was running."""

    module: str
    history: ValueHistory
    value: Number
    position: Position


class Departures:
    """Those of all threads and frameworks."""

    def __init__(self) -> None:
        self.by_position: dict[Position, Departure] = {}
        self.forgiven: Forgiven | None = None

    def note(
        self, history: ValueHistory, value: Number, way: str, place: Place | None = None
    ) -> None:
        position, snapshot = place or (position_now(), frames.store.capture(sys._getframe(1)))
        if place is None:  # for `sys.exit(main())`, the line at which `main` ended will matter
            frames.store.pin(sys._getframe(1))
        earlier = self.by_position.pop(position, None)
        first = history
        if earlier is not None and earlier.first.line() == history.line():
            first = earlier.first
        elif earlier is not None:  # keep it as a rival, under a key that no frame can match
            earlier.is_current = False
            self.by_position[(*position, (position[0][0], -id(earlier)))] = earlier
        self.by_position[position] = Departure(snapshot, value, first, history, way)
        while len(self.by_position) > _MOST_PLACES:
            del self.by_position[next(iter(self.by_position))]

    def note_healthy(self, position: Position | None = None) -> None:
        """A finite value has left. It costs nothing until a bad one has."""
        if self.by_position and (earlier := self.by_position.get(position or position_now())):
            earlier.is_current = False

    def clear(self) -> None:
        self.by_position.clear()
        self.forgiven = None


def position_now() -> Position:
    """Of this thread, without gradpdb's own frames at the top."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("gradpdb."):
        frame = frame.f_back
    position = []
    while frame is not None:
        position.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(position)


def is_a_librarys_own_inf(history: ValueHistory, value: Number, stack: Stack) -> bool:
    """Whether the library file that is running has made it.

    T5 casts `log(0)` to an integer for each relative position of zero, and then selects the others.
    """
    frame, born = blamed_frame(stack), history.line()
    if cmath.isnan(value) or frame is None or born is None:
        return False
    return frame.owner == "library" and frame.file == born[0]


departures = Departures()
