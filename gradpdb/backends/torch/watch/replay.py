"""Run a failed step again under full recording, and leave everything as it was found."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.modules.module import register_module_forward_pre_hook

from .... import frames
from ....model import Finding, Stack
from ....runtime import session
from ....runtime.patching import patch
from ..compat import dispatch, messages
from ..compat.autodiff import BackwardCall
from ..compat.training import closure_in, parameters_of
from ..forward import optimizers, writes
from ..record import node_stacks
from ..replay.changes import Change
from ..replay.holders import key_of
from ..replay.isolation import silence, traceless
from ..replay.object_state import has_same_bits
from ..replay.random_state import RandomStates
from ..replay.reach import THOROUGH
from ..replay.sources import Unrepeatable, guarded, stand_in_for
from ..tensors import quiet
from . import findings, hooks
from .arrivals import Arrivals
from .observer import Halt, Observer, ScalerState, Update, losses_of
from .proof import Outcome
from .silent_checks import Spike
from .step import TrainingStep
from .step_state import StepState


class Replay:
    """A `hooks.Listener` that ends the step where the first run ended, and lets nothing update.

    An update that came before the failure is left out: the weights already have it.
    """

    def __init__(
        self, step: TrainingStep, before: StepState, first: Observer, error: BaseException | None
    ) -> None:
        self._step, self._before, self._first, self._error = step, before, first, error
        self._passes = 0
        self._losses: dict[int, list[Tensor]] = {}
        self._frame: Any = None
        self._updates = list(first.updates)
        self._optimizers = [*step.optimizers, *(each.optimizer for each in first.updates)]
        self.finding: Finding | None = None
        self.outcome: Outcome | None = None
        #: An exception that the first run did not raise.
        self.surprise: BaseException | None = None
        #: The name of a source from which it would have taken something new.
        self.refused: str | None = None
        #: The names of state that it changed, and that had not been wound back.
        self.moved: list[str] = []
        #: Of the changes to tensors that were undone, those that it did not make again.
        self.not_repeated: list[Change] = []
        #: And of those, the ones whose tensor it did write to.
        self.rewritten: list[Change] = []
        #: For a step that draws its own batch: the random states when it first called a model.
        self.random_at_model: RandomStates | None = None

    def run(self, changes: Sequence[Change]) -> None:
        """`changes`: what the first run did."""
        step, before, first = self._step, self._before, self._first
        with ExitStack() as undo:
            rewind(undo, before, first, changes)
            reach = step.reach(THOROUGH, [getattr(each, "state", 0) for each in self._optimizers])
            states = undo.enter_context(traceless(reach, before.parameters, first.together))
            self._stop_updates(undo)
            silence(undo)
            patch(undo, sys, "stdin", stand_in_for("the standard input", sys.stdin))
            intake = before.new_intake()
            intake.is_strict = True
            with guarded(reach, intake, before.intake), intake.listening(before.intake):
                self._record(undo)
            saved = before.saves()
            self.moved = [
                str(each.name or "a list")
                for each in states.changes()
                if (each.sort in ("source", "exchange") or type(each.new) is int)
                and saved.isdisjoint((id(each.owner), key_of(each.owner, each.name)))
            ]
            values = [c for c in changes if c.sort == "values" and isinstance(c.owner, Tensor)]
            self.not_repeated = [c for c in values if not has_same_bits(c.owner, c.new)]
            self.rewritten = [c for c in self.not_repeated if not has_same_bits(c.owner, c.old)]

    def _record(self, undo: ExitStack) -> None:
        if self._step.around_replay is not None:
            self._step.around_replay(undo)
        enter_surroundings(undo, self._before)
        if not self._step.is_fed() and not self._before.intake.takes:
            undo.enter_context(register_module_forward_pre_hook(self._module_called))
        self._arrivals = arrivals = Arrivals(self._first.options)
        if self._first.alarm is not None and isinstance(self._first.alarm.silent, Spike):
            patch(undo, self._first.alarm.silent.course, "has_spiked", True)
        try:
            findings.mark_bad_weights(self._before)
            if self._step.mark_batch is not None:
                self._step.mark_batch()
            with hooks.listening(self), suppress(Halt):
                try:
                    self._step.run()
                    self._gate(frames.stack_of_frame(self._frame))
                except Unrepeatable as refusal:
                    self.refused = str(refusal)
                except (Exception, SystemExit) as error:
                    self._raised(error)
        finally:
            self._frame, self.finding = None, arrivals.finding
            arrivals.close()

    def _module_called(self, module: nn.Module, args: Any) -> None:
        """One with no weights to train may be a transform of the batch."""
        if self.random_at_model is None and not torch.compiler.is_compiling():
            is_model = any(each.requires_grad for each in module.parameters())
            self.random_at_model = self._before.random.now() if is_model else None

    def _stop_updates(self, undo: ExitStack) -> None:
        for optimizer in {id(each): each for each in self._optimizers}.values():
            patch(undo, optimizer, "step", partial(self._stand_in, optimizer))

    def _raised(self, error: BaseException) -> None:
        if self._error is not None and messages.gist_of(error) == messages.gist_of(self._error):
            failure = session.failure_of(error)
            self._arrivals.finding = None if failure is None else failure.finding
        elif self._arrivals.finding is None:
            self.surprise = error
        self._note_outcome(frames.stack_of_traceback(error.__traceback__))

    def _note_outcome(self, stack: Stack) -> None:
        own = self._step.own_frames(stack)
        self.outcome = Outcome.of(self._losses, self._before.parameters, own)

    def _gate(self, stack: Stack | None = None) -> None:
        if self._passes < self._first.passes:
            return
        alarm = self._first.alarm
        if alarm is not None and isinstance(alarm.silent, Spike):
            self._arrivals.finding = alarm.silent.finding(self._first.stack)
        elif self._arrivals.finding is None and alarm is not None:
            self._arrivals.finding = findings.spoiled_after_backward(self._before)
        self._note_outcome(frames.stack_of_frame(sys._getframe()) if stack is None else stack)
        raise Halt

    def _stand_in(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        known = (each for each in self._updates if each.optimizer is optimizer)
        update = next(known, None)
        self._updates = [each for each in self._updates if each is not update]
        closure, loss = closure_in(args, kwargs), None
        if update is None or not update.wrote:
            self._gate()
        update = update or Update(optimizer)
        while closure is not None:
            passes = self._passes
            with torch.enable_grad():
                loss = closure()
            self._gate()
            if self._passes == passes or (
                update.ended is not None and self._passes >= update.ended
            ):
                break
        if self._error is not None:  # an update between two passes is what spoils saved tensors
            written: list[Tensor] = [p for p in parameters_of(optimizer) if p.grad is not None]
            with quiet():
                writes.log(optimizers.STEP, written, node_stacks.capture())
            torch.autograd.graph.increment_version(written)
        return loss

    def backward(self, call: BackwardCall, run: Callable[[], Any]) -> Any:
        first = self._first
        self._passes += 1
        self._losses[self._passes], self._frame = losses_of(call), self._step.own_frame()
        self._arrivals.is_final = call.accumulates or first.at_once
        if self._error is not None or self._passes <= first.cleared:
            with session.ignored():  # a bad value here is not what stopped the step
                return run()
        results = run()
        if first.stopped_in_backward:
            self._gate()
        return results

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """The step went round the stand-in, or this optimizer is one that it has just made."""
        self._gate()
        if any(optimizer is each for each in self._optimizers):
            raise Halt

    def after_update(self, optimizer: Any) -> None:
        pass

    def scaled(self, scaler: GradScaler) -> None:
        pass

    def before_scaled_update(self, optimizer: Any) -> None:
        if not any(each.optimizer is optimizer and each.wrote for each in self._updates):
            self._gate()


def rewind(undo: ExitStack, before: StepState, first: Observer, changes: Sequence[Change]) -> None:
    """Until `undo` closes, all is as it was before the step."""
    undo.callback(before.random.now().restore)
    before.random.restore()
    for change in changes:
        undo.callback(change.redo)
        change.undo()
    for state in first.scalers:
        undo.callback(ScalerState(state.scaler).restore)
        state.restore()


def enter_surroundings(undo: ExitStack, before: StepState) -> None:
    """Set the modes in which the step began. It may have been stopped inside others."""
    # Inside `Tensor.backward`, torch has taken the default device's mode off its stack.
    if before.default_device is not None and not dispatch.has_function_mode():
        undo.enter_context(before.default_device)
    before.modes.enter(undo)
    torch.clear_autocast_cache()  # its casts belong to another run's graph
    undo.callback(torch.clear_autocast_cache)
