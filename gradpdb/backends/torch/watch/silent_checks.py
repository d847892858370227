"""The checks for silent failures, in steps that are not all recorded.

A spike shows in the gradients alone, so every step is checked for one. The other checks need a
recording, and so does learning what is usual at each line: for those, a few steps are recorded.
"""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from ....model import Finding, Stack
from ....model.findings.training import Spiked
from ....runtime import session
from ....runtime.options import Options
from ..compat.autodiff import BackwardCall
from ..compat.training import parameters_of
from ..detect.loss_terms import terms_of
from ..record.gauges import norms_of, read
from ..tensors import are_strided, floats, quiet
from ..training import starvation, updates
from ..training.passes import SAMPLED_CALLS
from ..training.quick_norms import quick_norms_for
from ..training.state import Course, Training

#: After the first ones, one step in this many is recorded to learn what is usual.
_SAMPLE_EVERY = 2048
#: Weights are measured at one update in this many.
_WEIGH_EVERY = 32
#: A step that makes no update in this many calls is not expected to make one.
_MOST_CALLS_PER_UPDATE = 64
_grad = attrgetter("grad")


class Spike(NamedTuple):
    """One that has yet to be explained."""

    course: Course
    symptom: Spiked

    def finding(self, stack: Stack) -> Finding:
        """It has a line if the step's backward call has been recorded."""
        return updates.spike_finding(self.course, self.symptom, stack)


class Reading(NamedTuple):
    """What one look at an optimizer's gradients showed."""

    #: How many parameters it covered. 0 if a loss or a gradient may not be finite.
    finite: int = 0
    failure: Spike | Finding | None = None


UNREAD = Reading()


class SilentChecks:
    """Those of one watched step. With `judges_recorded`, recording leaves the updates to them."""

    def __init__(self, options: Options, judges_recorded: bool) -> None:
        self.options, self._checks = options, options.checks
        self.training = Training(is_sampled=judges_recorded)
        #: Whether the updates are made inside the step. A trainer makes them between its steps.
        self.sees_updates = False

    def wants_recording(self, step: int) -> bool:
        checks, training = self._checks, self.training
        if "no-gradient" in checks:
            is_early = step <= _MOST_CALLS_PER_UPDATE and not training.courses
            if is_early or training.is_undecided():
                return True
        if "wrong-gradient" in checks and (step <= 4 or step.bit_count() == 1):
            return True
        is_sample = step in SAMPLED_CALLS or step % _SAMPLE_EVERY == 0
        return ("spike" in checks and is_sample) or self.options.predicate is not None

    def before_backward(self, call: BackwardCall) -> None:
        if "spike" in self._checks:
            self.training.terms = terms_of(call.roots)

    def at_update(self, optimizer: Any, losses: Sequence[Tensor], scale: Tensor | None) -> Reading:
        """`scale` is the one that the gradients still have. Every step comes through here."""
        training, parameters = self.training, parameters_of(optimizer)
        course, is_recorded = training.course_of(optimizer), session.recording()
        training.has_updated = True
        quick = None if is_recorded else course.quick_norms
        if quick and scale is None and len(losses) == 1 and course.norms.updates % _WEIGH_EVERY:
            with quiet():
                norms, loss = quick.read(parameters), losses[0].item()
            if norms is not None and norms.total + abs(loss) < math.inf:
                if (symptom := updates.judge(course, training.terms, norms.total)) is not None:
                    return Reading(failure=Spike(course, symptom))
                training.ledger.add(loss, norms, {})
                return tuple.__new__(Reading, (len(parameters), None))
        course.parameters = list(map(id, parameters))
        if is_recorded and "no-gradient" in self._checks:
            with quiet():
                starved = starvation.at_update(training, course.hunger, parameters)
            if starved is not None:
                return Reading(failure=starved)
        if "spike" not in self._checks:
            return UNREAD
        return self._read_fully(course, parameters, losses, scale)

    def _read_fully(
        self,
        course: Course,
        parameters: list[Tensor],
        losses: Sequence[Tensor],
        scale: Tensor | None,
    ) -> Reading:
        """On any device, for any sort of gradient, and now and then with the weights."""
        training = self.training
        weight_keys: list[int] = []
        with quiet():
            gradients = list(map(_grad, parameters))
            keys, tensors = _readable(course.parameters, gradients)
            if course.norms.updates % _WEIGH_EVERY == 0:
                weight_keys, weights = _readable(course.parameters, parameters)
                tensors = tensors + weights
                course.quick_norms = quick_norms_for(course.parameters, gradients)
            on_device = norms_of(tensors)
            for each in losses if scale is None else (*losses, scale):
                on_device.append(each.sum() if each.ndim else each)
            numbers = read(on_device)
        norms = numbers[: len(keys)]
        if scale is not None:
            divisor = numbers.pop()
            norms = [each / divisor for each in norms]
        if (symptom := updates.judge(course, training.terms, math.hypot(*norms))) is not None:
            return Reading(failure=Spike(course, symptom))
        if not math.isfinite(sum(numbers)):
            return UNREAD
        if not session.recording():  # else the backward call has logged itself
            by_weight = dict(zip(weight_keys, numbers[len(keys) :], strict=False))
            loss = numbers[-1] if losses else None
            training.ledger.add(loss, dict(zip(keys, norms, strict=True)), by_weight)
        return Reading(len(parameters))


def _readable(keys: list[int], values: list[Any]) -> tuple[list[int], list[Tensor]]:
    """The values that are tensors of floats, in a form that a norm can read, and their keys."""
    if are_strided(values):
        return keys, values
    pairs = [
        (key, each) for key, each in zip(keys, map(floats, values), strict=True) if each is not None
    ]
    return [key for key, _ in pairs], [each for _, each in pairs]
