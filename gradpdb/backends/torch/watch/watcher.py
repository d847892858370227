"""Run a program's training steps, and deal with one that fails."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from .... import frames
from ....explain import amend, explain
from ....model import Failure, NonFiniteGradientError
from ....model.findings import remarks
from ....model.findings.doubts import ReplayFailed
from ....model.findings.values import Arrival
from ....runtime import session
from ....runtime.faults import contained, say, say_once
from ....runtime.options import Options
from ..compat import memory
from . import findings, hooks, saved
from .check import kinds_in
from .failed_step import FailedStep, deserves_replay
from .observer import Halt, Observer
from .replay import Replay
from .step_state import Habits, StepState, TrainingStep
from .undo import Undo, excuse_scaler

#: After this many skips in a row, the random numbers or the inputs may be what is bad.
_MOST_REWINDS = 3
_DEFAULTS = Options()


class Reactions(NamedTuple):
    """What the front ends do for a watcher."""

    show: Callable[[Failure], None]
    #: Shows the failure of this exception, and opens the prompt on it.
    prompt: Callable[[BaseException], None]


class Watcher:
    """Runs the steps of one watched function or trainer."""

    def __init__(self, on_failure: str, save: str | None, reactions: Reactions) -> None:
        self._on_failure, self._save, self._reactions = on_failure, save, reactions
        self._habits = Habits()
        self._midway: set[int] = set()
        self._skips_in_a_row = 0
        self._has_seen_backward = False
        self._reported: set[object] = set()
        self._until_next_step = ExitStack()
        #: Called before a replay, to change things until it ends.
        self.during_replay: Callable[[ExitStack], None] | None = None

    def call(self, step: TrainingStep, skipped: Any = None, scale: float | None = None) -> Any:
        """Run the step. Returns its result, or `skipped`."""
        if session.pauses or isinstance(hooks.current(), (Observer, Replay)):
            return step.run()
        habits, observer = self._habits, None
        habits.steps += 1
        self._until_next_step.close()
        with contained("preparing to watch a step"):
            before = StepState(step, habits)
            observer = self._observer(step, before, scale)
        if observer is None:
            return step.run()
        try:
            with hooks.listening(observer):
                result = step.run()
        except Halt:
            pass
        except (Exception, SystemExit) as error:
            if self._raised(FailedStep(step, before, observer, habits), error):
                return skipped
            raise
        else:
            if observer.alarm is None and observer.look() is None:
                self._went_well(before, observer)
                return result
            del result
        # Outside the `except`, so that no exception of ours is chained to the one raised here.
        self._found(FailedStep(step, before, observer, habits))
        return skipped

    def retry(self, step: TrainingStep, path: str | os.PathLike[str]) -> Any:
        """Run a saved step. The arguments in `step` replace the saved ones."""
        record = saved.load(path)
        step.args, step.kwargs = record.arguments(step.function, step.args, step.kwargs)
        record.restore(StepState(step, Habits()))
        again = Watcher(
            "prompt" if self._on_failure == "prompt" else "raise", None, self._reactions
        )
        again._habits.steps = record.step - 1
        return again.call(step, scale=record.scale)

    def _observer(self, step: TrainingStep, before: StepState, scale: float | None) -> Observer:
        undo = None
        if self._on_failure == "skip":
            undo = Undo(before.parameters, self._midway, first=self._habits.steps == 1)
        # An optimizer of another sort runs no hooks.
        has_hooks = [isinstance(each, torch.optim.Optimizer) for each in step.optimizers]
        at_once = not (has_hooks and all(has_hooks))
        options = session.options() if session.recording() else _DEFAULTS
        return Observer(
            before.parameters,
            options if options.checks_values else _DEFAULTS,
            step.optimizers,
            at_once=at_once,
            checks_inner=at_once,
            together=is_shared(before),
            undo=undo,
            scale=scale,
        )

    def _went_well(self, before: StepState, observer: Observer) -> None:
        self._skips_in_a_row = 0
        self._habits.written.update(before.lost())
        self._has_seen_backward |= observer.passes > 0
        if not self._has_seen_backward and self._habits.steps == 10:
            say_once("the watched step has made no backward call, so there is nothing to check")

    def _raised(self, failed: FailedStep, error: BaseException) -> bool:
        """Add the diagnosis to the step's own exception. True if the batch is skipped instead."""
        observer, failure = failed.first, None
        if not deserves_replay(error):
            return False
        with contained("explaining an exception"):
            from_backward = _is_behind(observer.error, error)
            if from_backward and session.recording():
                failure = session.failure_of(error)
            elif from_backward:
                failed.error = observer.error
                failure = explain(failed.diagnose(goes_on=True, meanwhile=self.during_replay))
            elif not observer.together and observer.look() is not None:
                # Such as clipping with `error_if_nonfinite`, or the program's own assertion.
                observer.stack = frames.stack_of_traceback(error.__traceback__)
                failure = explain(failed.diagnose(goes_on=True, meanwhile=self.during_replay))
            elif session.recording():
                failure = session.failure_of(error)
            elif (found := failed.diagnose_stop(error, self.during_replay)) is not None:
                failure = explain(found)
        if failure is None:
            return False
        if isinstance(error, NonFiniteGradientError):  # recording was on already
            failed.hopeless = any(map(kinds_in, failed.before.parameters))
            return self._react(failed, failure, error)
        self._write(failed)
        self._add_context(failure, failed, suggests_skip=False)
        session.attach_failure(error, failure)
        if self._on_failure == "prompt":
            self._reactions.prompt(error)
        return False

    def _found(self, failed: FailedStep) -> None:
        observer = failed.first
        found = findings.unexplained(failed.before, observer.alarm, ReplayFailed(), observer.stack)
        failure = explain(found)
        with contained("explaining a failed step"):
            failure = explain(failed.diagnose(self._on_failure == "skip", self.during_replay))
        self._react(failed, failure, None)

    def _add_context(self, failure: Failure, failed: FailedStep, suggests_skip: bool) -> None:
        """The failure may be on an exception already, if recording was on."""
        if (finding := failure.finding) is not None:
            amend(
                failure,
                step=self._habits.steps,
                remarks=(*finding.remarks, *failed.remarks),
                way_on="skip" if suggests_skip and isinstance(finding.symptom, Arrival) else None,
            )

    def _react(self, failed: FailedStep, failure: Failure, error: BaseException | None) -> bool:
        """Raise for a failure that has no exception yet. True if the batch is skipped."""
        skips = self._on_failure == "skip" and not failed.hopeless
        self._write(failed)
        if skips:
            failed.remarks += _updates_that_stay(failed.first)
        elif self._on_failure == "skip":
            failed.remarks.append(remarks.SkippingCannotMend())
        self._add_context(failure, failed, suggests_skip=self._on_failure != "skip")
        if skips:
            self._report_skip(failure)
            self._roll_back(failed, skips)
            return True
        fresh = error is None
        if error is None:
            error = NonFiniteGradientError(failure.diagnosis.summary)
            session.attach_failure(error, failure)
        try:
            if self._on_failure == "prompt":
                self._reactions.prompt(error)
        finally:
            self._roll_back(failed, skips)
        if fresh:
            try:
                raise error
            finally:
                del error, failure, failed  # this frame is in the traceback
        return False

    def _write(self, failed: FailedStep) -> None:
        if self._save is None:
            return
        step, before, scalers = failed.step, failed.before, failed.first.scalers
        with contained("saving the step"), ExitStack() as undo:
            undo.callback(StepState(step, self._habits).restore)
            before.restore()
            scale = float(scalers[0].scale) if scalers else None
            try:
                path = saved.save(self._save, step, before, self._habits.steps, scale)
            except OSError as error:
                failed.remarks.append(remarks.StepSaved(self._save, str(error.strerror or error)))
            else:
                failed.remarks.append(remarks.StepSaved(path))

    def _report_skip(self, failure: Failure) -> None:
        culprit = failure.diagnosis.culprit
        line = culprit and (culprit.file, culprit.line)
        if line not in self._reported:
            self._reported.add(line)
            with contained("reporting a failure"), session.paused():
                self._reactions.show(failure)
            say(f"gradpdb: skipped step {self._habits.steps}")
        else:
            say(f"gradpdb: skipped step {self._habits.steps}: {failure.diagnosis.summary}")

    def _roll_back(self, failed: FailedStep, skips: bool) -> None:
        step, observer = failed.step, failed.first
        with contained("undoing a failed step"):
            self._skips_in_a_row += skips
            # A step with no arguments draws its own batch, and would draw the same one again.
            stuck = skips and (
                self._skips_in_a_row > _MOST_REWINDS or not (step.args or step.kwargs)
            )
            failed.before.roll_back(inputs=skips and not stuck, generators=not stuck)
            if skips and observer.undo is not None:
                observer.undo.apply()
            gradients = [each for each in failed.before.parameters if each.is_leaf]
            if not skips or any(kinds_in(each.grad) for each in gradients):
                for parameter in gradients:
                    parameter.grad = None
            for state in observer.scalers:
                state.restore()
                if skips:
                    excuse_scaler(self._until_next_step, state.scaler)


def _updates_that_stay(observer: Observer) -> list[remarks.UpdateStays]:
    undo = observer.undo
    return [
        remarks.UpdateStays(type(update.optimizer).__name__)
        for update in observer.updates
        if update.wrote and undo is not None and not undo.covers(update.optimizer)
    ]


def is_shared(state: StepState) -> bool:
    """Whether the model's step involves other ranks."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return False
    wrappers = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule")
    classes = {cls.__name__ for _, root in state.roots for cls in type(root).__mro__}
    sharded = not all(map(memory.is_dense, state.parameters))
    return distributed.get_world_size() > 1 and (sharded or not classes.isdisjoint(wrappers))


def _is_behind(cause: BaseException | None, error: BaseException | None) -> bool:
    for _ in range(16):
        if error is None or error is cause:
            break
        error = error.__cause__
    return cause is not None and error is cause
