"""From a step that failed to its `Failure`."""

from bdb import BdbQuit
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from .... import frames
from ....model import Failure, Stack
from ....runtime.faults import contained
from ..tensors import NEGATIVE
from . import verdicts
from .moment import Habits, Moment, Step
from .observer import Observer
from .replay import Replay


@dataclass
class Inquiry:
    step: Step
    before: Moment
    first: Observer
    habits: Habits
    #: What a backward call raised, if that is the failure.
    error: Exception | None = None
    #: Whether the weights are to blame, so that no other batch would do better.
    hopeless: bool = False
    remarks: list[str] = field(default_factory=list)

    def hold(self, goes_on: bool, meanwhile: Callable[[ExitStack], None] | None = None) -> Failure:
        """`goes_on`: the program will carry on, so the replay must take nothing from it."""
        before, first = self.before, self.first
        lost, iterators = before.lost(), ", ".join(before.iterators)
        if lost:
            self.remarks.append(f"The step changed {', '.join(lost)}, of which no copy was kept.")
        failure, why = None, "the step could not be run again"
        if goes_on and iterators:
            why = f"the step was not run again, which would take an item from {iterators}"
        elif first.together and self.error is not None:
            why = "the step was not run again, since the other ranks would not take part"
        else:
            with contained("running the step again"):
                replay = Replay(self.step, before, first, self.error)
                replay.run(self.habits, meanwhile)
                failure, why = replay.failure, _why(replay)
        if iterators:
            self.remarks.append(
                f"A replay cannot wind back the iterator {iterators}. If the step takes its batch "
                "from it, pass the batch as an argument."
            )
        return self._judged(failure, why)

    def _judged(self, failure: Failure | None, why: str) -> Failure:
        before, first = self.before, self.first
        bad = {} if self.error is not None else verdicts.bad_weights(before)
        weight = failure and verdicts.weight_behind(failure)
        if weight is None and (failure is None or failure.culprit is None):
            weight = next((name for name, kinds in bad.items() if kinds != NEGATIVE), None)
        if weight in bad and weight is not None:
            self.hopeless = True
            updated = any(each.wrote for each in first.updates)
            return verdicts.already_bad(
                before, self.step.optimizers, weight, self.habits.steps, updated, self._stack()
            )
        if suspects := [name for name in bad if name in before.named()]:
            self.remarks.append(f"Not finite before this step either: {', '.join(suspects[:3])}.")
        if failure is not None:
            return failure
        if why.startswith(_DID_NOT) and not first.together:
            self.remarks.append(
                "It may depend on state that a replay cannot put back, on gradients of earlier "
                "calls, or on a kernel that is not deterministic. gradpdb.record() needs no replay."
            )
        finding = None if self.error is not None else first.finding
        return verdicts.did_not_return(before, finding, why, self._stack())

    def _stack(self) -> Stack:
        if self.error is not None:
            return frames.stack_of_traceback(self.error.__traceback__)
        return self.first.stack


def deserves_replay(error: Exception) -> bool:
    """A program that has run out of memory may retry with less, and a replay needs more."""
    return not isinstance(error, (BdbQuit, torch.OutOfMemoryError, MemoryError, RecursionError))


_DID_NOT = "it did not come back when the step was run again"


def _why(replay: Replay) -> str:
    if replay.surprise is None:
        return _DID_NOT
    message = str(replay.surprise).partition("\n")[0][:100]
    return f"{_DID_NOT}, which raised {type(replay.surprise).__name__}: {message}"
