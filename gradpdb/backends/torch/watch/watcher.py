"""Run a program's training steps, and deal with one that fails."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from ....explain import amend
from ....model import Failure, GradientError
from ....model.findings import remarks
from ....model.findings.training import Spiked
from ....model.findings.values import Arrival
from ....runtime import reloading, session
from ....runtime.faults import contained, say, say_once
from ....runtime.options import Options
from ..compat.saved import unpack_guard
from ..training.state import using
from . import hooks, saved
from .attempt import Attempt, has_ranks
from .failed_step import FailedStep
from .habits import Habits
from .observer import Halt, Observer
from .replay import Replay, rewind
from .silent_checks import SilentChecks
from .skips import Skips
from .step import TrainingStep
from .step_state import StepState
from .undo import excuse_scaler
from .waiting import WaitingStep

#: This many steps are recorded in full after one whose replay gave no line.
RECORDED_STEPS = 20


class Reactions(NamedTuple):
    """What the front ends do for a watcher."""

    show: Callable[[Failure], None]
    #: Shows the failure of this exception, and opens the prompt on it.
    prompt: Callable[[BaseException], None]


class Watcher:
    """Runs the steps of one watched function or trainer."""

    def __init__(
        self, on_failure: str, save: str | None, reactions: Reactions, checks: Options | None = None
    ) -> None:
        self._on_failure, self._save, self._reactions = on_failure, save, reactions
        silent = None if checks is None else SilentChecks(checks, judges_recorded=True)
        self._habits = Habits(on_failure != "raise", silent)
        self._skips = Skips()
        self._recorded_until = 0
        self._has_seen_backward = False
        self._reported: set[object] = set()
        self._until_next_step: ExitStack | None = None

    def call(self, step: TrainingStep, skipped: Any = None, scale: float | None = None) -> Any:
        """Run the step. Returns its result, or `skipped`."""
        if session.pauses or isinstance(hooks.current(), (Observer, Replay)):
            return step.run()
        if (silent := self._habits.silent) is None:
            return self._call(step, skipped, scale)
        with using(silent.training), unpack_guard:
            return self._call(step, skipped, scale)

    def _call(self, step: TrainingStep, skipped: Any, scale: float | None) -> Any:
        habits, attempt = self._habits, None
        habits.steps += 1
        if self._until_next_step is not None:
            self._until_next_step.close()
            self._until_next_step = None
        with contained("preparing to watch a step"):
            if self._on_failure == "prompt" and habits.steps.bit_count() == 1:
                reloading.note_sources()
            attempt = Attempt(step, habits, scale)
        if attempt is None:
            return step.run()
        error: BaseException | None = None
        try:
            result = attempt.run(records=habits.steps <= self._recorded_until)
        except Halt:
            pass
        except (Exception, SystemExit) as raised:
            error = raised
        else:
            self._went_well(attempt.observer)
            return result
        # Outside the `except`, so that no later exception is chained to this one.
        try:
            return self._failed(attempt, error, skipped)
        finally:
            del attempt, error  # this frame is in the traceback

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

    def _went_well(self, observer: Observer) -> None:
        self._has_seen_backward |= observer.passes > 0
        if not self._has_seen_backward and self._habits.steps == 10:
            say_once("the watched step has made no backward call, so there is nothing to check")

    def _failed(self, attempt: Attempt, error: BaseException | None, skipped: Any) -> Any:
        """Returns what the step is to return, if the program goes on."""
        failed, failure = attempt.diagnose(error)
        try:
            if failure is not None:
                # The framework's own exceptions are never skipped.
                is_ours = error is None or isinstance(error, GradientError)
                # No other batch mends the code.
                is_ours &= failure.diagnosis.kind not in ("no-gradient", "wrong-gradient")
                skips = is_ours and self._on_failure == "skip" and not failed.hopeless
                self._add_context(failure, failed, is_ours, skips)
                if skips:
                    self._report_skip(failure)
                    with contained("undoing a failed step"):
                        failed.undo(batch=True)
                    self._move_on(failed)
                    return skipped
                error = error or session.error_for(failure)
                session.attach_failure(error, failure)
                if self._on_failure == "prompt":
                    if (waiting := self._prompt(failed, failure, error)) is not None:
                        return skipped if waiting.is_skipped else waiting.result
                elif is_ours:
                    with contained("undoing a failed step"):
                        failed.undo(batch=False)
            assert error is not None
            raise error
        finally:
            del attempt, error, failed, failure  # this frame is in the traceback

    def _prompt(
        self, failed: FailedStep, failure: Failure, error: BaseException
    ) -> WaitingStep | None:
        """None unless the step has been mended there, and training is to go on."""
        waiting = None
        with ExitStack() as undo:
            with contained("undoing a failed step"):
                waiting = WaitingStep(failed, failure)
                undo.enter_context(waiting.offered(failure))
            if has_ranks() and not session.recording():
                # Only a backend that is recording lets the ranks agree on who has the prompt.
                with contained("looking for other ranks"):
                    undo.callback(session.Scope(failed.first.options).close)
            self._reactions.prompt(error)
        if waiting is None or not waiting.resumes:
            for each in failed.before.parameters:
                if each.is_leaf:
                    each.grad = None
            return None
        if waiting.is_skipped:
            self._move_on(waiting.failed)
        return waiting

    def _add_context(
        self, failure: Failure, failed: FailedStep, is_ours: bool, skips: bool
    ) -> None:
        """The failure may be on an exception already, if recording was on."""
        self._write(failed)
        if (silent := self._habits.silent) is not None:
            silent.training.names = {id(each): name for name, each in failed.before.named().items()}
        if failed.is_unproven and not session.recording():
            self._recorded_until = self._habits.steps + RECORDED_STEPS
            self._habits.survey_again()
            failed.remarks.append(remarks.RecordsNextSteps(RECORDED_STEPS))
        if skips or self._on_failure == "prompt":
            failed.remarks += failed.what_stays()
        elif is_ours and self._on_failure == "skip":
            failed.remarks.append(remarks.SkippingCannotMend())
        if (finding := failure.finding) is not None:
            suggests_skip = is_ours and self._on_failure != "skip"
            amend(
                failure,
                step=self._habits.steps,
                remarks=(*finding.remarks, *failed.remarks),
                way_on="skip"
                if suggests_skip and isinstance(finding.symptom, Arrival | Spiked)
                else None,
            )

    def _write(self, failed: FailedStep) -> None:
        if self._save is None:
            return
        step, before, scalers = failed.step, failed.before, failed.first.scalers
        with contained("saving the step"), ExitStack() as undo:
            rewind(undo, before, failed.first, [change for _, change in failed.changes])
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
                failure.history = session.history()
                self._reactions.show(failure)
            say(f"gradpdb: skipped step {self._habits.steps}")
        else:
            say(f"gradpdb: skipped step {self._habits.steps}: {failure.diagnosis.summary}")

    def _move_on(self, failed: FailedStep) -> None:
        with contained("skipping a batch"):
            self._skips.move_on(failed)
            if failed.first.stopped_in_backward or not failed.first.stack:  # the caller may update
                self._until_next_step = self._until_next_step or ExitStack()
                for state in failed.first.scalers:
                    excuse_scaler(self._until_next_step, state.scaler)
