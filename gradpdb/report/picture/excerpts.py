"""A few lines of source around a frame, without secrets, the running sub-expression marked."""

from collections.abc import Sequence
from typing import Any

from ...model import Frame
from ..secrets import Cleaner
from . import words

_CONTEXT_LINES = 3
_LINE_CHARS = 240
_QUOTED_CHARS = 110


class Excerpts:
    """The files that a page quotes, each cleaned of secrets once."""

    def __init__(self, cleaner: Cleaner) -> None:
        self._cleaner = cleaner
        #: By id. The original is kept so that no other takes its id.
        self._files: dict[int, tuple[Sequence[str], list[str]]] = {}

    def excerpt(self, frame: Frame) -> list[list[Any]]:
        """Rows of line number, whether it is the frame's line, and its text in three parts."""
        cleaned = self._cleaned(frame.source)
        if not 0 < frame.line <= len(cleaned):
            return []
        first = max(frame.line - _CONTEXT_LINES, 1)
        window = cleaned[first - 1 : frame.line + _CONTEXT_LINES]
        # Once more, for the secrets that were met after the file was read.
        lines = [self._cleaner.text(line).rstrip() for line in window]
        indent = min((len(line) - len(line.lstrip()) for line in lines if line), default=0)
        rows = []
        for number, line in enumerate(lines, first):
            # The sub-expression's columns say nothing about a line that was changed.
            intact = line == frame.source[number - 1].rstrip()
            start, end = _running(frame, number, line) if intact else (0, 0)
            start, end = max(start, indent), max(end, indent)
            parts = _window(line[indent:start], line[start:end], line[end:], _LINE_CHARS)
            texts = [words.one_line(part.replace("\t", "    ")) for part in parts]
            rows.append([number, number == frame.line, *texts])
        return rows

    def quote(self, frame: Frame) -> tuple[str, str, str] | None:
        """The frame's own line, shorter still, in the same three parts."""
        for _, is_now, before, running, after in self.excerpt(frame):
            if is_now:
                before, after = before.lstrip(), after if running else after.lstrip()
                return _window(before, running, after, _QUOTED_CHARS)
        return None

    def _cleaned(self, source: Sequence[str]) -> list[str]:
        if id(source) not in self._files:
            self._files[id(source)] = source, self._cleaner.source(source)
        return self._files[id(source)][1]


def _window(before: str, running: str, after: str, room: int) -> tuple[str, str, str]:
    """Cut a long line to what lies around the running part."""
    if len(running) > room:
        running, after = running[:room] + "...", ""
    spare = max(room - len(running), 20)
    left = min(len(before), max(spare // 2, spare - len(after)))
    right = spare - left
    before = before if left == len(before) else "..." + before[-left:]
    return before, running, after if len(after) <= right else after[:right] + "..."


def _running(frame: Frame, number: int, line: str) -> tuple[int, int]:
    span = frame.span
    if span is None or not span.line <= number <= span.end_line:
        return 0, 0

    def index(column: int) -> int:
        return len(line.encode(errors="replace")[:column].decode(errors="ignore"))

    start = index(span.column) if number == span.line else len(line) - len(line.lstrip())
    return start, index(span.end_column) if number == span.end_line else len(line)
