"""Put a finding's words together into the `Failure` that every way out reads."""

from dataclasses import replace
from typing import Any

from ..model import Failure, Stop, blamed_frame, user_frame
from ..model.findings.context import WeightsWereBad
from ..model.findings.finding import Event, Finding
from ..model.findings.training import Grew, Starved
from ..model.findings.values import Arrival, Fetched
from . import context, doubts, graphs, hints, training, values
from .remarks import remarks
from .words import where

#: Each has `sentence(event, finding)`, which knows the events of one file of `model.findings`.
_FAMILIES = (values, graphs, context, training)


def explain(finding: Finding) -> Failure:
    culprit, symptom = finding.culprit, finding.symptom
    with_samples = (each for each in finding.events if isinstance(each, Fetched | Grew))
    failure = Failure.build(
        finding.framework.name,
        finding.kind,
        summary(finding),
        culprit=culprit.site if culprit else None,
        op=culprit.op if culprit else "",
        position=[turn.number for turn in finding.position] or None,
        trail=_trail(finding),
        hint=hints.advise(finding),
        remarks=list(remarks(finding)),
        graph=finding.graph,
        node=finding.node,
        call=finding.call,
        raised=finding.raised,
        samples=next((list(each.samples) for each in with_samples if each.samples), None),
        order=finding.order,
        parameters=[*symptom.names, *symptom.others] if isinstance(symptom, Starved) else None,
    )
    failure.finding = finding
    return failure


def amend(failure: Failure, **context: Any) -> None:
    """Set fields of the finding behind a failure that others already hold, and word it afresh."""
    assert failure.finding is not None
    vars(failure).update(
        vars(explain(replace(failure.finding, **context))), history=failure.history
    )


def summary(finding: Finding) -> str:
    words = _what_happened(finding)
    if finding.rank is not None:
        words = f"on rank {finding.rank}, {words}"
    if finding.step is not None and not isinstance(finding.symptom, WeightsWereBad):
        words = f"in step {finding.step}, {words}"
    if finding.culprit and (site := finding.culprit.site):
        own = user_frame(site.stack)
        if own and own is not blamed_frame(site.stack):
            words += f"; the nearest line of your own code is {own.where}"
    if caller := user_frame(finding.call) or blamed_frame(finding.call):
        return f"{words} ({'stopped' if finding.stopped else 'backward call'} at {caller.where})"
    if isinstance(arrival := finding.symptom, Arrival) and arrival.place == "result":
        return f"{words} (called at {where(arrival.site)})"
    return words


def first_sentence(finding: Finding) -> str | None:
    """How the trail begins, if it leads to a culprit."""
    return _sentence(finding.events[0], finding) if finding.culprit else None


def _what_happened(finding: Finding) -> str:
    symptom = finding.symptom
    if isinstance(symptom, Arrival):
        ending = values.cause(finding) if finding.culprit else doubts.reason(finding)
        return values.headline(symptom, finding.order or 1) + ending
    if words := training.summary(finding):
        return words + (training.reason(finding.doubt, symptom) or doubts.reason(finding))
    if finding.culprit and (words := graphs.summary(finding)):
        return words
    return f"{graphs.headline(symptom) or context.headline(finding)}{doubts.reason(finding)}"


def _trail(finding: Finding) -> list[Stop]:
    trail = [Stop(each.op, _sentence(each, finding), each.site) for each in finding.events]
    match finding.symptom:
        case Arrival() as arrival:
            trail.append(values.last_step(arrival))
        case WeightsWereBad() as weights:
            trail += context.steps_of(weights)
    return trail + training.last_step(finding.symptom)


def _sentence(event: Event, finding: Finding) -> str:
    for family in _FAMILIES:
        if words := family.sentence(event, finding):
            return str(words)
    raise TypeError(f"no sentence for {type(event).__name__}")
