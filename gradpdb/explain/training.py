"""The words for a gradient that is missing, wrong or far too large."""

from ..model import Stop
from ..model.findings import training as t
from ..model.findings.finding import Doubt, Event, Finding, Remark, Symptom
from ..model.findings.graphs import Cut
from .words import at, line, listed, number, numbers, op_at, where

_ZEROED = {
    "flat": "the derivative of {op} is exactly zero there, so no gradient passes it",
    "product": "{op} multiplies the gradient by an operand that is exactly zero",
    "cancelled": "{op} uses a value in ways whose gradients cancel exactly",
    "none": "the backward of {op} returned None for that input",
}
_UNFED = {
    "unused": "the forward pass never used {it}",
    "unreached": "the forward pass used {it}, but nothing computed from {it} is part of the loss",
    "no-backward": "no backward call came before the updates",
    "removed": "the backward pass did compute one, which a hook or a later line then removed",
    "unseen": "the line that is to blame was not seen",
}
_NO_LINE = {
    "spread": "no single line grew far more than its operands did",
    "weights": "{name} has itself grown many times larger, so no line of the step stands out",
    "compiled": "it grew inside compiled code, whose lines are not measured",
    "unmeasured": "where it grew was not measured",
}
_UNFAULTED = {
    t.Unfaulted.AGREES: "The backward of {} agrees with its forward.",
    t.Unfaulted.IDENTITY: (
        "The forward of {} passes its input on, so its backward is taken to be deliberate."
    ),
    t.Unfaulted.STEPS: (
        "The forward of {} is piecewise constant, so its backward is taken for a surrogate."
    ),
    t.Unfaulted.NOT_CUSTOM: (
        "{} was not made by a custom autograd.Function under recording: there is nothing to check."
    ),
    t.Unfaulted.NOT_REPEATABLE: "Cannot check {}: the same inputs gave another result.",
    t.Unfaulted.NOT_MEASURABLE: (
        "Cannot check {}: on slightly changed inputs its forward fails, or is too noisy."
    ),
    t.Unfaulted.TOO_LARGE: "Cannot check {}: its inputs and results are too large.",
}


def unfaulted_words(outcome: t.Unfaulted, function: str) -> str:
    return _UNFAULTED[outcome].format(function)


def summary(finding: Finding) -> str | None:
    """None for a symptom of another family. A doubt that is not this family's is left out."""
    if (words := _headline(finding.symptom)) is None:
        return None
    match culprit := finding.culprit:
        case Cut():
            return f"{words}: the graph was cut by {culprit.op}"
        case t.Zeroed():
            return f"{words}: {culprit.op} made the gradient exactly zero"
        case t.Replaced():
            return f"{words}: the model's was replaced after the optimizer was built"
        case t.Cleared():
            return f"{words}: {culprit.op} erased the gradient before the update"
        case t.Grew(what="given"):
            return f"{words}: data came in {_times(culprit.factor)} as large as usual"
        case t.Grew(what="value"):
            return f"{words}: the result of {culprit.op} grew"
        case t.Grew():
            return f"{words}: the derivative of {culprit.op} grew"
    return words


def reason(doubt: Doubt | None, symptom: Symptom) -> str | None:
    match doubt:
        case t.Unfed():
            is_one = isinstance(symptom, t.Starved) and len(symptom.names) == 1
            return "; " + _UNFED[doubt.reason].format(it="it" if is_one else "them")
        case t.NoneStandsOut():
            return "; " + _NO_LINE[doubt.reason].format(name=doubt.name)
    return None


def _headline(symptom: Symptom) -> str | None:
    match symptom:
        case t.Starved(noticed_by="optimizer"):
            updates = f"any of {symptom.optimizer}'s first {symptom.updates} updates"
            when = updates if symptom.updates > 1 else f"{symptom.optimizer}'s only update"
            return f"{listed(symptom.names)} had no gradient at {when}"
        case t.Starved(noticed_by="ddp"):
            return f"DistributedDataParallel waited for a gradient of {listed(symptom.names)}"
        case t.Starved():
            return f"{listed(symptom.names)} got no gradient"
        case t.Disagreed():
            return f"the backward of {symptom.function} {_mistake(symptom)}"
        case t.Spiked():
            norm = f"the gradient's norm is {_rough(symptom.norm)}"
            usual = f"{_times(symptom.norm / symptom.usual)} its median of {_rough(symptom.usual)}"
            return f"before update {symptom.update} of {symptom.optimizer}, {norm}, {usual}"
    return None


def _mistake(symptom: t.Disagreed) -> str:
    name = f"`{symptom.input}`"
    factor = _rough(symptom.amount) if abs(symptom.amount) >= 10 else f"{symptom.amount:.2g}"
    return {
        "sign": f"gives the gradient of {name} the wrong sign",
        "factor": f"gives {factor} times the true gradient of {name}",
        "order": (
            f"returns its gradients in the wrong order: that of {name} is in the place of "
            f"`{symptom.other_input}`"
        ),
        "transposed": f"gives the gradient of {name} transposed",
        "missing": f"gives no gradient for {name}, on which its forward depends",
        "other": f"gives a gradient for {name} that is off by about {symptom.amount:.0%}",
    }[symptom.how]


def sentence(event: Event, finding: Finding) -> str | None:
    """None for an event of another family."""
    op, symptom = op_at(event), finding.symptom
    match event:
        case t.Zeroed():
            return _ZEROED[event.how].format(op=op)
        case t.Replaced():
            return f"{where(event.site)} gave the model a new {event.op}; the optimizer has the old"
        case t.Cleared():
            return f"{op} erased what the backward call had just computed"
        case t.Applied() if isinstance(symptom, t.Disagreed):
            call = f", in call {symptom.call} from that line" if symptom.call else ""
            return f"{event.op} was applied at {where(event.site)}{call}"
        case t.Returned() if isinstance(symptom, t.Disagreed):
            slopes = f"{_rough(event.claimed)}, and the forward {_rough(event.measured)}"
            along = f"along a random change of `{symptom.input}`"
            return f"{along}, the backward at {where(event.site)} has the slope {slopes}"
        case t.Grew():
            return _growth(event) + _element(event)
    return None


def _growth(event: t.Grew) -> str:
    op, times = op_at(event), _times(event.factor)
    if event.what == "given":
        return f"{op} was given data {times} as large as in earlier steps"
    if event.what == "value" and event.is_new:
        return f"{op}, which earlier steps did not run, gave a value {times} the usual"
    if event.what == "value":
        return f"the result of {op} was {times} as large as in earlier steps"
    if event.is_new:
        return f"{op}, which earlier steps did not run, made the gradient {times} as large"
    return f"the derivative of {op} was {times} as large as in earlier steps"


def _element(event: t.Grew) -> str:
    if event.index is None:
        return ""
    subject = "the gradient" if event.what == "derivative" else "it"
    words = f": {subject} is {number(event.value)}{at(event.index)}"
    if event.operands:
        words += f", where {event.op} had {numbers(event.operands)}"
    if event.rows:
        plural = "s" * (len(event.rows) > 1)
        words += f". Only row{plural} {listed(map(str, event.rows))} stand{'s' * (not plural)} out"
        if event.samples:
            words += f": sample{plural} {listed(map(str, event.samples))} of the dataset"
    return words


def last_step(symptom: Symptom) -> list[Stop]:
    """The step that ends the trail, for a symptom of this family that has one."""
    match symptom:
        case t.Starved():
            return [Stop("", str(_headline(symptom)), symptom.site)]
        case t.Spiked():
            most = f", most of all for {symptom.parameter}" if symptom.parameter else ""
            return [Stop("", f"{_headline(symptom)}{most}", symptom.site)]
    return []


def remark(remark: Remark) -> str | None:
    match remark:
        case t.AlsoStarved(names, None):
            return f"No gradient either: {listed(names)}."
        case t.AlsoStarved(names, place):
            return f"No gradient either, because of {line(place)}: {listed(names)}."
        case t.NotOptimised(names):
            return f"These get a gradient, and no optimizer updates them: {listed(names)}."
    return None


def _rough(value: float) -> str:
    return f"{value:.3g}"


def _times(factor: float) -> str:
    return f"{factor:,.0f} times" if factor < 1e6 else f"{factor:.1e} times"
