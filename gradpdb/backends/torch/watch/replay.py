"""Run a failed step again under full recording, and leave everything as it was found."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from ....model import Failure, Finding
from ....runtime import session
from ....runtime.options import Options
from ....runtime.patching import patch
from ..compat import dispatch, memory, messages
from ..compat.autodiff import BackwardCall
from ..forward import optimizers, writes
from ..record import node_stacks
from ..replay.object_state import restore_tensor
from ..tensors import quiet
from . import findings, hooks
from .observer import Halt, Observer, ScalerState, Update
from .step_state import Habits, StepState, TrainingStep, parameters_of

#: Weights up to this size are copied to host memory, in case the step itself writes to them.
_MOST_WEIGHTS = 4 * 2**30


class Replay:
    """A `hooks.Listener` that ends the step where the first run ended, and lets nothing update.

    An update that came before the failure is left out: the weights already have it.
    """

    def __init__(
        self, step: TrainingStep, before: StepState, first: Observer, error: BaseException | None
    ) -> None:
        self._step, self._before, self._first, self._error = step, before, first, error
        self._passes = 0
        self._is_final = self._is_tentative = False
        self._updates = list(first.updates)
        self._optimizers = [*step.optimizers, *(each.optimizer for each in first.updates)]
        self.finding: Finding | None = None
        #: An exception that the first run did not raise.
        self.surprise: BaseException | None = None

    def run(self, habits: Habits, meanwhile: Callable[[ExitStack], None] | None = None) -> None:
        before, first = self._before, self._first
        with ExitStack() as undo:
            undo.callback(StepState(self._step, habits).restore)
            for state in first.scalers:
                undo.callback(ScalerState(state.scaler).restore)
                state.restore()
            self._protect(undo)
            before.restore()
            if meanwhile is not None:
                meanwhile(undo)
            # Inside `Tensor.backward`, torch has taken the default device's mode off its stack.
            if before.default_device is not None and not dispatch.has_function_mode():
                undo.enter_context(before.default_device)
            torch.clear_autocast_cache()  # its casts were made while nothing was recorded
            undo.callback(torch.clear_autocast_cache)
            undo.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
            options = dataclasses.replace(first.options, keep_going=True, on_kept=self._arrived)
            self._record(options)

    def _record(self, options: Options) -> None:
        scope = session.Scope(options)
        ending: BaseException | None = None
        try:
            findings.mark_bad_weights(self._before)
            with hooks.listening(self), suppress(Halt):
                try:
                    self._step.run()
                    self._gate()
                except (Exception, SystemExit) as error:
                    self._raised(error)
            if self.finding is not None:
                ending = RuntimeError()  # with a failure on it, the graph keeps its locals
                session.attach(ending, self.finding)
        finally:
            scope.close(ending)

    def _protect(self, undo: ExitStack) -> None:
        parameters = [each for each in self._before.parameters if each.is_leaf]
        for parameter in parameters:
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        dense = [each for each in parameters if memory.is_dense(each)]
        if sum(each.nbytes for each in dense) <= _MOST_WEIGHTS:
            for each in dense:
                undo.callback(restore_tensor, each, each.detach().to("cpu", copy=True))
        for optimizer in {id(each): each for each in self._optimizers}.values():
            patch(undo, optimizer, "step", partial(self._stand_in, optimizer))
            for group in optimizer.param_groups:
                undo.callback(group.update, dict(group))
        for cls in _family(LRScheduler):
            if "step" in vars(cls):
                patch(undo, cls, "step", lambda *args, **kwargs: None)

    def _arrived(self, failure: Failure) -> None:
        """A bad result of `grad` may yet be masked: then a later arrival has another culprit."""
        if self.finding is None or (self._is_tentative and failure.culprit is not None):
            self.finding, self._is_tentative = failure.finding, not self._is_final
        if not self._is_tentative and not self._first.together:  # other ranks would wait
            raise Halt

    def _raised(self, error: BaseException) -> None:
        if self._error is not None and messages.gist_of(error) == messages.gist_of(self._error):
            failure = session.failure_of(error)
            self.finding = None if failure is None else failure.finding
        elif self.finding is None:
            self.surprise = error

    def _gate(self) -> None:
        if self._passes < self._first.passes:
            return
        if self.finding is None and self._first.alarm is not None:
            self.finding = findings.spoiled_after_backward(self._before)
        raise Halt

    def _stand_in(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        known = (each for each in self._updates if each.optimizer is optimizer)
        update = next(known, Update(optimizer))
        self._updates = [each for each in self._updates if each is not update]
        closure, loss = hooks.closure_in(args, kwargs), None
        self._gate()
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
        self._passes += 1
        self._is_final = call.accumulates or self._first.at_once
        if self._error is None and self._passes > self._first.cleared:
            return run()
        with session.ignored():  # a bad value here is not what stopped the step
            return run()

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
        self._gate()


def _family(cls: Any) -> Iterator[type]:
    yield cls
    for child in cls.__subclasses__():
        yield from _family(child)
