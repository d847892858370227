"""One frame of a stack, as it was at some moment."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

# "framework" also covers the standard library and gradpdb: code that is never to blame.
Owner = Literal["user", "library", "framework"]


class Span(NamedTuple):
    """The sub-expression that was running. Columns count UTF-8 bytes, as in `co_positions`."""

    line: int
    end_line: int
    column: int
    end_column: int


@dataclass(eq=False)
class Frame:
    """A place in the program, with its source and its variables."""

    file: str
    line: int
    function: str
    first_line: int = 1
    owner: Owner = "user"
    span: Span | None = None
    #: The whole file as it was when the frame ran; empty when there is no source.
    source: Sequence[str] = ()
    locals: dict[str, Any] = field(default_factory=dict)
    globals: dict[str, Any] = field(default_factory=dict)
    #: Names whose value is no longer that of the moment, each with what to tell the user.
    notes: dict[str, str] = field(default_factory=dict)
    #: A frame from a dump has no code object.
    code: CodeType | None = None
    lasti: int = -1
    #: Gives the same call as it is now or as it ended, or None once that is forgotten.
    live: Callable[[], "Frame | None"] | None = None

    @property
    def text(self) -> str:
        """The source line, stripped."""
        return self.source[self.line - 1].strip() if 0 < self.line <= len(self.source) else ""

    @property
    def where(self) -> str:
        return f"{short_path(self.file)}:{self.line}"


#: Outermost frame first, as in a traceback.
Stack = tuple[Frame, ...]


def blamed_frame(stack: Stack) -> Frame | None:
    """The innermost frame outside the framework and gradpdb."""
    return next((frame for frame in reversed(stack) if frame.owner != "framework"), None)


def user_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's own code."""
    return next((frame for frame in reversed(stack) if frame.owner == "user"), None)


#: Each may know a better name for a file, such as `In[3]` for a notebook's cell.
file_namers: list[Callable[[str], str | None]] = []


def short_path(file: str) -> str:
    """A path for messages: relative to its package root or the working directory, else its name."""
    for namer in file_namers:
        if name := namer(file):
            return name
    _, found, inside = file.rpartition(f"site-packages{os.sep}")
    if found:
        return inside
    if not os.path.isabs(file):
        return file
    try:
        relative = os.path.relpath(file)
    except (OSError, ValueError):  # the working directory is gone, or on another drive
        return file
    return os.path.basename(file) if relative.startswith(os.pardir) else relative
