"""A step that is some statements of a running script, and no function of its own."""

import ast
import copy
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor

from .... import frames
from ....model import Finding, Stack
from ....model.findings.remarks import ReplayedLines
from ....runtime.live_frames import Detached, frames_from, variables_of
from ....source import StepStatements
from ....source.blocks import bound_by
from ....source.edits import Alignment
from ..replay.changes import holds_arrays
from ..replay.named import resized_by
from .failed_step import FailedStep
from .step import TrainingStep


class Arrived(BaseException):
    """Ends a retry that has come to the place where the script stands."""


@dataclass(kw_only=True)
class ScriptStep(TrainingStep):
    """One round of the statements. Calling `function` runs them again, beside their frame."""

    function: Detached
    frame: FrameType
    statements: StepStatements
    #: Module-level variables that a run begins with, in place of those from before the step.
    kept: dict[str, Any] = field(default_factory=dict)
    #: The statements as the frame has them. `statements` may be fewer, or edited.
    learned: StepStatements
    #: Values from the prompt, by name, each with the number of the statement that it precedes.
    corrected: dict[str, tuple[int, object]] = field(default_factory=dict)

    @classmethod
    def at(
        cls, frame: FrameType, statements: StepStatements, optimizers: Sequence[Any], **more: Any
    ) -> "ScriptStep":
        """The frame is about to run the statements."""
        own = variables_of(frame)
        for name in resized_by(statements.code) & own.keys() if own else ():
            if own is not None and type(own[name]) is np.ndarray:
                own[name] = own[name].copy()  # numpy would refuse to resize one that we hold
        step = cls(
            function=Detached(statements.compiled, statements.source, frame.f_globals, own),
            args=(),
            kwargs={},
            optimizers=optimizers,
            frame=frame,
            statements=statements,
            learned=statements,
            **more,
        )
        step.variables = step.variables_of(statements)
        return step

    def variables_of(self, statements: StepStatements) -> list[tuple[dict[str, Any], str]]:
        own, namespace = self.function.variables, self.function.namespace
        local = () if own is None else statements.compiled.co_freevars
        return [
            (own if own is not None and name in local else namespace, name)
            for name in statements.names
        ]

    def running(self, statements: StepStatements, values: dict[str, Any]) -> "ScriptStep":
        """The same round with other statements, which begin with these values."""
        own = self.function.variables
        own, kept = (None, self.kept | values) if own is None else (own | values, {})
        function = Detached(statements.compiled, statements.source, self.function.namespace, own)
        step = replace(self, function=function, statements=statements, kept=kept)
        step.variables = step.variables_of(statements)
        return step

    def shorter(self) -> Iterator["ScriptStep"]:
        """For a batch that cannot be fetched again: take it from the variables that it is in."""
        now = variables_of(self.frame) or dict(self.frame.f_globals)
        for statements, names in list(self.statements.shorter()):
            values = {name: now[name] for name in names if name in now}
            yield self.running(statements, values)

    def run(self) -> None:
        self.function.namespace.update(self.kept)
        if self.corrected:
            self.function.code = self.statements.pausing(lambda number: self._put_in(number))
        with suppress(Arrived):
            super().run()

    def correct(self, number: int, name: str, value: object) -> None:
        self.corrected[name] = number, value

    def _put_in(self, number: int) -> None:
        for name, (before, value) in self.corrected.items():
            if before == number:  # a copy, since the step may write to it and then be undone
                is_data = isinstance(value, Tensor) and not value.requires_grad
                self.function.set(name, value.clone() if is_data and number else value)  # type: ignore[attr-defined]

    def edited(self, statements: StepStatements) -> "ScriptStep":
        step = self.running(statements, {})
        span = Alignment(self.statements.statements, statements.statements).span
        step.corrected = {
            name: (span(n).start, value) for name, (n, value) in self.corrected.items()
        }
        return step

    def is_on_the_stack(self) -> bool:
        inside = self.frame.f_lineno in self.statements.lines
        return inside and self.frame in frames_from(sys._getframe())

    def has_more_to_do(self) -> bool:
        """Whether the frame stands early enough for more of the step to follow."""
        return self.frame.f_lineno not in self.statements.closing

    def is_fed(self) -> bool:
        variables = self.function.variables or self.function.namespace
        return any(holds_arrays(variables.get(name), 1) for name in self.statements.given)

    def prefetches(self) -> list[ast.stmt]:
        variables = self.function.namespace | (self.function.variables or {})
        return self.learned.prefetches(lambda name: holds_arrays(variables.get(name), 1))

    def fetches_ahead(self) -> bool:
        return bool(self.prefetches())

    def holds_next_batch(self, holder: object, name: object) -> bool:
        is_own = holder is self.function.namespace or holder is self.function.variables
        return is_own and name in bound_by(self.prefetches())

    def own_frames(self, stack: Stack) -> Stack:
        codes = (self.frame.f_code, self.function.code)
        starts = [n for n, frame in enumerate(stack) if any(frame.code is each for each in codes)]
        if not starts:
            return ()
        first, names = copy.copy(stack[starts[-1]]), self.statements.names
        first.locals = {name: first.locals[name] for name in names if name in first.locals}
        return first, *stack[starts[-1] + 1 :]


def in_script(found: Finding, failed: FailedStep) -> Finding:
    """A replay's stacks end at its statements: put the script's own callers above them."""
    step, call = failed.step, found.call
    assert isinstance(step, ScriptStep)
    if found.graph is not None:
        callers = frames.stack_of_frame(step.frame.f_back)
        for site in found.sites():
            site.stack = callers + site.stack
        call = callers + call
    replayed = ReplayedLines(step.statements.code.co_filename, step.statements.lines)
    return replace(found, call=call, remarks=(*found.remarks, *failed.remarks, replayed))
