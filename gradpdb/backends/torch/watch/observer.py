"""Follow one run of a step, and halt it before a bad gradient is used."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from .... import frames
from ....model import Finding, Stack
from ....runtime import session
from ....runtime.faults import contained
from ....runtime.options import Options
from ..compat import dispatch, training
from ..compat.autodiff import BackwardCall
from ..compat.training import Arguments, closure_in, parameters_of, with_closure
from ..tensors import are_plain_floats, floats, quiet
from .arrivals import Arrivals
from .check import Alarm, check
from .silent_checks import UNREAD, SilentChecks, Spike
from .step import TrainingStep
from .undo import Undo


class Halt(BaseException):
    """Unwinds the step. It is no `Exception`, so that the step's own handlers let it pass."""


@dataclass
class Update:
    """One call of an optimizer's `step`."""

    optimizer: Any
    #: Whether it may have changed weights yet.
    wrote: bool = False
    #: The number of backward passes made when it returned.
    ended: int | None = None


class ScalerState:
    """A copy of all that a `GradScaler` changes in a step."""

    def __init__(self, scaler: GradScaler) -> None:
        self.scaler = scaler
        tensors, stages = training.scaler_state(scaler)
        with quiet():
            self._values = [each.clone() for each in tensors]
        self._stages = {key: dict(stage) for key, stage in stages.items()}
        self.scale = self._values[0]

    def restore(self) -> None:
        tensors, stages = training.scaler_state(self.scaler)
        for tensor, value in zip(tensors, self._values, strict=True):
            tensor.copy_(value)
        stages.clear()
        stages.update({key: dict(stage) for key, stage in self._stages.items()})


@dataclass
class Observer:
    """A `hooks.Listener`. It reads nothing until the gradients are about to be used."""

    parameters: list[Tensor]
    options: Options
    #: Those whose parameters are all among `parameters`.
    optimizers: Sequence[Any] = ()
    #: With no optimizer to stop at, check after each backward call.
    at_once: bool = False
    #: And after one that makes a graph, too.
    checks_inner: bool = False
    #: Whether all ranks run this step, and must halt together.
    together: bool = False
    undo: Undo | None = None
    #: For a saved step: the scale that its `GradScaler` had.
    scale: float | None = None
    #: The step, if its variables are to be kept for a check after it has returned.
    step: TrainingStep | None = None
    #: Called once, before the first check.
    on_first_check: Callable[[], None] | None = None
    #: If this run is recorded.
    arrivals: Arrivals | None = None
    silent: SilentChecks | None = None

    passes: int = 0
    #: The number of passes made when all was last found to be finite.
    cleared: int = 0
    updates: list[Update] = field(default_factory=list)
    scalers: list[ScalerState] = field(default_factory=list)
    #: The last exception that came out of a backward call.
    error: Exception | None = None
    alarm: Alarm | None = None
    #: Where the step was when that was found; empty if it had returned.
    stack: Stack = ()
    stopped_in_backward: bool = False
    #: By the number of the pass.
    losses: dict[int, list[Tensor]] = field(default_factory=dict)
    #: The step's own frame. It refers back to this, so whoever ran the step clears it.
    frame: FrameType | None = None

    _losses: list[Tensor] = field(default_factory=list)
    _results: list[tuple[Any, Any]] = field(default_factory=list)
    _unchecked: bool = False
    _excused: bool = False

    def backward(self, call: BackwardCall, run: Callable[[], Any]) -> Any:
        if self.undo is not None:
            with contained("keeping the gradients"):
                self.undo.before_backward(self.updates, call.accumulates)
        self.passes += 1
        if self.silent is not None and call.accumulates:
            with contained("noting a loss"):
                self.silent.before_backward(call)
        if self.arrivals is not None:
            self.arrivals.is_final = call.accumulates or self.at_once
        try:
            results = run()
        except Exception as error:
            self.error = error
            raise
        if call.makes_graph and not call.accumulates and not self.checks_inner:
            # Part of a forward pass: its results can wait for the end of that.
            if self.at_once and not session.ignoring():
                self._results += zip(call.inputs, results, strict=True)
            return results
        if session.ignoring():
            self._excused |= call.accumulates
            return results
        self._unchecked |= call.accumulates or not self.at_once
        with contained("noting a backward call"):
            self.losses[self.passes] = losses_of(call)
            self._losses += self.losses[self.passes]
            if self.at_once and not call.accumulates:
                self._results += zip(call.inputs, results, strict=True)
            if self.step is not None and self.frame is None and not self.at_once:
                self.frame = self.step.own_frame()
        if self.at_once:
            self.stopped_in_backward = self.look() is not None
            self.gate()
        return results

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> Arguments | None:
        closure = closure_in(args[1:], kwargs)
        is_cleared = closure is None and self.look_for_silent(optimizer)
        if not is_cleared and (closure is None or self._unchecked):
            self.gate(optimizer)
        update = Update(optimizer)
        self.updates.append(update)
        if self.undo is not None:
            with contained("keeping the weights"):
                self.undo.before_update(optimizer)
        if closure is None:
            return None

        def checked_closure(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            if not update.wrote:  # a line search tries steps that are far too long on purpose
                self.look_for_silent(optimizer)
            self.gate(optimizer)
            update.wrote = True
            return loss

        return with_closure(checked_closure, args, kwargs)

    def after_update(self, optimizer: Any) -> None:
        for update in self.updates:
            if update.optimizer is optimizer and update.ended is None:
                update.wrote, update.ended = True, self.passes

    def scaled(self, scaler: GradScaler) -> None:
        scale = training.scale_of(scaler)
        if scale is not None and all(each.scaler is not scaler for each in self.scalers):
            with contained("noting a GradScaler"):
                if self.scale is not None:
                    scale.data.fill_(self.scale)
                self.scalers.append(ScalerState(scaler))

    def before_scaled_update(self, optimizer: Any) -> None:
        self.gate(optimizer)

    def look_for_silent(self, optimizer: Any, is_update: bool = True) -> bool:
        """Before an update; or, where steps make none, after the step.

        True if it has shown, along the way, that all is finite.
        """
        if self.silent is None or self.alarm is not None or session.ignoring():
            return False
        self.silent.sees_updates |= is_update
        reading = UNREAD
        with contained("checking a step"):
            # A fused optimizer is handed the scale. Any other gets its gradients unscaled.
            scale = getattr(optimizer, "grad_scale", None)
            if not is_update and self.scalers:
                scale = self.scalers[-1].scale
            self._before_check()
            reading = self.silent.at_update(optimizer, self.losses.get(self.passes, ()), scale)
        if reading.failure is not None:
            self.alarm = Alarm(0, [], reading.failure)
            return False
        is_whole = reading.finite >= len(self.parameters) and self._is_covered(optimizer)
        has_more = self._results or self.together or self.arrivals or len(self._losses) != 1
        if not is_whole or has_more:
            return False
        self._losses, self._unchecked, self._excused = [], False, False
        self.cleared = self.passes
        return True

    def end(self) -> Alarm | None:
        """The step has returned."""
        if self.silent is not None and self.passes and not self.silent.sees_updates:
            for optimizer in self.optimizers:
                self.look_for_silent(optimizer, is_update=False)
        return self.alarm or self.look()

    def silent_finding(self) -> Finding | None:
        """The failure of another check than that for NaN and inf, if this run was recorded."""
        silent = None if self.alarm is None else self.alarm.silent
        if isinstance(silent, Spike):
            return silent.finding(self.stack) if self.arrivals is not None else None
        return silent

    def _before_check(self) -> None:
        if (first := self.on_first_check) is not None:
            self.on_first_check = None
            first()

    def gate(self, optimizer: Any = None) -> None:
        """Let the step go on only if all is finite."""
        if (self.alarm or self.look(optimizer)) is not None and not self.stack:
            with contained("noting where a step stopped"):
                self.stack = frames.stack_of_frame(sys._getframe())
        if self.alarm is not None:
            raise Halt

    def look(self, optimizer: Any = None) -> Alarm | None:
        """Check what has not been checked: the step's gradients, and this optimizer's."""
        if optimizer is None and not (self._unchecked or self._losses or self._results):
            return self.alarm
        with contained("checking a step"), dispatch.no_torch_function():
            self._before_check()
            owners = self.parameters if self._unchecked else []
            if optimizer is not None and not self._is_covered(optimizer):
                owners = list({id(p): p for p in (*owners, *parameters_of(optimizer))}.values())
            losses, results, excused = self._losses, self._results, self._excused
            self._losses, self._results, self._unchecked, self._excused = [], [], False, False
            if (owners or losses or results) and not excused and not session.ignoring():
                scale = self.scalers[-1].scale if self.scalers else None
                self.alarm = check(losses, owners, results, scale, self.options, self.together)
                self.cleared = self.passes if self.alarm is None else self.cleared
            if self.arrivals is not None and self.alarm is None:
                if (finding := self.arrivals.undeniable()) is not None:
                    self.alarm = Alarm(0, [], finding)
                else:
                    self.arrivals.forget()
        return self.alarm

    def _is_covered(self, optimizer: Any) -> bool:
        """A wrapper and the optimizer inside it share their groups."""
        groups = optimizer.param_groups
        return self.passes > 0 and any(each.param_groups is groups for each in self.optimizers)


def losses_of(call: BackwardCall) -> list[Tensor]:
    roots, losses = list(call.roots), []
    if not (dispatch.mode_count() or dispatch.has_function_mode()) and are_plain_floats(roots):
        return [each.data for each in roots if each.numel() == 1]  # this runs no op
    with quiet():
        for root in roots:
            if (loss := floats(root)) is not None and root.numel() == 1:
                losses.append(loss.detach())
    return losses
