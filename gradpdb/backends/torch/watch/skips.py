"""After a failed step has been undone: see to it that the next step gets another batch."""

import math

import torch

from ..replay.changes import Change, parts_of_batch
from ..tensors import quiet
from .check import kinds_in
from .failed_step import FailedStep

#: After this many skips in a row, the random numbers or the inputs may be what is bad.
_MOST_REWINDS = 3


class Skips:
    """Those of one watched step."""

    def __init__(self) -> None:
        self._in_a_row = 0
        self._last_step = -1
        self._last_losses: list[float] = []

    def move_on(self, failed: FailedStep) -> None:
        number, losses = failed.habits.steps, _losses_of(failed)
        follows = number == self._last_step + 1
        self._in_a_row = self._in_a_row + 1 if follows else 1
        came_back = follows and bool(losses) and losses == self._last_losses
        self._last_step, self._last_losses = number, losses
        has_prefetched = _keep_next_batch(failed)
        if came_back or self._in_a_row > _MOST_REWINDS:
            _advance_everything(failed)
        else:
            _keep_draws_of_batch(failed, has_prefetched)


def _losses_of(failed: FailedStep) -> list[float]:
    """Those that tell one batch from another."""
    with quiet():
        losses = [each for one in failed.first.losses.values() for each in one]
        values = [each.item() for each in losses if not each.is_complex()]
    return [each for each in values if each and math.isfinite(each)]


def _keep_next_batch(failed: FailedStep) -> bool:
    """False unless the step had fetched the next one's batch."""
    kept = [
        change
        for _, change in failed.changes
        if change.sort == "binding"
        and (
            not failed.unused.isdisjoint(map(id, parts_of_batch(change.new)))
            or failed.step.holds_next_batch(change.owner, change.name)
        )
    ]
    for change in kept:
        change.redo()
    return bool(kept)


def _keep_draws_of_batch(failed: FailedStep, has_prefetched: bool) -> None:
    """Random numbers that went into the batch stay drawn, or they would make it again."""
    intake, sorts = failed.before.intake, {change.sort for _, change in failed.changes}
    if intake.takes:
        states = intake.takes[-1].random_after if intake.has_drawn() else None
    elif failed.step.is_fed() or "source" in sorts:
        states = None
    elif failed.step.fetches_ahead() and not has_prefetched:
        states = None  # the fetch is yet to come
    else:
        states = None if has_prefetched or failed.is_unproven else failed.random_at_model
        # With no draw before the model's call and no count, only a draw inside it can differ.
        counts = "counter" in sorts or any(_may_be_place(each) for _, each in failed.changes)
        if states is None or (not counts and states.equals(failed.before.random)):
            states = failed.random_after
    if states is not None:
        states.restore()


def _advance_everything(failed: FailedStep) -> None:
    """Whatever may choose the batch: random states, places in a data set, a batch in waiting."""
    if failed.random_after is not None:
        failed.random_after.restore()
    is_fed = failed.step.is_fed()
    for zone, change in failed.changes:
        if zone != "model" and (_may_be_place(change) or (not is_fed and _may_be_batch(change))):
            change.redo()


def _may_be_place(change: Change) -> bool:
    new = change.new
    return isinstance(new, torch.Tensor) and new.dtype is torch.int64 and new.numel() == 1


def _may_be_batch(change: Change) -> bool:
    if change.sort != "binding" or not (parts := parts_of_batch(change.new)):
        return False
    return not any(getattr(each, "requires_grad", False) or kinds_in(each) for each in parts)
