"""One watched run of a step, and the diagnosis if it fails."""

import sys
from itertools import repeat

import torch

from .... import frames
from ....explain import explain
from ....model import Failure, GradientError
from ....model.findings.doubts import ReplayFailed
from ....runtime import session
from ....runtime.faults import contained
from ....runtime.options import Options
from ..compat import memory
from ..replay.sources import Intake
from . import findings, hooks
from .arrivals import Arrivals
from .failed_step import FailedStep, deserves_replay
from .habits import Habits
from .observer import Halt, Observer
from .step import TrainingStep
from .step_state import StepParts, StepState
from .undo import Undo

_DEFAULTS = Options()
_OPTIMIZER = repeat(torch.optim.Optimizer)


class Attempt:
    """Making one saves the state that the step starts from.

    With `keeps_updates`, every update that it makes can be undone, and not only the usual ones.
    """

    def __init__(
        self,
        step: TrainingStep,
        habits: Habits,
        scale: float | None = None,
        keeps_updates: bool = False,
    ) -> None:
        self.step, self.habits = step, habits
        self.before = before = StepState(step, habits)
        undo = None
        if habits.undoes:
            undo = Undo(before.parameters, habits.midway, keeps_updates or habits.steps == 1)
        # An optimizer of another sort runs no hooks.
        at_once = not (step.optimizers and all(map(isinstance, step.optimizers, _OPTIMIZER)))
        options = _DEFAULTS
        if session.recording() and session.options().checks_values:
            options = session.options()
        self.observer = Observer(
            before.parameters,
            options if habits.silent is None else habits.silent.options,
            step.optimizers,
            at_once=at_once,
            checks_inner=at_once,
            together=is_shared(before),
            undo=undo,
            scale=scale,
            step=step,
            on_first_check=before.before_first_update,
            silent=habits.silent,
        )

    def run(self, records: bool = False, takes_from: Intake | None = None) -> object:
        """Returns the step's result. Raises `Halt` for a bad value, or what the step raises."""
        observer = self.observer
        silent = observer.silent
        if (records and not session.recording()) or (
            silent is not None and silent.wants_recording(self.habits.steps)
        ):
            with contained("starting to record"):
                observer.arrivals = Arrivals(observer.options)
        try:
            with hooks.listening(observer), self.before.intake.listening(takes_from):
                result = self.step.run()
            if observer.end() is not None:
                raise Halt
        except BaseException as error:
            if observer.arrivals is not None:
                self._stop_recording(observer.arrivals, error)
            raise
        observer.frame = None
        if observer.arrivals is not None:
            observer.arrivals.close()
        with contained("learning from a step"):
            self.before.went_well()
        return result

    def _stop_recording(self, arrivals: Arrivals, error: BaseException) -> None:
        with contained("explaining a failed step"):
            if isinstance(error, Halt) and (silent := self.observer.silent_finding()):
                arrivals.finding = silent
            elif isinstance(error, Halt) and arrivals.finding is None:
                arrivals.finding = findings.spoiled_after_backward(self.before)
            elif isinstance(error, Exception | SystemExit):
                session.failure_of(error)  # while the evidence is there
        arrivals.close(None if isinstance(error, Halt) else error)

    def unexplained(self) -> tuple[FailedStep, Failure | None]:
        return FailedStep(self.step, self.before, self.observer, self.habits), None

    def diagnose(self, error: BaseException | None) -> tuple[FailedStep, Failure | None]:
        """`error` is what the step raised, if it was not halted. It may have no diagnosis."""
        observer, (failed, failure) = self.observer, self.unexplained()
        if error is None:
            found = findings.unexplained(
                self.before, observer.alarm, ReplayFailed(), observer.stack
            )
            failure = explain(found)
            with contained("explaining a failed step"):
                failure = explain(failed.diagnose())
        elif deserves_replay(error):
            with contained("explaining an exception"):
                failure = self._behind(failed, error)
        observer.frame = None
        return failed, failure

    def _behind(self, failed: FailedStep, error: BaseException) -> Failure | None:
        observer = self.observer
        was_recorded = session.recording() or observer.arrivals is not None
        if _is_behind(observer.error, error):
            if not was_recorded:
                failed.error = observer.error
                return explain(failed.diagnose())
        elif not observer.together and observer.look() is not None:
            # Such as clipping with `error_if_nonfinite`, or the program's own assertion.
            observer.stack = frames.stack_of_traceback(error.__traceback__)
            return explain(failed.diagnose())
        elif not was_recorded:
            found = failed.diagnose_stop(error)
            return None if found is None else explain(found)
        if isinstance(error, GradientError):
            failed.look_at_weights()
        return session.failure_of(error)


def is_shared(state: StepParts) -> bool:
    """Whether the model's step involves other ranks."""
    if not has_ranks():
        return False
    wrappers = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule")
    classes = {cls.__name__ for _, root in state.roots for cls in type(root).__mro__}
    return not all(map(memory.is_dense, state.parameters)) or not classes.isdisjoint(wrappers)


def has_ranks() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return False
    return bool(distributed.get_world_size() > 1)


def _is_behind(cause: BaseException | None, error: BaseException | None) -> bool:
    for _ in range(16):
        if error is None or error is cause:
            break
        error = error.__cause__
    return cause is not None and error is cause
