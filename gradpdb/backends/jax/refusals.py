"""Explain the error of a library that has stopped a compiled call because of a NaN or an inf.

Equinox, and so Diffrax and Optimistix, raise from a callback. The call is remembered, and run again
only if the program does not catch the error.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from ...model import Finding, Site
from ...model.findings.values import Arrival
from ...runtime import session
from ...runtime.faults import contained
from . import private, progress
from .blame import BadResult, settle
from .calls import CheckedCall, Leaf, program_stack
from .decisions import bad_value_behind
from .events import finding_of
from .isolation import one_device
from .rerun import Detail, rerun
from .walk import find_made


class _Refusal:
    """A call in which a callback raised."""

    def __init__(self, message: str, call: CheckedCall) -> None:
        self.message, self.call = message, call
        call.take_names_from(program_stack())

    @cached_property
    def finding(self) -> Finding | None:
        details: tuple[Detail, ...] = ("traced", "python", "cached")
        with progress.announced(self.call.name):
            for detail in details:
                with suppress(Exception):  # the user's code runs here, and the error stands anyway
                    run = rerun(self.call.again, detail, may_stop=True)
                    if run.stop is not None:
                        break
            else:
                return None
            flags = [*filter(None, [run.stop.where.chosen_by]), *run.stop.operands]
            with one_device():
                find_made(run.tape)
                # A callback that a branch leads to has been told what to say, not what to test.
                flags = flags[:1] if run.stop.where.chosen_by else flags
                if (way := bad_value_behind(run.tape, flags)) is None:
                    return None
                leaf = Leaf("output", "", None)
                kind, story = settle(run.tape, way, leaf)
                return finding_of(BadResult(kind, story, leaf, way[-1]), run, self.call)


_last: _Refusal | None = None


def forget() -> None:
    global _last
    _last = None


def _message(error: BaseException) -> str | None:
    return next((str(e) for e in session.chain(error) if private.is_callback_error(e)), None)


def note(error: BaseException, describe: Callable[[], CheckedCall]) -> None:
    """An outermost call has raised, or reading its result has."""
    global _last
    with contained("noting a JAX call that raised"):
        if (message := _message(error)) is not None and session.options().checks_values:
            _last = _Refusal(message, describe())


def explain(error: BaseException) -> Finding | None:
    if _last is None or _message(error) != _last.message or (found := _last.finding) is None:
        return None
    return stopping(found, _last.call, error)


def stopping(found: Finding, call: CheckedCall, error: BaseException) -> Finding:
    """The finding, as the cause of an error that the call has raised."""
    assert isinstance(found.symptom, Arrival)
    site, value = Site(call.stack), found.symptom.value
    stop = Arrival(place="exception", value=value, site=site, detail=type(error).__name__)
    return replace(found, symptom=stop, call=call.stack, stopped=True)
