"""Decide whether a NaN or an inf made the program raise or exit, and which one.

That needs a link. The test that led to the `raise`, the `assert` or the exit read the value, or
something computed from it; or a library refused an argument that held it, and said so. A value
that merely lies in a frame is no link. An op of a framework that raises is its backend's to judge.
"""

import cmath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from ... import frames, source
from ...model import Finding, Frame, Site, Span, Stack, ValueHistory
from ...model.findings.doubts import SeveralDeparted
from ...model.findings.remarks import GaveUpOn
from ...model.findings.values import Arrival, Number
from .. import backends
from ..splice import unspliced
from . import numpy_births, plain_values
from .departures import Departure, Position, departures

#: How Python, numpy, SciPy and their like say that they were given a bad value.
_ABOUT_VALUES = re.compile(
    r"(?i)\bnans?\b|\binfs?\b|infinit|finite|invalid numeric|out of range float|not converge"
    r"|positive.definite|infeasible|probabilities|range exceeds valid bounds"
)
#: A script that asserts may call a helper to do so; beyond this many, it is something else.
_MOST_HELPERS = 4


@dataclass
class _Suspects:
    """What the program was looking at when it stopped."""

    #: Those that a deciding test read through a framework.
    read: list[Departure]
    #: The bad numbers and arrays in that test, or among the refused arguments.
    values: list[object]
    stack: Stack
    decision: source.Decision


def finding_of(error: BaseException, ops_were_seen: bool = True) -> Finding | None:
    """Without `ops_were_seen`, as in a backward function, tensors are judged as numbers are."""
    if not can_be_caused(error):
        return None
    stack = _stack_of(error)
    for suspects in _suspects(error, stack):
        if suspects.read:
            departure = suspects.read[-1]
            return departure.last.finding(arrival_of(error, departure.value, stack))
        if (found := _by_values(error, suspects, ops_were_seen)) is not None:
            return found
    return _given_up_on(error, stack)


def finding_of_value(value: object, arrival: Arrival) -> Finding | None:
    """For a bad value that the user asks about."""
    if (history := backends.history_of(value) or numpy_births.history_of(value)) is not None:
        return history.finding(arrival)
    return _by_departures(arrival, None)


def is_suspicious(error: BaseException) -> bool:
    """With nothing recorded: whether a bad value was in sight of what stopped the program."""
    stack = _stack_of(error) if can_be_caused(error) else ()
    seen = [value for suspects in _suspects(error, stack) for value in suspects.values]
    if stack and not source.is_explicit_stop(stack[-1]):  # an op may have refused one
        seen += _bad_at(stack[-1], source.operands_read(stack[-1]))
    return bool(seen)


def can_be_caused(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return isinstance(error, Exception) and not isinstance(error, MemoryError | RecursionError)


def arrival_of(error: BaseException, value: Number, stack: Stack | None = None) -> Arrival:
    site = Site(_stack_of(error) if stack is None else stack)
    if isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) else 1
        return Arrival(place="exit", value=value, site=site, detail=str(int(status)))
    return Arrival(place="exception", value=value, site=site, detail=type(error).__name__)


def _stack_of(error: BaseException) -> Stack:
    stack = frames.stack_of_traceback(unspliced(error.__traceback__))
    start = next((n for n, frame in enumerate(stack) if frame.owner == "user"), 0)
    # Cython adds frames of its own, which have no source and no variables.
    return tuple(frame for frame in stack[start:] if not frame.file.endswith(".pyx"))


def _with_all_variables(error: BaseException, stack: Stack) -> Stack:
    """A stack that is shown has none for the framework's frames, where many checks are."""
    entries = frames.entries_of(unspliced(error.__traceback__))
    real = [
        each.tb_frame for each in entries if not each.tb_frame.f_code.co_filename.endswith(".pyx")
    ]
    return tuple(
        replace(frame, locals=dict(own.f_locals), globals=own.f_globals)
        for frame, own in zip(stack, real[-len(stack) :], strict=True)
        if not frames.is_own_code(own.f_code)
    )


def _suspects(error: BaseException, stack: Stack) -> Iterator[_Suspects]:
    """The likeliest first."""
    if not stack:
        return
    stack = _with_all_variables(error, stack)
    if not stack:
        return
    if source.is_explicit_stop(stack[-1]):
        yield from _in_tests(stack)
        if isinstance(error, SystemExit):
            yield from _in_returned_call(stack)
    elif isinstance(error, LookupError):
        seen = _seen_by(source.arguments_of(stack[-1]), stack)
        yield _Suspects(
            [each for each in seen.read if each.way == "cast"], [], stack, seen.decision
        )
    is_users_own = stack[-1].owner == "user" and source.is_explicit_stop(stack[-1])
    message = error.args[0] if error.args and type(error.args[0]) is str else ""
    if not is_users_own and _ABOUT_VALUES.search(message):
        for depth in reversed(range(len(stack))):
            yield _seen_by(source.arguments_of(stack[depth]), stack[: depth + 1])
            if stack[depth].owner == "user":
                break


def _in_tests(stack: Stack) -> Iterator[_Suspects]:
    """Of the innermost frame whose statement is conditional: those inside it only pass it on."""
    for depth in list(reversed(range(len(stack))))[:_MOST_HELPERS]:
        suspects = _decided_in(stack[: depth + 1])
        if suspects is not None:
            yield suspects
            if stack[depth].owner != "framework" or suspects.read or suspects.values:
                return


def _in_returned_call(stack: Stack) -> Iterator[_Suspects]:
    """For `sys.exit(main())`: the `return` that `main` ended at. Its frame is in no traceback."""
    exiting = stack[-1]
    for departure in reversed(list(departures.by_position.values())):
        then = frames.thaw(departure.snapshot)
        for caller, callee in pairwise(then):
            is_called = caller.code is exiting.code and caller.line == exiting.line
            ended = callee.live() if is_called and callee.live else None
            if ended is not None and source.is_at_return(ended):
                yield from filter(None, [_decided_in((ended,))])
                return


def _decided_in(stack: Stack) -> _Suspects | None:
    frame = stack[-1]
    decision = source.decision_behind(
        frame, lambda path: plain_values.is_flag(plain_values.resolve(frame, path))
    )
    return None if decision is None else _seen_by(decision, stack)


def _seen_by(decision: source.Decision, stack: Stack) -> _Suspects:
    read = []
    for position, departure in list(departures.by_position.items()):
        if departure.way == "text" or departure.last.is_deliberate:
            continue
        # An answer about a bad value counts wherever it was taken on the way to the test.
        is_answer = departure.way in ("test", "cast")
        lines = decision.lines | decision.feeding_lines if is_answer else decision.lines
        if not departure.is_current:
            lines = decision.collecting_lines if is_answer else set()
        if _passes_through(position, stack, lines, decision.message):
            read.append(departure)
    return _Suspects(read, _bad_at(stack[-1], decision.paths), stack, decision)


def _passes_through(
    position: Position, stack: Stack, lines: set[int], message: Span | None
) -> bool:
    """Whether the stack's last frame was in one of these tests then, under the same callers."""
    callers = [(frame.code, frame.lasti) for frame in reversed(stack[:-1])]
    for depth, (code, lasti) in enumerate(position):
        if code is stack[-1].code and frames.line_at(code, lasti) in lines:
            span = frames.span_at(code, lasti)
            if span and message and (span.line, span.column) >= (message.line, message.column):
                continue
            outer = (each for each in position[depth + 1 :] if not frames.is_own_code(each[0]))
            # The outermost frame of a traceback has moved on to its handler.
            if all(a == b for a, b in zip(outer, callers[:-1], strict=False)):
                return True
    return False


def _bad_at(frame: Frame, paths: list[source.Path]) -> list[object]:
    values = (plain_values.resolve(frame, path, or_owner=True) for path in paths)
    return [bad for value in values for bad in plain_values.bad_in(value)]


def _by_values(error: BaseException, suspects: _Suspects, ops_were_seen: bool) -> Finding | None:
    """For values that are known only by what they hold."""
    examined = _bad_at(suspects.stack[-1], suspects.decision.examined)
    for value in suspects.values:
        number = plain_values.bad_number(value)
        assert number is not None
        arrival = arrival_of(error, number)
        is_plain = plain_values.is_numpy(value) or any(value is each for each in examined)
        if ops_were_seen and not is_plain:
            continue  # had the test depended on this tensor, that would have been noted
        history = backends.history_of(value) or numpy_births.history_of(value, suspects.stack)
        if history is not None and history.line() is not None:
            if history.is_deliberate:
                continue
            return history.finding(arrival)
        if (found := _by_departures(arrival, suspects.decision)) is not None:
            return found
        if (history := _copied_from(suspects)) is not None:
            return history.finding(arrival)
    return None


def _copied_from(suspects: _Suspects) -> ValueHistory | None:
    """numpy can read an array's memory unseen. The source still says which array it was."""
    fed = _bad_at(suspects.stack[-1], [*suspects.decision.paths, *suspects.decision.feeding])
    known = filter(None, map(backends.history_of, fed))
    by_line = {each.line(): each for each in known if not each.is_deliberate}
    return next(iter(by_line.values())) if len(by_line) == 1 and None not in by_line else None


def _by_departures(arrival: Arrival, decision: source.Decision | None) -> Finding | None:
    """Arithmetic in Python can turn an inf into a NaN, and never a NaN into an inf."""
    left = [
        each
        for each in departures.by_position.values()
        if each.way not in ("test", "cast")
        and (cmath.isnan(arrival.value) or not cmath.isnan(each.value))
    ]
    feeding = [each for each in left if decision and _is_on(each, decision.feeding_lines)]
    chosen = feeding or left
    accumulates = decision is not None and decision.accumulates
    histories: list[ValueHistory] = [each.first if accumulates else each.last for each in chosen]
    guilty = [each for each in histories if not each.is_deliberate]
    if not guilty:
        return None
    lines = [each.line() for each in histories] + ([] if feeding else numpy_births.lines())
    found = guilty[0 if accumulates else -1].finding(arrival)
    if len(set(lines)) == 1:
        return found
    doubt = SeveralDeparted(tuple(dict.fromkeys(lines)))
    return replace(found, events=(), culprit=None, node=None, doubt=doubt)


def _is_on(departure: Departure, lines: set[int]) -> bool:
    return any(not each.info.hidden and each.line in lines for each in departure.snapshot or ())


def _given_up_on(error: BaseException, stack: Stack) -> Finding | None:
    """Code that had been forgiven its bad values has raised, straight after one of them."""
    last = departures.forgiven
    if last is None or not stack or not source.is_explicit_stop(stack[-1]):
        return None
    name = str(stack[-1].globals.get("__name__", ""))
    was_running = any(code is stack[-1].code for code, _ in last.position)
    if not (was_running and f"{name}.".startswith(f"{last.module}.")):
        return None
    found = last.history.finding(arrival_of(error, last.value, stack))
    return replace(found, remarks=(*found.remarks, GaveUpOn(last.module)))
