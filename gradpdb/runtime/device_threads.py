"""A framework runs an accelerator's backward functions in a thread of its own.

The thread that made the backward call waits meanwhile, so to the user the two are one: they share
a prompt, a stack, and the tracing that makes breakpoints and steps stop.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

#: Calls a function once in each of the framework's threads that a backward call may use.
InEachThread = Callable[[Callable[[], None]], None]


@dataclass(eq=False)
class _Caller:
    """A thread that is inside a backward call."""

    thread: int
    frame: FrameType
    state: dict[str, Any]
    #: Whether one of the framework's threads has acted for it.
    was_stood_in_for: bool = False
    #: The threads that it has handed its tracing to.
    lent_to: set[int] = field(default_factory=set)


_callers: list[_Caller] = []
_own = threading.local()


def _caller() -> _Caller | None:
    """The thread that this one is working for, if this is one that Python did not start."""
    callers, thread = _callers[:], threading.get_ident()
    if not callers or thread in (threading.main_thread().ident, *(c.thread for c in callers)):
        return None
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
    return None if frame.f_code.co_filename == threading.__file__ else callers[-1]


def state() -> dict[str, Any]:
    """Like the attributes of a `threading.local`, but shared with the threads that stand in."""
    if (caller := _caller()) is None:
        return vars(_own)
    caller.was_stood_in_for = True
    return caller.state


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """A running frame and its callers, those in the waiting thread included."""
    last = None
    while frame is not None:
        yield (last := frame)
        frame = frame.f_back
    if last is not None and (caller := _caller()) is not None:
        waiting = list(_chain(caller.frame))
        yield from () if last is waiting[-1] else waiting


def _chain(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _prompts_tracer() -> Any:
    """This thread's trace function, if it is a prompt's and not, say, that of coverage."""
    tracer = sys.gettrace()
    return tracer if hasattr(getattr(tracer, "__self__", None), "follows_threads") else None


@contextmanager
def calling(frame: FrameType, in_each_thread: InEachThread) -> Iterator[None]:
    """Around a backward call: hand tracing to the framework's threads, and take it back."""
    caller = _Caller(threading.get_ident(), frame, vars(_own))
    lent = _prompts_tracer()

    def lend() -> None:
        caller.lent_to.add(threading.get_ident())
        sys.settrace(lent)

    if lent is not None:
        in_each_thread(lend)
    _callers.append(caller)
    try:
        yield
    finally:
        _callers.remove(caller)
        if lent is not None or caller.was_stood_in_for:
            _take_back(caller, in_each_thread)


def _take_back(caller: _Caller, in_each_thread: InEachThread) -> None:
    tracers = []

    def give_up() -> None:
        thread, tracer = threading.get_ident(), _prompts_tracer()
        if thread != caller.thread and (tracer is not None or thread in caller.lent_to):
            tracers.append(tracer)
            sys.settrace(None)

    in_each_thread(give_up)
    if None in tracers or (tracers and caller.was_stood_in_for):
        # A step that began there ends here, and a `continue` there ends the tracing here too.
        tracer = None if None in tracers else tracers[0]
        for frame in _chain(caller.frame):
            frame.f_trace = tracer
        sys.settrace(tracer)
