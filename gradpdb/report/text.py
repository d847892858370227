"""The diagnosis as text for a terminal: what happened, where, why, and what to try."""

import os
import re
import sys
import textwrap
from contextlib import suppress
from itertools import islice
from numbers import Integral
from typing import Any, TextIO

from .. import source
from ..explain import order_words
from ..model import (
    Absent,
    Failure,
    Frame,
    Stack,
    blamed_frame,
    brief,
    is_array,
    is_legible,
    short_path,
)
from ..runtime.faults import report_fault
from .terminal import ColorSystem, Style, cell_len

_MOST_STEPS = 8
_MOST_VARIABLES = 6
_MOST_CALLERS = 2
_FARTHEST_CALLER = 200
_MOST_ARGUMENTS = 2
_MOST_SOURCE_LINES = 4
_LONGEST_SENTENCE = 700
_LONGEST_SOURCE = 200
_LONGEST_VALUE = 40
_GLUE = "\xa0"  # a space that wrapping does not break at

# Control characters, the marks that reorder a line, and what no encoding can write.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey. Newlines and tabs stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, OSError, ValueError):
        return False


def wants_color(stream: Any) -> bool:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not plain and is_terminal(stream)


def width_of(stream: Any) -> int | None:
    """A terminal's columns. None for a file or a pipe, whose lines are better left whole."""
    if not is_terminal(stream):
        return None
    columns = os.environ.get("COLUMNS", "")
    if columns.isdecimal() and int(columns):
        return int(columns)
    with suppress(AttributeError, OSError, ValueError):
        return os.get_terminal_size(stream.fileno()).columns or 80
    return 80


def write(stream: Any, text: str) -> None:
    """Write in one piece, whatever the stream's encoding and whether or not it is open."""
    with suppress(AttributeError, LookupError, OSError, ValueError):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


def underline(frame: Frame, line: int | None = None) -> str:
    """Carets under the running sub-expression, to go below the stripped, printable source line.

    Empty where that is not known, or is the whole line.
    """
    span, line = frame.span, line or frame.line
    if span is None or not span.line <= line <= min(span.end_line, len(frame.source)):
        return ""
    whole = frame.source[line - 1].rstrip().encode(errors="replace")
    first = len(whole) - len(whole.lstrip())
    start = max(span.column, first) if line == span.line else first
    end = min(span.end_column, len(whole)) if line == span.end_line else len(whole)
    if start >= end or (start == first and whole[end:].lstrip()[:1] in (b"", b"#")):
        return ""
    before, inside = (
        printable(part.decode(errors="replace")) for part in (whole[first:start], whole[start:end])
    )
    return blank(before) + "^" * cell_len(inside)


def blank(text: str) -> str:
    """White space as wide as the text."""
    return "\t".join(" " * cell_len(part) for part in text.split("\t"))


def show(failure: Failure, file: TextIO | None = None) -> None:
    """Write the diagnosis, by default to stderr. A fault in here never reaches the caller."""
    stream = sys.stderr if file is None else file
    try:
        text = render(failure, width=width_of(stream), color=wants_color(stream))
    except Exception as error:
        with suppress(Exception):  # under GRADPDB_STRICT it raises
            report_fault("writing the diagnosis", error)
        text = printable(str(failure.diagnosis))
    write(stream, text + "\n")


def render(failure: Failure, *, width: int | None = None, color: bool = False) -> str:
    """With no `width`, lines are not wrapped."""
    diagnosis = failure.diagnosis
    page = _Page(width, color)
    page.sentence("gradpdb: ", diagnosis.summary, "bold red", hang=2)
    page.gap()
    _place(page, failure)
    page.gap()
    steps = list(enumerate(diagnosis.trail, 1))
    left_out = range(_MOST_STEPS - 3, len(steps) - 2) if len(steps) > _MOST_STEPS else range(0)
    for number, step in steps:
        if number - 1 not in left_out:
            page.sentence(f"  {number}. ", step.what, "bold")
        elif number - 1 == left_out[0]:
            page.sentence("     ", f"... {len(left_out)} more steps, which `trail` lists")
    if len(diagnosis.levels) > 1:
        order = failure.node.order if failure.node else 0
        part = f", a part of the {order_words(order)}" if order else ""
        page.sentence(
            "  ", f"The node that failed is {diagnosis.levels[0]}{part}; `levels` lists the chain."
        )
    elif diagnosis.levels and diagnosis.kind == "backward-nonfinite":
        page.sentence("  ", f"The node that failed is {diagnosis.levels[0].node}.")
    if diagnosis.hint:
        page.sentence("  Try: ", diagnosis.hint, "bold green")
    for remark in diagnosis.remarks:
        page.sentence("  ", remark, style="dim")
    return "\n".join(page.lines).rstrip("\n")


class _Page:
    """Collects lines. All text is made printable on its way in."""

    def __init__(self, width: int | None, color: bool) -> None:
        self.width = width and max(width, 20)
        self.color = color
        self.lines: list[str] = []

    def paint(self, text: str, style: str) -> str:
        if not (self.color and style):
            return text
        return Style.parse(style).render(text, color_system=ColorSystem.STANDARD)

    def gap(self) -> None:
        if self.lines[-1]:
            self.lines.append("")

    def sentence(
        self, lead: str, text: str, lead_style: str = "", style: str = "", hang: int | None = None
    ) -> None:
        lead = printable(lead)
        text = printable(" ".join(_cut(text, _LONGEST_SENTENCE).split("\n")))
        indent = " " * (len(lead) if hang is None else hang)
        lines = [lead + text]
        if self.width and len(lines[0]) > self.width:
            # Paths and names stay whole, for terminals that make links of them.
            lines = textwrap.wrap(
                lines[0],
                self.width,
                subsequent_indent=indent,
                break_long_words=False,
                break_on_hyphens=False,
            )
        first, *rest = (line.replace(_GLUE, " ") for line in lines)
        cut = len(lead)
        self.lines.append(self.paint(first[:cut], lead_style) + self.paint(first[cut:], style))
        self.lines += [self.paint(line, style) for line in rest]

    def source(self, frame: Frame) -> None:
        """The lines of the running expression, each cut to the part that matters."""
        span = frame.span
        last = span.end_line if span and span.line == frame.line else frame.line
        last = min(last, frame.line + _MOST_SOURCE_LINES - 1, len(frame.source))
        numbers = range(frame.line, last + 1)
        texts = [printable(frame.source[number - 1].rstrip()) for number in numbers]
        margin = min(len(text) - len(text.lstrip()) for text in texts if text)
        for number, text in zip(numbers, texts, strict=True):
            gutter = f"  {number:>{len(str(last))}} {'>' if number == frame.line else ' '}  "
            text = text[margin:]
            carets = underline(frame, number) if number == frame.line else ""
            carets = carets and text[: len(text) - len(text.lstrip())] + carets
            room = (self.width or _LONGEST_SOURCE) - len(gutter)
            text, carets = _window(text.replace("\t", " "), carets.replace("\t", " "), room)
            self.lines.append(self.paint(gutter, "dim") + self.paint(text, "bold"))
            if carets:
                self.lines.append(" " * len(gutter) + self.paint(carets, "bold red"))


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: max(longest - 3, 1)] + "..."


def _window(text: str, carets: str, room: int) -> tuple[str, str]:
    if len(text) <= room:
        return text, carets
    skip = carets.find("^") - room // 4
    if len(carets) > room - 3 and skip > 3:
        text, carets = "..." + text[skip:], "   " + carets[cell_len(text[:skip]) :]
    return _cut(text, room), carets[:room].rstrip()


def _place(page: _Page, failure: Failure) -> None:
    culprit = failure.diagnosis.culprit
    if culprit is None:
        return
    place = f"  {short_path(culprit.file)}:{culprit.line} in {culprit.function}"
    details = [f"({culprit.module})"] if culprit.module else []
    if culprit.position:
        details.append(f"at position {culprit.position}")
    stack = failure.culprit.stack if failure.culprit else ()
    frame = blamed_frame(stack)
    variables, callers = moment(stack)
    details.append("  " + variables)
    page.sentence(place, " ".join(["", *details]).rstrip(), "bold cyan", hang=4)
    if frame is None:
        return
    if frame.text:
        page.source(frame)
    else:
        page.sentence("  ", "(its source is not available)", style="dim")
    for caller in callers:
        page.sentence("  ", caller)


def moment(stack: Stack) -> tuple[str, list[str]]:
    """The variables to show beside the blamed line, and the lines to show below it."""
    frame = blamed_frame(stack)
    if frame is None:
        return "", []
    named = [*_counters(frame), *source.names_on_line(frame, _MOST_SOURCE_LINES)]
    return _variables(frame, named), [
        f"called from {caller.where} in {caller.function}   {counters}"
        for caller, counters in _callers(stack, frame)
    ]


def _callers(stack: Stack, frame: Frame) -> list[tuple[Frame, str]]:
    """The nearest callers that say which iteration or which sample this was."""
    found = []
    for at in reversed(range(stack.index(frame))[-_FARTHEST_CALLER:]):
        caller = stack[at]
        # A loop in the user's own code speaks for itself. One in a library only hands out numbers.
        is_called_back = caller.owner == "user" and at > 0 and stack[at - 1].owner != "user"
        arguments = is_called_back or caller.function == "__getitem__"
        if caller.owner != "framework" and (
            text := _variables(caller, _counters(caller, arguments))
        ):
            found.append((caller, text))
    return found[:_MOST_CALLERS]


def _counters(frame: Frame, arguments: bool = True) -> list[str]:
    """The plain variables that identify the moment: a call's numbers, then those of its loops."""

    def plain(names: list[str]) -> list[str]:
        values = {name: frame.locals[name] for name in names if name in frame.locals}
        return [name for name, each in values.items() if is_legible(each, 0) and not is_array(each)]

    given = plain(source.required_parameters(frame)) if arguments else []
    if frame.function != "__getitem__":  # whose key may be of any type
        given = [name for name in given if _is_whole_number(frame.locals[name])]
    loops = plain([*source.while_counters(frame), *source.loop_variables(frame)])
    return [*given[:_MOST_ARGUMENTS], *loops]


def _is_whole_number(value: object) -> bool:
    return issubclass(type(value), Integral) and type(value) is not bool


def _variables(frame: Frame, names: list[str]) -> str:
    shown = []
    for name in dict.fromkeys(names):
        if name not in frame.locals:
            continue
        value = frame.locals[name]
        if type(value) is Absent and value.freed:
            shown.append(f"{name}: {value.short}")
        elif is_legible(value):  # the type of a module, a function or some object says little
            note = f" ({frame.notes[name]})" if name in frame.notes else ""
            text = _cut(brief(value), _LONGEST_VALUE)
            shown.append(f"{name}{':' if is_array(value) else ' ='} {text}{note}")
    glued = (each.replace(" ", _GLUE) if len(each) < 15 else each for each in shown)
    return ", ".join(islice(glued, _MOST_VARIABLES))
