"""Check an optimizer's gradients just before it uses them."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .... import frames
from ....model import Finding, Site, Stack
from ....model.findings.training import NoneStandsOut, Spiked
from ....runtime import session
from ....runtime.faults import contained, own_frames_hidden
from .. import FRAMEWORK
from ..compat import autodiff, dynamo
from ..compat import training as optimizers
from ..detect.loss_terms import Terms
from ..forward import replacements
from ..record import node_stacks
from ..record.gauges import norms_of, read
from ..record.recording import recording
from ..tensors import floats, quiet
from . import starvation
from .state import Course, current

_KEY = "gradpdb checks"


class _Hooks:
    """They are put in place by the first scope that has such a check."""

    def __init__(self) -> None:
        self.undo: ExitStack | None = None

    def clear(self) -> None:
        if self.undo is not None:
            self.undo.close()
        self.undo = None


def configure() -> None:
    """For the checks of the scope that is now innermost."""
    checks, hooks = session.options().checks, recording.feature(_Hooks)
    recording.sizes.is_on = "spike" in checks
    recording.sizes.notable = current().usual.notable_values
    recording.history.follows_items = "no-gradient" in checks
    if hooks.undo is None and not checks.isdisjoint(("no-gradient", "spike")):
        hooks.undo = ExitStack()
        optimizers.hook_updates(_KEY, _before, _after)
        hooks.undo.callback(optimizers.unhook_updates, _KEY)
        replacements.install(hooks.undo)


def _before(optimizer: Any, args: Any, kwargs: Any) -> optimizers.Arguments | None:
    if torch.compiler.is_compiling() or session.pauses:
        return None
    closure = optimizers.closure_in(args[1:], kwargs)
    if closure is None:
        with own_frames_hidden:
            _check(optimizer)
        return None
    return optimizers.with_closure(_checking(optimizer, closure), args, kwargs)


def _after(optimizer: Any, args: Any, kwargs: Any) -> None:
    pass


def _checking(optimizer: Any, closure: Callable[..., Any]) -> Callable[..., Any]:
    """Only the first call: a line search tries steps that are far too long on purpose."""
    is_checked = False

    def checked_closure(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_checked
        with own_frames_hidden:
            loss = closure(*args, **kwargs)
            if not is_checked:
                is_checked = True
                _check(optimizer)
        return loss

    dynamo.hide(checked_closure, and_callees=False)
    return checked_closure


def _check(optimizer: Any) -> None:
    finding = None
    with contained("checking an update"), quiet():
        finding = _finding_at(optimizer)
    if finding is not None:
        session.arrived(finding)


def _finding_at(optimizer: Any) -> Finding | None:
    training, checks = current(), session.options().checks
    if training.is_sampled:
        return None
    training.has_updated = True
    # One that steps inside the backward pass has a single parameter, and no step to compare.
    if session.ignoring() or autodiff.current_task() != -1:
        return None
    course, parameters = training.course_of(optimizer), optimizers.parameters_of(optimizer)
    course.parameters = list(map(id, parameters))
    starved = None
    if "no-gradient" in checks:
        starved = starvation.at_update(training, course.hunger, parameters)
    spiked = None
    if "spike" in checks:
        gradients = [each for each in (floats(p.grad) for p in parameters) if each is not None]
        spiked = judge(course, training.terms, _norm_of(gradients, optimizer))
    if spiked is None:
        course.suspect = None
        return starved
    return spike_finding(course, spiked, frames.thaw(node_stacks.capture()))


def _norm_of(gradients: list[Tensor], optimizer: Any) -> float:
    """A fused optimizer is handed the scaler's scale, and unscales the gradients by itself."""
    scale = getattr(optimizer, "grad_scale", None)
    if not isinstance(scale, Tensor):
        return math.hypot(*read(norms_of(gradients)))
    *norms, divisor = read([*norms_of(gradients), scale.sum()])
    return math.hypot(*norms) / divisor


def judge(course: Course, terms: Terms, norm: float) -> Spiked | None:
    """Note an update with this norm over its gradients."""
    norms = course.norms
    if (usual := norms.judge(norm, terms)) is None:
        return None
    return Spiked(optimizer=course.hunger.optimizer, update=norms.updates, norm=norm, usual=usual)


def spike_finding(course: Course, spiked: Spiked, stack: Stack) -> Finding:
    """With the cause that the backward call found, if it was recorded."""
    suspect, course.suspect = course.suspect, None
    spiked.site = Site(stack) if stack else None
    if suspect is None:
        doubt = NoneStandsOut("unmeasured")
        found = Finding(framework=FRAMEWORK, kind="spike", symptom=spiked, doubt=doubt, order=1)
        return replace(found, call=stack, stopped=True)
    found = suspect[1]
    assert isinstance(found.symptom, Spiked)
    spiked.parameter = found.symptom.parameter
    return replace(found, symptom=spiked)


dynamo.hide(_before)
dynamo.hide(_check)
