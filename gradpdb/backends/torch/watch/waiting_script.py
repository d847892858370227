"""A failed step of `--watch` at the prompt. The script stands inside a call that the step made.

A retry runs the step's statements beside the script's frame, up to that same call. The frame then
takes over their variables, and goes on from there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ....explain import amend
from ....model import Failure
from ....model.mending import CannotMendError, Edit, Fate, Refusal
from ....runtime import reloading
from ....runtime.detours import Bypass, Detour
from ....runtime.live_frames import assign, frames_from
from ....runtime.tripwire import Tripwire
from ....source import StepStatements, edits, step_between
from ....source.blocks import bound_by, lines_of
from ....source.edits import Version
from ..compat.autodiff import BackwardCall
from ..compat.training import Arguments, closure_in
from ..replay.changes import holds_arrays
from .attempt import Attempt
from .corrections import Correction, apply_to_containers
from .failed_step import FailedStep
from .observer import Observer
from .script_step import Arrived, ScriptStep, in_script
from .waiting import WaitingStep


@dataclass
class _UpToTheStop(Observer):
    """Ends a healthy run where the script stands: after a backward call, or before an update."""

    last_pass: int = 0
    ends_in_backward: bool = True
    #: What that backward call returned.
    results: Any = None
    has_arrived: bool = False

    def backward(self, call: BackwardCall, run: Callable[[], Any]) -> Any:
        results = super().backward(call, run)
        is_inner = call.makes_graph and not call.accumulates
        if self.ends_in_backward and self.passes >= self.last_pass and not is_inner:
            self.results, self.has_arrived = results, True
            raise Arrived
        return results

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> Arguments | None:
        if self.passes >= self.last_pass and closure_in(args[1:], kwargs) is None:
            self.gate(optimizer)
            self.has_arrived = True
            raise Arrived
        return super().before_update(optimizer, args, kwargs)


class WaitingScript(WaitingStep):
    """`detours`: those of the loops that were edited at earlier stops."""

    def __init__(
        self, failed: FailedStep, failure: Failure, detours: list[Detour], in_backward: bool
    ) -> None:
        super().__init__(failed, failure)
        assert isinstance(failed.step, ScriptStep)
        self._step = failed.step
        #: The statements as the frame has them.
        self._own = self._step.learned
        #: The frame whose loop gets an edited body, and statements of that loop.
        self._looping, self._loop = _loop_of(self._step)
        self._detours, self._in_backward = detours, in_backward
        self._last_pass = failed.first.passes
        self._detour: Detour | None = None
        self._observer: _UpToTheStop | None = None
        self.has_reloaded = False

    def _reload(self) -> list[Edit]:
        found, step = super()._reload(), self._step
        self.has_reloaded |= bool(found)
        file = self._own.code.co_filename
        version = reloading.version_of(file)
        if version is None or version.lines is step.statements.source:
            return found
        new = edits.step_in(version, step.statements)
        if new is None or edits.step_in(version, self._own) is None:
            raise CannotMendError(Refusal.STEP_NOT_FOUND)
        self._detour = self._detour_for(self._looping, self._loop, version)
        covered = set(new.lines)
        for detour in [*self._detours, *filter(None, [self._detour])]:
            if detour.old.code.co_filename == file and (now := edits.step_in(version, detour.old)):
                detour.follow(now)
                assert now.loop is not None
                covered.update(range(now.loop.body[0].lineno, lines_of(now.loop).stop))
        self._step, self.has_reloaded = step.edited(new), True
        pending = (Fate.RUNNING, Fate.ALREADY_RUN)
        taken = [e for e in found if e.fate in pending and e.file == file and e.line in covered]
        found = [each for each in found if each not in taken]
        if taken and self._loop.loop is not None:
            found.append(taken[0]._replace(fate=Fate.LOADED, name="the loop's body"))
        return found

    @staticmethod
    def _detour_for(frame: FrameType, old: StepStatements, version: Version) -> Detour | None:
        new = edits.step_in(version, old)
        if new and new.loop and old.loop and edits.has_other_body(old.loop, new.loop):
            return Detour(frame, old, new)
        return None

    def _correct(self, correction: Correction) -> Edit | None:
        frame, name, step = correction.frame, correction.name, self._step
        is_own = (frame.file, frame.function) == (
            self._own.code.co_filename,
            self._own.code.co_name,
        )
        if not is_own or name not in step.statements.names:
            self.failed.step = step
            return super()._correct(correction)
        if correction.containers and not correction.is_assigned:
            return apply_to_containers(correction, step)
        index = edits.place_for(name, self._shown, frame.line, step.statements)
        if index is None:
            return Edit(Fate.COMPUTED, name) if correction.is_assigned else None
        step.correct(index, name, correction.value)
        return Edit(Fate.USED, name)

    def _take_up(self, failed: FailedStep, failure: Failure | None) -> None:
        super()._take_up(failed, failure)
        if failure is not None and isinstance(failed.step, ScriptStep):
            #: The statements that the prompt's frames ran.
            self._shown: StepStatements = failed.step.statements

    def _attempt(self) -> Attempt:
        attempt = Attempt(self._step, self.failed.habits, keeps_updates=True)
        plain = attempt.observer
        self._observer = attempt.observer = _UpToTheStop(
            plain.parameters,
            self.failed.first.options,
            at_once=True,
            undo=plain.undo,
            last_pass=self._last_pass,
            ends_in_backward=self._in_backward,
        )
        return attempt

    def _add_context(self, failure: Failure, failed: FailedStep) -> None:
        assert failure.finding is not None
        amend(failure, **vars(in_script(failure.finding, failed)))

    def has_arrived(self) -> bool:
        """Whether a retry has done the step up to where the script stands."""
        return not self.is_skipped and self._observer is not None and self._observer.has_arrived

    def resume(self, tripwire: Tripwire) -> Any:
        """Let the frame go on. Returns what the backward call that it stands in is to return."""
        frame, function, extras = self._step.frame, self._step.function, {}
        prefetches = self._step.prefetches()
        if function.variables is not None and self.is_skipped:
            fetched = bound_by(prefetches)
            old = function.variables.items()
            assign(frame, {n: v for n, v in old if holds_arrays(v) and n not in fetched})
        elif function.variables is not None:
            extras = assign(frame, function.results())
        if self._detour is not None:
            if self._looping is frame:
                self._detour.extras, self._detour.finishes_round = extras, self.has_arrived()
            self._detours.append(self._detour)
            tripwire.divert(self._looping, self._detour)
        if not self.has_arrived():
            tripwire.divert(frame, Bypass(frame, self._own, prefetches if self.is_skipped else ()))
        return self._observer.results if self._observer and self.has_arrived() else None


def _loop_of(step: ScriptStep) -> tuple[FrameType, StepStatements]:
    """The step's own, unless it is in a closure that a caller's loop makes anew in each round."""
    own = step.learned
    for frame in frames_from(step.frame.f_back) if own.loop is None else ():
        code, line = frame.f_code, frame.f_lineno
        if any(each is own.code for each in code.co_consts):
            call = step_between(code, own.source, line, line, lambda *_: False)
            if call is not None and call.loop and own.first_line in lines_of(call.loop):
                return frame, call
    return step.frame, own
