"""One frame at one moment, linked to its caller's: a whole stack for the price of a pointer."""

import sys
from collections.abc import Iterator, Sequence
from itertools import repeat
from types import FrameType
from typing import Any

from ..model import Frame
from . import held, marks
from .code import CodeInfo

# Before 3.13 a read of `f_locals` leaves a dict on the frame, which keeps deleted variables alive.
READ_LEAVES_A_DICT = sys.version_info < (3, 13)


#: Frames of the framework's, innermost first: each one's code, instruction and `values`.
Between = Sequence[tuple[CodeInfo, int, Any]]


class Snapshot:
    """One frame's place and variables at one moment, and the snapshot of its caller."""

    __slots__ = (
        *("__weakref__", "between", "call", "info", "large"),
        *("lasti", "names", "outer", "values"),
    )

    large: list[Any]

    def __init__(
        self,
        info: CodeInfo,
        lasti: int,
        outer: "Snapshot | None",
        call: "Call | None" = None,
        names: tuple[str, ...] = (),
        values: Any = (),
        between: Between = (),
    ) -> None:
        self.info = info
        self.lasti = lasti
        #: Most frames only lead through the framework, and are seldom looked at. Those between
        #: this one and `outer` get snapshots of their own only when `caller` is asked for.
        self.outer = outer
        self.between = between
        self.call = call
        self.names = names
        self.values = values

    @property
    def caller(self) -> "Snapshot | None":
        caller = self.outer
        for info, lasti, values in reversed(self.between):
            caller = Snapshot(info, lasti, caller, None, (), values)
        return caller

    def __iter__(self) -> Iterator["Snapshot"]:
        """This frame, then its callers."""
        snapshot: Snapshot | None = self
        while snapshot is not None:
            yield snapshot
            snapshot = snapshot.caller

    def blamed(self) -> "Snapshot | None":
        snapshot: Snapshot | None = self
        while snapshot is not None and snapshot.info.hidden:
            snapshot = snapshot.outer
        return snapshot

    @property
    def line(self) -> int:
        return self.info.line(self.lasti)

    def origin(self) -> tuple[str, int] | None:
        blamed = self.blamed()
        return (blamed.info.code.co_filename, blamed.line) if blamed else None

    def place(self) -> Frame | None:
        """The blamed frame without its variables: enough to ask `source` what it was running."""
        blamed = self.blamed()
        return None if blamed is None else blamed.info.frame(blamed.lasti)

    def modules(self) -> list[Any]:
        """The network modules being called, outermost first."""
        calls = [each for each in self if each.info.is_module_call and each.values]
        return [module for each in reversed(calls) if (module := each.values[0]()) is not None]

    def lasting(self, large: bool = False) -> "Snapshot":
        """A copy that never ages, for evidence. With `large`, it is exempt from the budget too."""
        copy = None
        for each in reversed(list(self)):
            copy = Snapshot(each.info, each.lasti, copy, each.call, each.names, each.values)
        assert copy is not None
        if large:
            copy.large = held.large_in(value for each in self for value in each.values)
        return copy


class Call:
    """One call of a function, which its snapshots share."""

    __slots__ = ("__weakref__", "globals", "identity", "info", "lasti", "names", "values")

    def __init__(self, frame: FrameType, info: CodeInfo, identity: marks.Identity) -> None:
        #: Leads to the real frame, for as long as that exists.
        self.identity: marks.Identity | None = identity
        self.info = info
        self.globals = frame.f_globals
        self.lasti = -1
        self.names: tuple[str, ...] = ()
        self.values: list[Any] = []

    @property
    def frame(self) -> FrameType | None:
        """The real frame, if the call is running."""
        return marks.running_frame(self.identity)

    def forget(self) -> None:
        self.names, self.values, self.lasti = (), [], -1

    def may_be_outdated(self) -> bool:
        """For a volatile call that has not moved on: whether a callee may have rebound a name."""
        if self.info.is_function:
            return True
        for name in self.globals.keys() & self.info.rebound:
            if name not in self.names:
                return True
            before = self.values[self.names.index(name)]
            if held.hold(self.globals.get(name), before) is not before:
                return True
        return False

    def read(self, frame: FrameType) -> None:
        """Take the frame's variables, reusing what has not changed since the last time."""
        variables = read_locals(frame, self.info)
        names = tuple(variables)
        previous: Any = self.values
        if names != self.names:
            by_name = dict(zip(self.names, previous, strict=True))
            previous = map(by_name.get, names) if by_name else repeat(None)
        else:
            names = self.names
        self.values = held.hold_all(variables.values(), previous, 0)
        self.names = names
        self.lasti = frame.f_lasti


def read_locals(frame: FrameType, info: CodeInfo) -> dict[str, Any]:
    """A frame's own variables, in a new dict. At module level, those that the code mentions."""
    variables = frame.f_locals
    if not info.is_function:
        if variables is not frame.f_globals and info.code.co_name == "<module>":
            variables = {**frame.f_globals, **variables}  # inside an inlined comprehension
        names = info.names
        return {name: value for name, value in dict(variables).items() if name in names}
    copy = dict(variables)
    if not READ_LEAVES_A_DICT:
        return copy
    # Three references: the frame's, ours, the argument. A fourth is the user's `locals()`.
    if sys.getrefcount(variables) == 3 and type(frame.f_trace) in marks.UNTRACED:
        if info.names.issuperset(copy):
            variables.clear()
        else:
            for name in info.names:
                variables.pop(name, None)
    return copy
