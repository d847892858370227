"""Make a running call leave out some statements, or run an edited loop body in place of its own."""

import ast
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

from ..source import StepStatements
from ..source.blocks import index_at, last_index_at, lines_of
from ..source.edits import Alignment
from ..source.loop_bodies import compile_body
from .live_frames import (
    Detached,
    assign,
    is_detached,
    jump_to,
    jump_to_line,
    loop_head,
    variables_of,
)


class _Leave(BaseException):
    """The new body has come to a `break` or a `return`. It tells where the old one has that."""


def _leave(offset: int) -> None:
    raise _Leave(offset)


def _traced(runner: Detached) -> None:
    sys.settrace(sys.gettrace())  # on 3.11, `call_tracing` alone does not switch it back on
    runner()


def _next_round(frame: FrameType, loop: ast.stmt) -> None:
    if isinstance(loop, ast.While) and not is_detached(frame):
        jump_to_line(frame, loop.lineno)
    else:
        jump_to(frame, loop_head(frame.f_code, frame.f_lasti))


class Detour:
    """A `tripwire.Diversion` for a frame that is in the loop of the step `old`.

    It takes over after the statement that the frame is in, and then at the start of each round.
    """

    def __init__(self, frame: FrameType, old: StepStatements, new: StepStatements) -> None:
        assert old.loop is not None and new.loop is not None
        self.old, self._loop = old, old.loop
        self.follow(new)
        index = last_index_at(old.loop.body, frame.f_lineno) or 0
        rest = Alignment(old.loop.body, new.loop.body).span(index).stop
        self._current: range | None = lines_of(old.loop.body[index])
        self._rest = compile_body(old, new, rest, _leave) if new.loop.body[rest:] else None
        #: If not, the present round goes on in the old code.
        self.finishes_round = True
        #: A function's variables that only the new body has.
        self.extras: dict[str, Any] = {}

    def follow(self, new: StepStatements) -> None:
        """From the next round on, run this version."""
        self._body, self._source = compile_body(self.old, new, 0, _leave), new.source

    def __call__(self, frame: FrameType) -> bool:
        line, body = frame.f_lineno, self._loop.body
        if self._current is None:
            if line in lines_of(body[0]) and not self._run(frame, self._body):
                _next_round(frame, self._loop)
        elif line not in self._current:
            self._current = None
            if self.finishes_round:
                self._finish_round(frame)
        return True

    def _finish_round(self, frame: FrameType) -> None:
        line, body = frame.f_lineno, self._loop.body
        if line not in range(self._loop.lineno, lines_of(body[-1]).stop):
            return  # it has left the loop
        has_left = self._rest is not None and self._run(frame, self._rest)
        if not has_left and line >= body[0].lineno:
            _next_round(frame, self._loop)

    def _run(self, frame: FrameType, code: CodeType) -> bool:
        """True if it has sent the frame out of the loop."""
        own = variables_of(frame)
        runner = Detached(
            code, self._source, frame.f_globals, None if own is None else self.extras | own
        )
        offset = None
        try:
            sys.call_tracing(_traced, (runner,))  # the step in there is watched like any other
        except _Leave as leaving:
            offset = leaving.args[0]
        finally:
            if runner.variables is not None:
                self.extras = assign(frame, runner.results())
        if offset is not None:
            jump_to(frame, offset)
        return offset is not None


class Bypass:
    """A `tripwire.Diversion` that leaves out the rest of a step, after the present statement.

    The statements that are `kept` still run, unless they are inside another.
    """

    def __init__(self, frame: FrameType, step: StepStatements, kept: Sequence[ast.stmt]) -> None:
        self._step = step
        self._kept = [lines_of(each) for each in kept if each in step.block]
        self._current = lines_of(step.block[index_at(step.block, frame.f_lineno) or 0])

    def __call__(self, frame: FrameType) -> bool:
        step, line = self._step, frame.f_lineno
        if line in self._current:
            return True
        if line not in step.lines:
            return False
        if ahead := [each for each in self._kept if line < each.stop]:
            self._current = ahead[0]
            if line not in self._current:
                jump_to_line(frame, self._current.start)
            return True
        if step.end + 1 < len(step.block):
            jump_to_line(frame, lines_of(step.block[step.end + 1]).start)
        elif step.loop is not None and step.block is step.loop.body:
            _next_round(frame, step.loop)
        elif line not in step.closing:  # nothing follows: the last one runs, with no gradients
            jump_to_line(frame, step.closing.start)
        return False
