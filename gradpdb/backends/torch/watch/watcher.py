"""Run a program's training steps, and deal with one that fails."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from .... import frames
from ....model import Failure, NonFiniteGradientError
from ....runtime import session
from ....runtime.faults import contained, say, say_once
from ....runtime.options import Options
from .. import private
from . import hooks, saved, verdicts
from .check import kinds_in
from .inquiry import Inquiry, deserves_replay
from .moment import Habits, Moment, Step
from .observer import Halt, Observer
from .replay import Replay
from .undo import Undo, excuse_scaler

#: After this many skips in a row, the random numbers or the inputs may be what is bad.
_MOST_REWINDS = 3
_DEFAULTS = Options()
_ADVICE = 'To go on past bad batches, use on_failure="skip".'


class Reactions(NamedTuple):
    """What the front ends do for a watcher."""

    show: Callable[[Failure], None]
    #: Shows the failure of this exception, and opens the prompt on it.
    prompt: Callable[[BaseException], None]


class Watcher:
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

    def call(self, step: Step, skipped: Any = None, scale: float | None = None) -> Any:
        """Run the step. Returns its result, or `skipped`."""
        if session.pauses or isinstance(hooks.current(), (Observer, Replay)):
            return step.run()
        habits, observer = self._habits, None
        habits.steps += 1
        self._until_next_step.close()
        with contained("preparing to watch a step"):
            before = Moment(step, habits)
            observer = self._observer(step, before, scale)
        if observer is None:
            return step.run()
        try:
            with hooks.listening(observer):
                result = step.run()
        except Halt:
            pass
        except Exception as error:
            if self._raised(Inquiry(step, before, observer, habits), error):
                return skipped
            raise
        else:
            if observer.finding is None and observer.look() is None:
                self._went_well(before, observer)
                return result
            del result
        # Outside the `except`, so that no exception of ours is chained to the one raised here.
        self._found(Inquiry(step, before, observer, habits))
        return skipped

    def retry(self, step: Step, path: str | os.PathLike[str]) -> Any:
        """Run a saved step. The arguments in `step` replace the saved ones."""
        record = saved.load(path)
        step.args, step.kwargs = record.arguments(step.function, step.args, step.kwargs)
        record.restore(Moment(step, Habits()))
        again = Watcher(
            "prompt" if self._on_failure == "prompt" else "raise", None, self._reactions
        )
        again._habits.steps = record.step - 1
        return again.call(step, scale=record.scale)

    def _observer(self, step: Step, before: Moment, scale: float | None) -> Observer:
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

    def _went_well(self, before: Moment, observer: Observer) -> None:
        self._skips_in_a_row = 0
        self._habits.written.update(before.lost())
        self._has_seen_backward |= observer.passes > 0
        if not self._has_seen_backward and self._habits.steps == 10:
            say_once("the watched step has made no backward call, so there is nothing to check")

    def _raised(self, inquiry: Inquiry, error: Exception) -> bool:
        """Add the diagnosis to the step's own exception. True if the batch is skipped instead."""
        observer, failure = inquiry.first, None
        if not deserves_replay(error):
            return False
        with contained("explaining an exception"):
            from_backward = _is_behind(observer.error, error)
            if from_backward and session.recording():
                failure = session.failure_of(error)
            elif from_backward:
                inquiry.error = observer.error
                failure = inquiry.hold(goes_on=True, meanwhile=self.during_replay)
            elif not observer.together and observer.look() is not None:
                # Such as clipping with `error_if_nonfinite`, or the program's own assertion.
                observer.stack = frames.stack_of_traceback(error.__traceback__)
                failure = inquiry.hold(goes_on=True, meanwhile=self.during_replay)
        if failure is None:
            return False
        if isinstance(error, NonFiniteGradientError):  # recording was on already
            inquiry.hopeless = any(map(kinds_in, inquiry.before.parameters))
            return self._react(inquiry, failure, error)
        verdicts.in_step(failure, self._habits.steps, inquiry.remarks, "")
        self._write(inquiry, failure)
        session.attach(error, failure)
        if self._on_failure == "prompt":
            self._reactions.prompt(error)
        return False

    def _found(self, inquiry: Inquiry) -> None:
        observer = inquiry.first
        failure = verdicts.did_not_return(
            inquiry.before, observer.finding, "it could not be explained", observer.stack
        )
        with contained("explaining a failed step"):
            failure = inquiry.hold(self._on_failure == "skip", self.during_replay)
        self._react(inquiry, failure, None)

    def _react(self, inquiry: Inquiry, failure: Failure, error: Exception | None) -> bool:
        """Raise for a failure that has no exception yet. True if the batch is skipped."""
        skips = self._on_failure == "skip" and not inquiry.hopeless
        verdicts.in_step(failure, self._habits.steps, inquiry.remarks, "" if skips else _ADVICE)
        self._write(inquiry, failure)
        if skips:
            self._report_skip(inquiry, failure)
            self._roll_back(inquiry, skips)
            return True
        if self._on_failure == "skip":
            verdicts.remark(failure, "Skipping batches cannot mend the weights, so this is raised.")
        fresh = error is None
        if error is None:
            error = NonFiniteGradientError(failure.diagnosis.summary)
            session.attach(error, failure)
        try:
            if self._on_failure == "prompt":
                self._reactions.prompt(error)
        finally:
            self._roll_back(inquiry, skips)
        if fresh:
            try:
                raise error
            finally:
                del error, failure, inquiry  # this frame is in the traceback
        return False

    def _write(self, inquiry: Inquiry, failure: Failure) -> None:
        if self._save is None:
            return
        step, before, scalers = inquiry.step, inquiry.before, inquiry.first.scalers
        with contained("saving the step"), ExitStack() as undo:
            undo.callback(Moment(step, self._habits).restore)
            before.restore()
            scale = float(scalers[0].scale) if scalers else None
            try:
                path = saved.save(self._save, step, before, self._habits.steps, scale)
            except OSError as error:
                sentence = f"Cannot save the step to {self._save}: {error.strerror or error}."
            else:
                sentence = f"The step is saved: try a fix with .retry({path!r})."
            verdicts.remark(failure, sentence)

    def _report_skip(self, inquiry: Inquiry, failure: Failure) -> None:
        undo, culprit = inquiry.first.undo, failure.diagnosis.culprit
        for update in inquiry.first.updates:
            if update.wrote and undo is not None and not undo.covers(update.optimizer):
                name = type(update.optimizer).__name__
                verdicts.remark(failure, f"The update that {name} made earlier in the step stays.")
        line = culprit and (culprit.file, culprit.line)
        if line not in self._reported:
            self._reported.add(line)
            with contained("reporting a failure"), session.paused():
                self._reactions.show(failure)
            say(f"gradpdb: skipped step {self._habits.steps}")
        else:
            say(f"gradpdb: skipped step {self._habits.steps}: {failure.diagnosis.summary}")

    def _roll_back(self, inquiry: Inquiry, skips: bool) -> None:
        step, observer = inquiry.step, inquiry.first
        with contained("undoing a failed step"):
            self._skips_in_a_row += skips
            # A step with no arguments draws its own batch, and would draw the same one again.
            stuck = skips and (
                self._skips_in_a_row > _MOST_REWINDS or not (step.args or step.kwargs)
            )
            inquiry.before.roll_back(inputs=skips and not stuck, generators=not stuck)
            if skips and observer.undo is not None:
                observer.undo.apply()
            gradients = [each for each in inquiry.before.parameters if each.is_leaf]
            if not skips or any(kinds_in(each.grad) for each in gradients):
                for parameter in gradients:
                    parameter.grad = None
            for state in observer.scalers:
                state.restore()
                if skips:
                    excuse_scaler(self._until_next_step, state.scaler)


def is_shared(moment: Moment) -> bool:
    """Whether the model's step involves other ranks."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return False
    wrappers = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule")
    classes = {cls.__name__ for _, root in moment.roots for cls in type(root).__mro__}
    sharded = not all(map(private.is_dense, moment.parameters))
    return distributed.get_world_size() > 1 and (sharded or not classes.isdisjoint(wrappers))


def _is_behind(cause: BaseException | None, error: BaseException | None) -> bool:
    for _ in range(16):
        if error is None or error is cause:
            break
        error = error.__cause__
    return cause is not None and error is cause
