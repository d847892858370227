"""The ways into the prompt from a running program."""

import sys
import weakref
from types import FrameType, TracebackType
from typing import Any

from . import prompt as prompts
from .model import Failure
from .runtime import ranks, session
from .runtime.faults import contained
from .runtime.options import Options
from .runtime.splice import splice

#: The base of the prompts that open from here. The runner sets it from `--debugger`.
default_debugger = "auto"

_debugged: "weakref.WeakSet[Failure]" = weakref.WeakSet()


def was_debugged(failure: Failure) -> bool:
    """Whether a `debug` block has already shown this failure, and offered the prompt."""
    return failure in _debugged


def failed_in_scope(error: BaseException, prompt: bool) -> None:
    """A failure is leaving a `record` or `debug` block."""
    failure = session.failure_of(error)
    if failure is None:
        return
    with contained("adding the forward frames to the traceback"):
        splice(error, failure)
    if not prompt or was_debugged(failure):
        return
    stop_at(failure, error)


def stop_at(failure: Failure, error: BaseException | None) -> None:
    """Show a failure and offer the prompt. Of several ranks, one has it and the others wait."""
    _debugged.add(failure)
    with contained("opening the prompt"), ranks.Meeting(failure) as meeting:
        with ranks.turn():
            show(failure)
        if meeting.has_prompt(failure.born_on is None and prompts.has_input()):
            prompts.open_failure(failure, error=error, debugger=default_debugger)


def post_mortem(error: BaseException | TracebackType | None = None) -> None:
    if error is None and (error := sys.exception()) is None:
        raise ValueError(
            "post_mortem() needs an exception: pass one, call it in an `except` block, "
            "or use pm() for the last one that went uncaught"
        )
    for known in (sys.exception(), _last_exception()):  # pdb's takes a traceback
        if known is not None and known.__traceback__ is error:
            error = known
    if not isinstance(error, BaseException):
        raise TypeError(f"post_mortem() takes an exception, not {type(error).__name__}")
    if (failure := session.failure_of(error)) is not None:
        show(failure)
        prompts.open_failure(failure, error=error, debugger=default_debugger)
    elif error.__traceback__ is None:
        raise ValueError(f"this {type(error).__name__} was never raised, so it has no frames")
    else:
        prompts.open_traceback(error, debugger=default_debugger)


def pm() -> None:
    error = sys.exception()
    if error is None and (error := _last_exception()) is None:
        raise ValueError(
            "there is no last exception: pm() opens one that is being handled or went uncaught. "
            "For one that you caught earlier, use post_mortem(exception)"
        )
    post_mortem(error)


def set_trace(frame: FrameType, tensor: Any = None, header: str | None = None) -> None:
    """Stop in `frame`; given a tensor or a node, open where that was made."""
    remarks = [] if header is None else [str(header)]
    if not session.recording():
        # A breakpoint must not make the program raise where it did not before.
        session.enabled.append(session.Scope(Options(keep_going=True, on_kept=show)))
        remarks.append("gradpdb: recording starts here; older nodes have no frames.")
    prompts.open_breakpoint(frame, tensor, remarks, debugger=default_debugger)


def breakpoint_hook(tensor: object = None, *, header: str | None = None) -> None:
    set_trace(sys._getframe(1), tensor, header)


def _last_exception() -> BaseException | None:
    return getattr(sys, "last_exc", getattr(sys, "last_value", None))


def show(failure: Failure) -> None:
    """Write the diagnosis to stderr. The code for that loads late, since it imports rich."""
    from .report import text

    text.show(failure)
