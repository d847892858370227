"""Let pdb treat a recorded frame as a real one, with the source that it ran."""

import ast
import builtins
import inspect
import linecache
import os
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType
from typing import Any

from ..frames.code import info_of
from ..model import Frame, Owner
from ..report.text import printable

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_EMPTY = compile("", "", "exec")


class Duck:
    """Has a frame's attributes, and passes `inspect.isframe`, which `ll` and sticky mode ask."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        #: The framework's frames between this one and the next that is shown.
        self.hidden_callees: list[Frame] = []
        self.f_code = frame.code or _code_for(frame)
        self.f_lineno = frame.line
        self.f_lasti = max(frame.lasti, 0)
        self.f_locals = dict(frame.locals)  # what the user assigns stays out of the evidence
        self.f_globals = frame.globals
        self.f_builtins = vars(builtins)
        self.f_back = self.f_trace = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return FrameType


def is_duck(frame: Any) -> bool:
    return type(frame) is Duck


def is_own(frame: Any) -> bool:
    """Whether this is gradpdb's code."""
    return is_own_file(frame.f_code.co_filename)


def is_own_file(file: str) -> bool:
    return file.startswith(_PACKAGE)


def is_framework(frame: FrameType) -> bool:
    return info_of(frame.f_code, frame.f_globals).hidden


def owner(frame: Any) -> Owner:
    return frame.frame.owner if is_duck(frame) else info_of(frame.f_code, frame.f_globals).owner  # type: ignore[no-any-return]


def variables_of(frames: Iterable[Any]) -> list[object]:
    """The values that the program's frames among these can see by name."""
    own = (frame for frame in frames if owner(frame) != "framework")
    return [value for frame in own for value in list(frame.f_locals.values())]


def is_root(frame: FrameType) -> bool:
    """Whether this frame launched the program."""
    return info_of(frame.f_code, frame.f_globals).is_root


def _code_for(frame: Frame) -> CodeType:
    return _EMPTY.replace(
        co_filename=frame.file, co_name=frame.function, co_firstlineno=max(frame.first_line, 1)
    )


def parameters(frame: Any) -> list[str]:
    """The names of a frame's parameters. Without the code object they come from the source."""
    if not is_duck(frame) or frame.frame.code is not None:
        code = frame.f_code
        stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(
            code.co_flags & inspect.CO_VARKEYWORDS
        )
        return list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars])
    recorded = frame.frame
    try:
        tree = ast.parse("".join(f"{line.rstrip()}\n" for line in recorded.source))
    except (SyntaxError, ValueError):
        return []
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            name = getattr(node, "name", "<lambda>")
            if (first, name) == (recorded.first_line, recorded.function):
                args = node.args
                named = (*args.posonlyargs, *args.args, *args.kwonlyargs, args.vararg, args.kwarg)
                return [each.arg for each in named if each]
    return []


class Sources:
    """Every base reads source through `linecache`: pin there what ran, until the prompt closes."""

    def __init__(self) -> None:
        self._replaced: dict[str, Any] = {}
        self._cleaned: dict[int, tuple[Sequence[str], list[str]]] = {}

    def pin(self, frame: Any, canonical: str) -> None:
        if is_duck(frame):
            source = frame.frame.source
        elif not (source := info_of(frame.f_code, frame.f_globals).source()):
            return
        if id(source) not in self._cleaned:
            lines = [printable(line.rstrip("\r\n")) + "\n" for line in source]
            self._cleaned[id(source)] = (source, lines)
        lines = self._cleaned[id(source)][1]
        for name in (frame.f_code.co_filename, canonical):
            self._replaced.setdefault(name, linecache.cache.get(name))
            # With no modification time, an entry is never checked against the disk.
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)

    def unpin(self) -> None:
        for name, entry in self._replaced.items():
            if entry is None:
                linecache.cache.pop(name, None)
            else:
                linecache.cache[name] = entry
        self._replaced.clear()
        self._cleaned.clear()
