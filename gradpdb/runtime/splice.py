"""Put the forward frames at the end of an exception's traceback, where any debugger opens."""

import ast
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType, TracebackType
from typing import Any

from ..frames import entries_of
from ..model import Failure, Frame

#: Of a deep stack, this many of the innermost frames are spliced.
_MOST_FRAMES = 100
# Kept for good: on 3.12, closing a generator would link its frame to ours after all.
_idle_callers: list[tuple[Iterator[FrameType], list[Callable[[], FrameType]]]] = []


def forward_pass() -> FrameType:
    return sys._getframe()


# The frame that stands between the real traceback and the forward frames. It has no source.
forward_pass.__code__ = forward_pass.__code__.replace(
    co_filename="<gradpdb: the frames below ran earlier, and led to this failure>"
)


def splice(error: BaseException, failure: Failure) -> None:
    """Append a marker frame and the culprit's stack. A second call changes nothing."""
    entries = entries_of(error.__traceback__)
    if failure.culprit is None or any(map(_is_marker, entries)):
        return
    frames = [frame for frame in failure.culprit.stack if frame.owner != "framework"]
    tail = None
    for frame in reversed(frames[-_MOST_FRAMES:]):
        tail = _entry(_detached(eval, _code(frame), frame.globals, dict(frame.locals)), tail)
    tail = _entry(_detached(forward_pass), tail)
    if entries:
        entries[-1].tb_next = tail
    else:
        BaseException.with_traceback(error, tail)  # a frozen class refuses plain assignment


def unspliced(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback as Python made it. The given one is left as it is."""
    entries = entries_of(traceback)
    end = next((index for index, entry in enumerate(entries) if _is_marker(entry)), None)
    if end is None:
        return traceback
    copy = None
    for entry in reversed(entries[:end]):
        copy = TracebackType(copy, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return copy


def is_stand_in(code: CodeType) -> bool:
    """Whether it only has the name and the place of some code of the program's."""
    return any(each is sys._getframe for each in code.co_consts)


def _is_marker(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code is forward_pass.__code__


def _entry(frame: FrameType, following: TracebackType | None) -> TracebackType:
    return TracebackType(following, frame, frame.f_lasti, frame.f_lineno)


def _code(frame: Frame) -> CodeType:
    """Code that only returns its own frame, with the name and position of the original."""
    first = max(1, min(frame.first_line, frame.line))
    line, end_line, column, end_column = frame.line, frame.line, -1, -1
    if frame.span and frame.span.line == frame.line:
        line, end_line, column, end_column = frame.span
    tree = ast.parse("[...][0]()", mode="eval")
    for node in ast.walk(tree.body):
        if isinstance(node, ast.expr):
            # Lines count from the first one, which is set below.
            node.lineno, node.end_lineno = line - first + 1, end_line - first + 1
            node.col_offset, node.end_col_offset = column, end_column
    code = compile(tree, frame.file, "eval", dont_inherit=True)
    return code.replace(
        co_name=frame.function,
        co_qualname=frame.code.co_qualname if frame.code else frame.function,
        co_firstlineno=first,
        co_consts=tuple(sys._getframe if each is ... else each for each in code.co_consts),
    )


def _detached(function: Callable[..., Any], *arguments: Any) -> FrameType:
    """Make a frame whose `f_back` leads nowhere.

    An ended frame keeps its callers alive, and ours hold the exception: that cycle would keep a
    caught failure's graph until the next collection. A suspended generator has no caller.
    """
    try:
        caller, tasks = _idle_callers.pop()
    except IndexError:
        tasks = []
        caller = _caller(tasks)
    tasks.append(partial(function, *arguments))
    # A pdb that is stepping, or has a breakpoint on the forward line, must not stop in here.
    tracer = sys.gettrace()
    is_pdb = getattr(tracer, "__name__", None) == "trace_dispatch" and hasattr(
        getattr(tracer, "__self__", None), "breaks"
    )
    if is_pdb:
        sys.settrace(None)
    try:
        frame = next(caller)
    finally:
        if is_pdb:
            sys.settrace(tracer)
    _idle_callers.append((caller, tasks))
    return frame


def _caller(tasks: list[Callable[[], FrameType]]) -> Iterator[FrameType]:
    while True:
        yield tasks.pop()()
