"""Values as the prompt shows them: arrays summarised, and the user's `repr` kept within bounds."""

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from ..explain.words import elements
from ..model import Value, brief, is_array, summarize
from ..report.text import printable

MOST_CHARACTERS = 20_000
MOST_ITEMS = 2_000


class _Overdue(BaseException):
    """Not an `Exception`: a `repr` that catches those must not catch this."""


def exception_text(error: BaseException) -> str:
    lines = traceback.TracebackException(type(error), error, None, compact=True)
    lines.__notes__ = None
    return printable(list(lines.format_exception_only())[-1].strip()[:MOST_CHARACTERS])


def bounded(
    value: Any,
    form: Callable[[Any], str] = repr,
    seconds: float | None = None,
    characters: int = MOST_CHARACTERS,
) -> str:
    """`form(value)`, cut to size and printable. After `seconds`, a summary takes its place."""
    if seconds is not None and not has_alarm():
        return printable(brief(value))
    cls, cut = type(value), ""
    if cls in (list, tuple, set, frozenset, dict) and len(value) > MOST_ITEMS:
        cut = f"{len(value):,} items"
        value = cls(islice(value.items() if cls is dict else value, MOST_ITEMS))
    try:
        with _deadline(seconds):
            text = form(value)
    except _Overdue:
        return printable(f"{brief(value)}  (its repr did not end within {seconds:g} s)")
    if len(text) > characters:
        cut, text = cut or f"{len(text):,} characters", text[:characters]
    elif cut:
        text = text[:-1]  # the closing bracket would say that this is all
    return printable(text) + (f" ... (cut: {cut}; print() shows all)" if cut else "")


def has_alarm() -> bool:
    return (
        hasattr(signal, "setitimer")
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGALRM) is not None  # else it could not be put back
    )


@contextmanager
def _deadline(seconds: float | None) -> Iterator[None]:
    if seconds is None:
        yield
        return

    def overdue(number: int, frame: Any) -> None:
        raise _Overdue

    handler = signal.signal(signal.SIGALRM, overdue)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)


def table(values: dict[str, Any], against: Value | None = None) -> list[str]:
    """A line or two for each value. `against` is a bad gradient, whose place is looked up too."""
    flat = dict(_flatten(values))
    width = max(map(len, flat), default=0)
    lines = []
    for name, value in flat.items():
        summary = summarize(value) if type(value) is not float else None
        first, *rest = [brief(value)] if summary is None else _describe(summary, against)
        lines += [f"  {name:<{width}}  {first}", *(f"  {'':<{width}}  {line}" for line in rest)]
    return lines


def first_bad(values: tuple[Any, ...]) -> Value | None:
    return next((each for each in map(summarize, values) if each and each.first_bad), None)


def _flatten(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if type(value) in (list, tuple) and any(map(is_array, value[:20])):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(value[:20]))
            if len(value) > 20:
                yield f"{name}[20:]", value[20:]
        else:
            yield name, value


def _describe(value: Value, against: Value | None) -> list[str]:
    if value.data is None:
        return [f"{value.label}  its elements cannot be read"]
    if not value.shape:
        return [f"{value.label}  {_element(value, ())}"]
    facts = [f"{value.nans} NaN", f"{value.infs} inf"]
    if value.low is not None:
        rest = "the rest in" if value.first_bad else "range"
        facts.append(f"{rest} [{', '.join(elements((value.low, value.high)))}]")
    lines = [f"{value.label}  {', '.join(facts)}"]
    if value.first_bad:
        more = ", ..." if value.nans + value.infs > len(value.first_bad) else ""
        lines.append(f"first bad: {_elements(value, value.first_bad)}{more}")
    elif against is not None and against.shape == value.shape:
        lines.append(f"where the gradient is bad: {_elements(value, against.first_bad)}")
    return lines


def _elements(value: Value, indices: tuple[tuple[int, ...], ...]) -> str:
    return ", ".join(f"{_element(value, index)} at {list(index)}" for index in indices)


def _element(value: Value, index: tuple[int, ...]) -> str:
    return "?" if value.data is None else str(value.data[index])
