"""How numbers, indices and places are written."""

import cmath
import math
from collections.abc import Iterable, Sequence

from ..model import Site, blamed_frame, brief, short_path, summarize
from ..model.findings.doubts import Line
from ..model.findings.finding import Event
from ..model.findings.values import Number

_UNRECORDED = "a line that ran while nothing was recorded"
_MOST_LISTED = 3
_DIGITS, _ALL_DIGITS = 5, 17
#: From here on, a float is written with an exponent, and so claims no more digits than it shows.
_LARGEST_WHOLE = 1e9


def number(value: Number | None, digits: int = _DIGITS) -> str:
    """Rounded, but never to another whole number: 1.0000001 is outside the domain of acos."""
    if value is None:
        return "?"
    if isinstance(value, int):
        return str(value)
    if cmath.isnan(value):
        return "NaN"
    if isinstance(value, complex):
        real, imag = (number(part, digits).removesuffix(".0") for part in (value.real, value.imag))
        return f"{real}{'' if imag.startswith('-') else '+'}{imag}j"
    if not isinstance(value, float):  # a scalar of numpy's, which prints its own digits
        return str(value)
    if abs(value) >= _LARGEST_WHOLE:
        return f"{value:.{digits}g}"
    roundings = (float(f"{value:.{each}g}") for each in range(digits, _ALL_DIGITS + 1))
    return repr(next(each for each in roundings if each == value or not each.is_integer()))


def told_apart(values: Sequence[Number | None], digits: int = _DIGITS) -> list[str]:
    """`number` for each, with more digits where two that differ would look the same."""
    known = {each for each in values if each is not None and each == each}
    while digits < _ALL_DIGITS and len({number(each, digits) for each in known}) < len(known):
        digits += 1
    return [number(each, digits) for each in values]


def numbers(values: Sequence[Number | None], joint: str = " and ") -> str:
    """Empty if none of them is known."""
    return joint.join(told_apart(values)) if any(each is not None for each in values) else ""


def elements(values: Sequence[Number | None]) -> list[str]:
    """Some elements of an array, or the ends of its range. Its dtype is shown, so 1.0 is `1`."""
    return [text.removesuffix(".0") for text in told_apart(values, _DIGITS + 1)]


def magnitude(size: float) -> str:
    """A norm, of which only the first digits matter."""
    return "NaN" if math.isnan(size) else f"{size:.3g}"


def bad(value: Number) -> str:
    """ "NaN", "inf" or "-inf"."""
    return "NaN" if cmath.isnan(value) else "-inf" if value == -math.inf else "inf"


def derivative_words(order: int) -> str:
    """ "derivative", "2nd derivative", and so on."""
    return order_words(order) if order > 1 else "derivative"


def order_words(order: int) -> str:
    """What a node of this order is a part of: "forward pass", "1st derivative", and so on."""
    if order == 0:
        return "forward pass"
    ending = {1: "st", 2: "nd", 3: "rd"}.get(order % 10 if order // 10 % 10 != 1 else 0, "th")
    return f"{order}{ending} derivative"


def at(index: tuple[int, ...]) -> str:
    return f" at {list(map(int, index))}" if index else ""


def line(place: Line) -> str:
    return f"{short_path(place[0])}:{place[1]}" if place else _UNRECORDED


def where(site: Site | None) -> str:
    frame = blamed_frame(site.stack) if site else None
    return frame.where if frame else _UNRECORDED


def op_at(event: Event) -> str:
    """`sqrt at train.py:14`."""
    return f"{event.op} at {where(event.site)}"


def listed(names: Iterable[str]) -> str:
    all_names = list(names)
    more = len(all_names) - _MOST_LISTED
    return ", ".join(all_names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def glimpse(value: object) -> str:
    """The elements of a tiny array, or of a short tuple of them; else a summary."""
    if type(value) is tuple and len(value) <= 4:
        return f"({', '.join(map(glimpse, value))})"
    summary = summarize(value)
    if summary and summary.data is not None and summary.data.ndim < 2 and summary.data.size <= 3:
        text = numbers(summary.data.ravel().tolist(), ", ")
        return f"[{text}]" if summary.data.ndim else text
    return brief(value, 1)


def exception(error_type: str, message: str) -> str:
    """The class, and the start of the message's first line."""
    first_line = message.strip().partition("\n")[0][:160]
    return f"{error_type}: {first_line}" if first_line else error_type
