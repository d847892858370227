"""The findings of a failed step that a replay under recording does not give by itself."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ....model import Finding, Kind, Site, Stack
from ....model.findings import values as v
from ....model.findings.context import BadOnAnotherRank, WeightsWereBad
from ....model.findings.finding import Doubt, Symptom
from ....model.findings.graphs import BackwardRaised
from .. import FRAMEWORK
from ..backward.graph import TorchGraph
from ..blame import blame
from ..detect.symptoms import BadValues
from ..provenance import taint
from ..record import node_stacks
from ..record.links import Anchor, Link
from ..record.recording import recording
from ..record.taints import BadTensor, Part
from ..tensors import NEGATIVE, bad_mask, bad_number, first_index, floats, quiet
from .check import Alarm, kinds_in
from .silent_checks import Spike
from .step_state import StepParts


def bad_weights(state: StepParts) -> dict[str, int]:
    kinds = {name: kinds_in(each) for name, each in state.named(buffers=True).items()}
    return {name: found for name, found in kinds.items() if found}


def mark_bad_weights(state: StepParts) -> None:
    """Or recording would blame the first line to use one. A -inf may be a mask: leave those."""
    weights = state.named(buffers=True)
    for name, kinds in bad_weights(state).items():
        with quiet():
            if kinds != NEGATIVE and (tensor := floats(weights[name])) is not None:
                link = Link(v.BadWeight, "", None, kinds, anchor=Anchor(weight=name))
                taint.stain_whole(tensor, [Part(link)])


def weight_behind(finding: Finding) -> str | None:
    """The weight that a replay has traced the failure to."""
    weights = (each.name for each in finding.events if isinstance(each, v.BadWeight))
    return next(weights, None) if finding.culprit is None else None


def spoiled_after_backward(state: StepParts) -> Finding | None:
    """Under recording: backward gave finite gradients, and a later line made them bad."""
    recording.checks.flush()
    with quiet():
        bad = [
            BadTensor(each, None, gradient, kinds, taint.parts_of(gradient))
            for each in state.parameters
            if (gradient := floats(each.grad)) is not None and (kinds := kinds_in(gradient))
        ]
        if not any(each.parts for each in bad):
            return None
        finding = blame(BadValues(TorchGraph([]), "gradient", bad, node_stacks.capture())).finding
    assert isinstance(finding.symptom, v.Arrival)
    targets = _gradients_of(state, [each.owner for each in bad])
    return replace(
        finding, symptom=replace(finding.symptom, targets=targets, noticed_by="optimizer")
    )


def already_bad(
    state: StepParts, optimizers: Sequence[Any], name: str, step: int, updated: bool, stack: Stack
) -> Finding:
    """`updated`: this very step made an update before it failed."""
    weight, bad = state.named(buffers=True)[name], bad_weights(state)
    with quiet():
        tensor = floats(weight)
        assert tensor is not None
        mask = bad_mask(tensor)
        count, index = int(mask.sum()), first_index(mask)
    states = []
    for optimizer in optimizers:
        own = getattr(optimizer, "state", {}).get(weight, {})
        if keys := tuple(str(key) for key, value in own.items() if kinds_in(value)):
            states.append((type(optimizer).__name__, keys))
    symptom = WeightsWereBad(
        name=name,
        value=bad_number(bad[name]),
        step=step,
        updated=updated,
        count=count,
        size=tensor.numel(),
        index=index,
        others=tuple(each for each in bad if each != name),
        states=tuple(states),
    )
    return _stopped("forward-nonfinite", symptom, None, stack)


def unexplained(state: StepParts, alarm: Alarm | None, doubt: Doubt, stack: Stack) -> Finding:
    """All that the first run showed. With no alarm, it raised in a backward call."""
    if alarm is None:
        return _stopped("backward-error", BackwardRaised(), doubt, stack)
    if isinstance(alarm.silent, Spike):
        return _stopped("spike", alarm.silent.symptom, doubt, stack)
    if alarm.silent is not None:
        return alarm.silent
    if not (alarm.loss or alarm.gradients):
        return _stopped("backward-nonfinite", BadOnAnotherRank(), doubt, stack)
    arrival = v.Arrival(
        place="loss" if alarm.loss else "gradient",
        value=bad_number(alarm.loss or alarm.gradients[0][1]),
        site=Site(stack) if stack else None,
        targets=_gradients_of(state, [owner for owner, _ in alarm.gradients]),
    )
    kind: Kind = "forward-nonfinite" if alarm.loss else "backward-nonfinite"
    return _stopped(kind, arrival, doubt, stack)


def _stopped(kind: Kind, symptom: Symptom, doubt: Doubt | None, stack: Stack) -> Finding:
    return Finding(
        framework=FRAMEWORK, kind=kind, symptom=symptom, doubt=doubt, call=stack, stopped=True
    )


def _gradients_of(state: StepParts, owners: list[Any]) -> tuple[v.Target, ...]:
    names = {id(each): name for name, each in state.named().items()}
    return tuple(v.Target(names.get(id(each)), "attribute") for each in owners)
