"""What skipping a batch needs beyond a replay: the gradients and the weights from before it."""

import copy
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from ....runtime.patching import patch
from ..compat import training
from ..compat.training import parameters_of
from ..tensors import floats, quiet


class Undo:
    """Copies of what one step is about to change, for taking that back."""

    def __init__(self, parameters: list[Tensor], midway: set[int], always: bool) -> None:
        self._parameters = parameters
        #: The ids of optimizers whose update has been followed by more backward calls. Copying
        #: an optimizer's state is dear, so it is done only for those, unless `always`.
        self._midway, self._always = midway, always
        self._gradients: list[tuple[Tensor, Tensor]] | None = None
        self._updates: dict[int, tuple[Any, list[Tensor], dict[Any, Any]]] = {}
        self._had_gradient = [each for each in parameters if each.grad is not None]

    def before_backward(self, updates: Iterable[Any], accumulates: bool) -> None:
        self._midway.update(id(each.optimizer) for each in updates if each.wrote)
        if accumulates and self._gradients is None:
            # By now the step has zeroed what it does not mean to add to.
            kept = [(each, each.grad) for each in self._had_gradient]
            self._gradients = [(p, grad.detach().clone()) for p, grad in kept if grad is not None]

    def before_update(self, optimizer: Any) -> None:
        key = id(optimizer)
        needed = self._always or key in self._midway or isinstance(optimizer, torch.optim.LBFGS)
        if needed and key not in self._updates:
            weights = [each.detach().clone() for each in parameters_of(optimizer)]
            state = {owner: _copied(value) for owner, value in optimizer.state.items()}
            self._updates[key] = (optimizer, weights, state)

    def covers(self, optimizer: Any) -> bool:
        return id(optimizer) in self._updates

    def apply(self) -> None:
        with torch.no_grad():
            for optimizer, weights, state in self._updates.values():
                for parameter, old in zip(parameters_of(optimizer), weights, strict=False):
                    parameter.copy_(old)
                optimizer.state.clear()
                optimizer.state.update(state)
        if self._gradients is None:
            return
        for parameter in self._parameters:
            parameter.grad = None
        # On a gradient of zeros, an optimizer with momentum would still move.
        if any(_is_nonzero(gradient) for _, gradient in self._gradients):
            for parameter, gradient in self._gradients:
                parameter.grad = gradient


def excuse_scaler(undo: ExitStack, scaler: GradScaler) -> None:
    """After a skip the caller may step with no gradients at all, which a scaler refuses.

    The class is patched, so that the scaler itself can still be pickled and copied.
    """
    cls = type(scaler)
    step, update = cls.step, cls.update

    def step_if_any(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self is not scaler or any(each.grad is not None for each in parameters_of(optimizer)):
            return step(self, optimizer, *args, **kwargs)
        return None

    def update_if_any(self: GradScaler, new_scale: Any = None) -> None:
        if self is not scaler:
            update(self, new_scale)
            return
        undo.close()
        stages = training.scaler_state(scaler)[1]
        if new_scale is not None or any(map(training.has_checked, stages.values())):
            update(self, new_scale)
        stages.clear()

    patch(undo, cls, "step", step_if_any)
    patch(undo, cls, "update", update_if_any)


def _is_nonzero(gradient: Tensor) -> bool:
    with quiet():
        values = floats(gradient)
        return values is not None and bool(values.any())


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else copy.copy(value)
