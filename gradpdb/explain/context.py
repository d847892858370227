"""The words for what only watch mode or a job of several ranks finds."""

from collections.abc import Iterator

from ..model import Stop
from ..model.findings import context as c
from ..model.findings.finding import Event, Finding
from .words import at, bad, listed


def headline(finding: Finding) -> str | None:
    """None for a symptom of another family."""
    match symptom := finding.symptom:
        case c.WeightsWereBad(step=step):
            when = f"after an update in step {step}" if symptom.updated else f"before step {step}"
            return f"the weights were already bad {when}: {symptom.name} holds {bad(symptom.value)}"
        case c.BadOnAnotherRank():
            return "a loss or a gradient is not finite on another rank"
        case c.StoppedByRank():
            return f"this rank cannot go on, because rank {finding.born_on} failed: {symptom.quote}"
    return None


def sentence(event: Event, finding: Finding) -> str | None:
    """None for an event of another family."""
    match event:
        case c.OnAnotherRank():
            return f"on rank {event.rank}, {event.quote}"
        case c.CameByCollective():
            return "a collective brought that value to this rank"
    return None


def steps_of(weights: c.WeightsWereBad) -> Iterator[Stop]:
    counted = f"{weights.count} of {weights.size} elements not finite"
    first = f", the first{at(weights.index)}" if weights.index else ""
    yield Stop("weights", f"{weights.name} has {counted}{first}")
    if weights.others:
        yield Stop("weights", f"also not finite: {listed(weights.others)}")
    for optimizer, keys in weights.states:
        yield Stop("optimizer.step", f"the state of {optimizer} for it is bad too: {listed(keys)}")
    if last := weights.step - (not weights.updated):
        what = f"no bad gradient was seen up to step {last}, so an update or other code wrote it"
        yield Stop("weights", what)
