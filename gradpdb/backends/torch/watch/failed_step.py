"""From a step that failed to its `Finding`."""

from bdb import BdbQuit
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from .... import frames
from ....model import Finding, Stack
from ....model.findings import doubts, remarks
from ....model.findings.finding import Doubt, Remark
from ....runtime.escapes import stops
from ....runtime.faults import contained
from ..tensors import NEGATIVE
from . import findings
from .observer import Observer
from .replay import Replay
from .step_state import Habits, StepState, TrainingStep


@dataclass
class FailedStep:
    """A step that failed, with what it started from and what its first run showed."""

    step: TrainingStep
    before: StepState
    first: Observer
    habits: Habits
    #: What the step raised, if that is the failure.
    error: BaseException | None = None
    #: Whether the weights are to blame, so that no other batch would do better.
    hopeless: bool = False
    remarks: list[Remark] = field(default_factory=list)

    def diagnose(
        self, goes_on: bool, meanwhile: Callable[[ExitStack], None] | None = None
    ) -> Finding:
        """`goes_on`: the program will carry on, so the replay must take nothing from it."""
        before, first = self.before, self.first
        lost, iterators = tuple(before.lost()), tuple(before.iterators)
        if lost:
            self.remarks.append(remarks.ChangedWithoutCopy(lost))
        found = None
        doubt: Doubt = doubts.ReplayFailed()
        if goes_on and iterators:
            doubt = doubts.ReplayWouldConsume(iterators)
        elif first.together and self.error is not None:
            doubt = doubts.ReplayNeedsOtherRanks()
        else:
            with contained("running the step again"):
                replay = Replay(self.step, before, first, self.error)
                replay.run(self.habits, meanwhile)
                found, doubt = replay.finding, _differed(replay.surprise)
        if iterators:
            self.remarks.append(remarks.IteratorsNotRewound(iterators))
        return self._judged(found, doubt)

    def diagnose_stop(
        self, error: BaseException, meanwhile: Callable[[ExitStack], None] | None = None
    ) -> Finding | None:
        """For an exception or an exit outside backward. None unless a replay shows a bad value to
        be its cause. The step is run again only if one was in sight.
        """
        if self.before.iterators or self.first.together or not stops.is_suspicious(error):
            return None
        replay = Replay(self.step, self.before, self.first, error)
        replay.run(self.habits, meanwhile)
        if replay.finding is None:
            return None
        self.first.stack = frames.stack_of_traceback(error.__traceback__)
        return self._judged(replay.finding, doubts.ReplayDiffered())

    def _judged(self, found: Finding | None, doubt: Doubt) -> Finding:
        before, first = self.before, self.first
        bad = {} if self.error is not None else findings.bad_weights(before)
        weight = None if found is None else findings.weight_behind(found)
        if weight is None and (found is None or found.culprit is None):
            weight = next((name for name, kinds in bad.items() if kinds != NEGATIVE), None)
        if weight in bad and weight is not None:
            self.hopeless = True
            updated = any(each.wrote for each in first.updates)
            return findings.already_bad(
                before, self.step.optimizers, weight, self.habits.steps, updated, self._stack()
            )
        if suspects := [name for name in bad if name in before.named()]:
            self.remarks.append(remarks.AlsoBadBefore(tuple(suspects)))
        if found is not None:
            return found
        if isinstance(doubt, doubts.ReplayDiffered) and not first.together:
            self.remarks.append(remarks.MayDependOnHiddenState())
        alarm = None if self.error is not None else first.alarm
        return findings.unexplained(before, alarm, doubt, self._stack())

    def _stack(self) -> Stack:
        if self.error is not None:
            return frames.stack_of_traceback(self.error.__traceback__)
        return self.first.stack


def deserves_replay(error: BaseException) -> bool:
    """A program that has run out of memory may retry with less, and a replay needs more."""
    return not isinstance(error, (BdbQuit, torch.OutOfMemoryError, MemoryError, RecursionError))


def _differed(surprise: BaseException | None) -> doubts.ReplayDiffered:
    if surprise is None:
        return doubts.ReplayDiffered()
    return doubts.ReplayDiffered(type(surprise).__name__, str(surprise))
