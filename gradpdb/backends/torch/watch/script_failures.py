"""A step of `--watch` has failed: explain it, open the prompt, and raise or go on."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from ....model import Failure, Finding, GradientError
from ....model.findings.remarks import RecordsNextSteps
from ....runtime import session
from ....runtime.detours import Detour
from ....runtime.faults import contained
from ....runtime.tripwire import Tripwire
from ..compat.autodiff import BackwardCall
from .failed_step import FailedStep, deserves_replay
from .script_step import ScriptStep, in_script
from .skips import Skips
from .undo import excuse_scaler
from .waiting_script import WaitingScript

#: Reports a failure and opens the prompt on it.
Stop = Callable[[Failure, BaseException], None]


@dataclass(kw_only=True)
class ScriptFailures:
    """Those of one script."""

    #: None if there is no prompt.
    stop: Stop | None
    tripwire: Tripwire
    until_next_step: ExitStack
    start_recording: Callable[[], None]
    #: Called when the script's code has changed.
    learn_anew: Callable[[], None]
    recorded_calls: int
    _skips: Skips = field(default_factory=Skips)
    _detours: list[Detour] = field(default_factory=list)

    def deal_with(self, failed: FailedStep, call: BackwardCall | None, results: Any) -> Any:
        """In this backward call, or else before an update. Returns the results to go on with."""
        error, finding = failed.error, None
        with contained("explaining a failed step"):
            if not session.recording() and (error is None or deserves_replay(error)):
                finding = self._explained(failed)
            elif isinstance(error, GradientError):
                failed.look_at_weights()
        try:
            if error is None and finding is not None:
                self.start_recording()
                error = _raised_for(finding)
            elif error is not None and finding is not None:
                session.attach(error, finding)
                self.start_recording()
            if error is None:
                return results
            if (waiting := self._mended(failed, error, call is not None)) is None:
                raise error
        finally:
            del error, failed, finding  # this frame is in the traceback
        return self._resume(waiting, call)

    def _explained(self, failed: FailedStep) -> Finding:
        assert isinstance(failed.step, ScriptStep)
        found = failed.diagnose(failed.step.shorter())
        if failed.is_unproven:
            failed.habits.survey_again()
            failed.remarks.append(RecordsNextSteps(self.recorded_calls))
        return in_script(found, failed)

    def _mended(
        self, failed: FailedStep, error: BaseException, in_backward: bool
    ) -> WaitingScript | None:
        """Open the prompt, if there is one. None unless training is to go on."""
        with contained("opening the prompt"):
            if self.stop is not None and session.is_attached(error):
                failure = session.failure_of(error)
                assert failure is not None
                with session.paused():
                    waiting = WaitingScript(failed, failure, self._detours, in_backward)
                with waiting.offered(failure):
                    self.stop(failure, error)
                return waiting if waiting.resumes else None
        return None

    def _resume(self, waiting: WaitingScript, call: BackwardCall | None) -> Any:
        failed, results = waiting.failed, None
        with contained("resuming the script"):
            if waiting.has_reloaded:
                self.learn_anew()
            results = waiting.resume(self.tripwire)
            if waiting.is_skipped:
                self._skips.move_on(failed)
            if not waiting.has_arrived():
                for state in failed.first.scalers:
                    excuse_scaler(self.until_next_step, state.scaler)
                if call is None:
                    self._withhold_gradients(failed.before.parameters)
                else:
                    results = tuple(map(torch.zeros_like, () if call.accumulates else call.inputs))
        return results

    def _withhold_gradients(self, parameters: list[torch.Tensor]) -> None:
        """The script is in an update that must now do nothing."""
        for each in parameters:
            if each.is_leaf:
                each.grad = None


def _raised_for(finding: Finding) -> BaseException | None:
    """None under --keep-going, which reports the failure instead."""
    try:
        session.arrived(finding)
    except GradientError as error:
        return error.with_traceback(None)
    return None
