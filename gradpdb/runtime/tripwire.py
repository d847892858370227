"""Notice when a script's next step begins, and slow down as little else as can be.

A function that is called for each step gets, until then, code that announces the step. A step in
a loop of a call that is already running needs a trace function. That is set only between two
steps, and is lifted during each call that cannot lead to a step.
"""

import gc
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import CodeType, FrameType, FunctionType
from typing import Any

from ..source import StepStatements
from .faults import contained, own_frames_hidden
from .live_frames import frames_from
from .witnesses import Witness

#: Called at each line of a frame, and may jump. Returns False when it is no longer needed.
Diversion = Callable[[FrameType], bool]
_RESUMABLE = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
#: Lifting the trace function takes time too, so it is done this often at most between two steps.
_MOST_LIFTS = 512


class _Token:
    """Left on a frame as its trace function. It is freed when the call returns."""

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        pass


class Tripwire:
    """`on_start` returns False for a step that is part of one that has begun.

    `hide` keeps a compiler from looking at a function that is called from the program's frames.
    """

    def __init__(
        self,
        on_start: Callable[[FrameType, StepStatements], bool],
        hide: Callable[[Callable[..., Any]], None],
    ) -> None:
        self._on_start = on_start
        #: By the id of their code, which they keep alive.
        self.steps: dict[int, list[StepStatements]] = {}
        #: By id: the code that has been seen on the way to a step.
        self._callers: dict[int, CodeType] = {}
        #: By the id of a step's code: its one function, and the code that announces the step.
        self._functions: dict[int, weakref.ref[FunctionType] | None] = {}
        self._unconfirmed: set[int] = set()
        self._announcing: dict[int, CodeType | None] = {}
        self._diversions: dict[FrameType, list[Diversion]] = {}
        self._witnesses: dict[StepStatements, Witness] = {}
        self._swapped = ExitStack()
        self._lifted: weakref.ref[_Token] | None = None
        self._lifted_for: CodeType | None = None
        self._lifts_left = self._thread = 0
        self._is_armed = False
        self._trace = self._on_call  # one bound method, so that it can be recognised
        for function in (Tripwire._on_call, Tripwire._on_line, Tripwire._announced):
            hide(function)

    def note_way(self, frame: FrameType) -> None:
        """A recorded step is in this frame."""
        code = frame.f_code
        self._callers.update((id(each.f_code), each.f_code) for each in frames_from(frame))
        if id(code) not in self._functions:
            found = _functions_with(code)
            self._functions[id(code)] = weakref.ref(found[0]) if len(found) == 1 else None
            self._unconfirmed.add(id(code))
        elif id(code) in self._unconfirmed:  # the function may be made anew for each step
            self._unconfirmed.remove(id(code))
            reference = self._functions[id(code)]
            if reference is not None and not _is_only_one(reference(), frame):
                self._functions[id(code)] = None

    def set_steps(self, code: CodeType, steps: list[StepStatements]) -> None:
        self.steps[id(code)] = steps
        self._announcing.pop(id(code), None)

    def forget(self) -> None:
        """The program's code has changed."""
        self.disarm()
        for table in (self.steps, self._functions, self._announcing, self._witnesses):
            table.clear()

    def original(self, code: CodeType) -> CodeType:
        """The program's own code, for one that announces a step."""
        keys = (key for key, each in self._announcing.items() if each is code)
        return next((self.steps[key][0].code for key in keys), code)

    def is_blocked(self) -> bool:
        """Whether a debugger or a coverage tool has the trace function."""
        return sys.gettrace() not in (None, self._trace)

    def divert(self, frame: FrameType, diversion: Diversion) -> None:
        self._diversions.setdefault(frame, []).append(diversion)
        self._start_tracing()

    def diversions_of(self, frame: FrameType) -> list[Diversion]:
        return self._diversions.get(frame, [])

    def arm(self, is_recording: bool) -> None:
        """A recording holds on to frames and to their code, so it gets the plain trace function."""
        self._thread = threading.get_ident()
        if self._is_armed or self.is_blocked():
            return
        self._is_armed, self._lifts_left = True, 0 if is_recording else _MOST_LIFTS
        announcers = [None if is_recording else self._announcer(key) for key in self.steps]
        if self._diversions or None in announcers:
            self._start_tracing()
            return
        for function, code in filter(None, announcers):
            self._swapped.callback(_swap_code, function, code, function.__code__)
            function.__code__ = code

    def keep_diverting(self) -> None:
        """For when no step is awaited."""
        if self._diversions:
            self._start_tracing()

    def disarm(self) -> None:
        if self._lifted is not None and self._lifted_for is not None:
            # That call led to a step after all, or something has kept its frame.
            self._callers[id(self._lifted_for)] = self._lifted_for
        for witness in self._witnesses.values():
            witness.settle()
        self._is_armed, self._lifted = False, None
        self._swapped.close()
        if sys.gettrace() is self._trace:
            sys.settrace(None)
            for frame in frames_from(sys._getframe()):
                if id(frame.f_code) in self.steps and frame not in self._diversions:
                    frame.f_trace = None

    def close(self) -> None:
        diverted, self._diversions = self._diversions, {}
        self.disarm()
        for frame in diverted:
            frame.f_trace = None

    def _announcer(self, key: int) -> tuple[FunctionType, CodeType] | None:
        step, *others = self.steps[key]
        reference = self._functions.get(key)
        function = None if reference is None else reference()
        if function is None or others or step.loop is not None:
            return None
        if key not in self._announcing:
            self._announcing[key] = step.announcing(partial(self._announced, step))
        code = self._announcing[key]
        return None if code is None else (function, code)

    def _announced(self, step: StepStatements, _: int) -> None:
        if self._is_armed:
            self._begin(sys._getframe(1), step)

    def _begin(self, frame: FrameType, step: StepStatements) -> None:
        with contained("watching the start of a step"):
            if self._on_start(frame, step):
                self.disarm()

    def _start_tracing(self) -> None:
        if self.is_blocked():
            return
        for frame in frames_from(sys._getframe()):
            if id(frame.f_code) in self.steps or frame in self._diversions:
                frame.f_trace = partial(self._on_line, [frame.f_lineno])
        self._lifted = None
        sys.settrace(self._trace)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if id(code) in self.steps:
            return partial(self._on_line, [None])
        # A function that names nothing is over too soon.
        if (
            not (self._lifts_left and code.co_names)
            or id(code) in self._callers
            or self._diversions
        ):
            return None
        # A generator's frame outlives its `yield`, so something else must tell when that is.
        if code.co_flags & _RESUMABLE and not self._is_witnessed(frame.f_back):
            return None
        token = _Token()
        self._lifted, self._lifted_for = weakref.ref(token, self._returned), code
        self._lifts_left -= 1
        sys.settrace(None)
        return token

    def _is_witnessed(self, caller: FrameType | None) -> bool:
        if caller is None:
            return False
        with contained("waiting for the next step"):
            for step in self.steps.get(id(caller.f_code), ()):
                witness = self._witnesses.setdefault(step, Witness(step))
                if witness.watch(caller, self._returned):
                    return True
        return False

    def _returned(self, _: object) -> None:
        if threading.get_ident() != self._thread:  # another thread had the last reference
            return
        was_lifted, self._lifted = self._lifted is not None, None
        if was_lifted and sys.gettrace() is None:
            sys.settrace(self._trace)

    def _on_line(self, last: list[int | None], frame: FrameType, event: str, argument: Any) -> None:
        if event == "return":
            self._diversions.pop(frame, None)
        if event != "line" or sys.gettrace() is not self._trace:
            return
        previous, line = last[0], frame.f_lineno
        last[0] = line
        for diversion in list(self._diversions.get(frame, ())):
            place = frame.f_lasti
            with own_frames_hidden:
                is_over = not diversion(frame)
            if is_over:
                self._diversions[frame].remove(diversion)
                if not self._diversions[frame]:
                    del self._diversions[frame]
            if frame.f_lasti != place:  # it has jumped
                last[0] = None
                if sys.gettrace() is None:
                    sys.settrace(self._trace)
                return
        for step in self.steps.get(id(frame.f_code), ()) if self._is_armed else ():
            if line in step.opening and (previous is None or previous not in step.lines):
                self._begin(frame, step)


def _functions_with(code: CodeType) -> list[FunctionType]:
    return [each for each in gc.get_referrers(code) if type(each) is FunctionType]


def _is_only_one(function: FunctionType | None, frame: FrameType) -> bool:
    """Whether the frame is a call of this function. Searching the heap is the last resort."""
    code = frame.f_code
    is_method = "." in code.co_qualname and "<locals>" not in code.co_qualname
    if function is None or is_method or frame.f_globals.get(code.co_name) is function:
        return function is not None
    return _functions_with(code) == [function]


def _swap_code(function: FunctionType, old: CodeType, new: CodeType) -> None:
    if function.__code__ is old:
        function.__code__ = new
