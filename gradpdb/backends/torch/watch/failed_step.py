"""From a step that failed to its `Finding`, and back to the state from before it."""

from bdb import BdbQuit
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from .... import frames
from ....model import Finding, Stack
from ....model.findings import doubts, remarks
from ....model.findings.finding import Doubt, Remark
from ....runtime.escapes import stops
from ....runtime.faults import contained
from ..compat.training import parameters_of
from ..replay.changes import Change, holds_arrays, parts_of_batch
from ..replay.random_state import RandomStates
from ..tensors import NEGATIVE
from . import findings
from .check import kinds_in
from .habits import Habits
from .observer import Observer
from .proof import Outcome, mismatch
from .replay import Replay, rewind
from .step import TrainingStep
from .step_state import StepState, Zone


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
    #: Whether a replay has failed to show that the step can be run again as it was.
    is_unproven: bool = False
    remarks: list[Remark] = field(default_factory=list)
    #: The changes that `undo` has left in place.
    _left: list[Change] = field(default_factory=list)
    #: The names of tensors that the step wrote to, and that cannot be put back.
    _lost: list[str] = field(default_factory=list)
    #: The ids of batches that the step took from a source and did not use.
    unused: set[int] = field(default_factory=set)
    #: From a replay: the random states between the drawing of the batch and the model's call.
    random_at_model: RandomStates | None = None
    random_after: RandomStates | None = None

    @cached_property
    def changes(self) -> list[tuple[Zone, Change]]:
        """What the first run did. It is read before anything else has changed."""
        updates = [each for each in self.first.updates if each.wrote]
        updated = [p for each in updates for p in parameters_of(each.optimizer)]
        return list(self.before.changes(updated))

    def diagnose(self, others: Iterable[TrainingStep] = ()) -> Finding:
        """`others`: shorter forms of the step, for when the whole of it cannot be repeated."""
        first = self.first
        self._lost = self.before.lost()
        if self._lost:
            self.remarks.append(remarks.ChangedWithoutCopy(tuple(self._lost)))
        found: Finding | Doubt = doubts.ReplayFailed()
        if first.arrivals is not None and first.arrivals.finding is not None:
            found = first.arrivals.finding
        elif first.together and self.error is not None:
            found = doubts.ReplayNeedsOtherRanks()
        else:
            with contained("running the step again"):
                found = self._replayed(self.error, others)
        if isinstance(found, Finding):
            with contained("looking for a batch that was fetched ahead"):
                self._note_unused(found)
        return self._judged(found)

    def _note_unused(self, found: Finding) -> None:
        """A batch that is in no variable on the way to the failure is meant for the next step."""
        stacks = [self._stack(), *(site.stack for site in found.sites())]
        for take in self.before.intake.takes:
            parts = set(map(id, parts_of_batch(take.item)))
            own = (frame for stack in stacks for frame in self.step.own_frames(stack))
            values = (value for frame in own for value in frame.locals.values())
            if all(parts.isdisjoint(map(id, parts_of_batch(value))) for value in values):
                self.unused |= parts

    def diagnose_stop(
        self, error: BaseException, others: Iterable[TrainingStep] = ()
    ) -> Finding | None:
        """For an exception or an exit outside backward. None unless a replay shows a bad value to
        be its cause. The step is run again only if one was in sight.
        """
        if self.first.together or not stops.is_suspicious(error):
            return None
        self.first.stack = frames.stack_of_traceback(error.__traceback__)
        found = self._replayed(error, others)
        return self._judged(found) if isinstance(found, Finding) else None

    def _replayed(
        self, error: BaseException | None, others: Iterable[TrainingStep]
    ) -> Finding | Doubt:
        first = self.first
        # A replay has the weights of the last update, so it cannot repeat an earlier loss.
        since = max(
            (each.ended or first.cleared for each in first.updates if each.wrote), default=0
        )
        losses = {number: each for number, each in first.losses.items() if number > since}
        if first.scale is not None:  # a saved step's scale is set only after its first loss
            losses = {}
        stack = self._stack() or frames.stack_of_frame(first.frame)
        outcome = Outcome.of(losses, self.before.parameters, self.step.own_frames(stack))
        unsure = list(self.habits.spares.changes(certain=False))
        self.changes += [("model", each) for each in unsure]
        found = self._attempt(self.step, outcome, error, unsure)
        for step in () if isinstance(found, Finding) else others:
            if isinstance(shorter := self._attempt(step, outcome, error, []), Finding):
                self.step = step
                return shorter
        return found

    def _attempt(
        self, step: TrainingStep, first: Outcome, error: BaseException | None, unsure: list[Change]
    ) -> Finding | Doubt:
        """`unsure`: changes that may be older than the step. Its own are those that it repeats."""
        replay = Replay(step, self.before, self.first, error)
        replay.run([change for _, change in self.changes])
        if older := [each for each in unsure if each in replay.not_repeated]:
            self.changes[:] = [pair for pair in self.changes if pair[1] not in older]
            if written := tuple(each.name for each in older if each in replay.rewritten):
                self.remarks.append(remarks.ChangedWithoutCopy(written))
                self._lost += written
            for name in written:
                self.habits.spares.distrust(name)
            if not self.first.together:
                return self._attempt(step, first, error, [])
        self.random_at_model = replay.random_at_model
        if replay.refused is not None:
            return doubts.ReplayWouldConsume((replay.refused,))
        if replay.finding is None or replay.outcome is None:
            if (surprise := replay.surprise) is None:
                return doubts.ReplayDiffered()
            return doubts.ReplayDiffered(type(surprise).__name__, str(surprise))
        again = replay.outcome if error is None else replace(replay.outcome, bad=first.bad)
        return mismatch(first, again, replay.moved) or replay.finding

    def _judged(self, result: Finding | Doubt) -> Finding:
        before, first = self.before, self.first
        found = result if isinstance(result, Finding) else None
        with ExitStack() as undo:
            rewind(undo, before, first, [change for _, change in self.changes])
            bad = {} if self.error is not None else findings.bad_weights(before)
            bad = {name: kinds for name, kinds in bad.items() if not _is_among(name, self._lost)}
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
        if found is not None and findings.weight_behind(found) is None:
            return found
        doubt = result if isinstance(result, Doubt) else doubts.ReplayDiffered()
        alarm = None if self.error is not None else first.alarm
        # The rank that has the bad value has the line too.
        self.is_unproven = not (first.together and isinstance(doubt, doubts.ReplayDiffered))
        if self.is_unproven and isinstance(
            doubt, doubts.ReplayDiffered | doubts.ReplayWasAnotherStep
        ):
            self.remarks.append(remarks.MayDependOnHiddenState())
        return findings.unexplained(before, alarm, doubt, self._stack())

    def _stack(self) -> Stack:
        if self.error is not None:
            return frames.stack_of_traceback(self.error.__traceback__)
        return self.first.stack

    def undo(self, batch: bool) -> None:
        """Undo what the step did to training. Counters, logs and sources of batches go on.

        With `batch`, the arguments and the weights are put back too.
        """
        step, first = self.step, self.first
        self._left = []
        for zone, change in self.changes:
            is_wanted = batch or zone not in ("inputs", "weights")
            is_training = is_wanted and _is_training(zone, change, step.is_fed())
            if is_training or (batch and _is_schedule(change.owner, step.optimizers)):
                change.undo()
            else:
                self._left.append(change)
        self.random_after = self.before.random.now()
        self.before.random.restore()
        if batch and first.undo is not None:
            first.undo.apply()
        weights = [each for each in self.before.parameters if each.is_leaf]
        if not batch or any(kinds_in(each.grad) for each in weights):
            for each in weights:
                each.grad = None
        for state in first.scalers:
            state.restore()

    def what_stays(self) -> list[Remark]:
        """The updates that `undo` cannot take back."""
        undo = self.first.undo
        return [
            remarks.UpdateStays(type(update.optimizer).__name__)
            for update in self.first.updates
            if update.wrote and undo is not None and not undo.covers(update.optimizer)
        ]

    def look_at_weights(self) -> None:
        """For a failure that a recording has explained, so that no replay asks about them."""
        with ExitStack() as undo:
            rewind(undo, self.before, self.first, [change for _, change in self.changes])
            self.hopeless = any(map(kinds_in, self.before.parameters))

    def has_bad_weights(self) -> bool:
        """Whether they were to blame, and nobody has mended them since."""
        return self.hopeless and any(
            kinds != NEGATIVE for kinds in findings.bad_weights(self.before).values()
        )

    def undo_the_rest(self) -> None:
        """After `undo`, to run the step again. What was changed in the meantime is left alone."""
        for change in self._left:
            if change.is_as_left():
                change.undo()
        self._left = []


def _is_training(zone: Zone, change: Change, is_fed: bool) -> bool:
    """Whether a change is to the state of training, and not to what counts, logs or feeds it."""
    if change.sort == "log":
        return zone in ("model", "inputs")
    if change.sort == "exchange":  # in a step that feeds itself, that is a buffer of batches
        return is_fed or zone == "model"
    if change.sort == "binding" and zone == "remote":
        return holds_arrays(change.old) or holds_arrays(change.new)
    return change.sort not in ("counter", "source")


def _is_schedule(table: object, optimizers: Iterable[Any]) -> bool:
    """Whether this is a group of an optimizer, or the attributes of a scheduler."""
    return any(
        any(table is group for group in each.param_groups)
        or (type(table) is dict and table.get("optimizer") is each and "last_epoch" in table)
        for each in optimizers
    )


def _is_among(name: str, lost: list[str]) -> bool:
    """A walk may know a weight by the end of its name only."""
    return any(f".{name}".endswith(f".{each}") for each in lost)


def deserves_replay(error: BaseException) -> bool:
    """A program that has run out of memory may retry with less, and a replay needs more."""
    return not isinstance(error, (BdbQuit, torch.OutOfMemoryError, MemoryError, RecursionError))
