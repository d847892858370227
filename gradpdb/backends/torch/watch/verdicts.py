"""What to say about a failed step, with or without a replay that showed the failure again."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from ....model import Failure, Kind, Site, Stack, Step, Stop, blamed_frame, user_frame
from .. import blame, storages, taint
from ..arrivals import Arrival
from ..passes import Pass
from ..taint import Geometry, Link, Part
from ..tensors import NEGATIVE, first_index, floats, quiet, word
from .check import Finding, kinds_in
from .moment import Moment

#: The op of a link that stands for a weight which was bad before the step.
_WEIGHT = "bad weight "
_CARRY_ON = "--keep-going"


def bad_weights(moment: Moment) -> dict[str, int]:
    kinds = {name: kinds_in(each) for name, each in moment.named(buffers=True).items()}
    return {name: found for name, found in kinds.items() if found}


def mark_bad_weights(moment: Moment) -> None:
    """Or recording would blame the first line to use one. A -inf may be a mask: leave those."""
    weights = moment.named(buffers=True)
    for name, kinds in bad_weights(moment).items():
        with quiet():
            if kinds != NEGATIVE and (tensor := floats(weights[name])) is not None:
                storage = tensor.untyped_storage()
                parts = [Part(Link("unknown", _WEIGHT + name, None, kinds))]
                taint.stain(
                    storages.record_of(storage), Geometry.of(tensor), storage.nbytes(), parts
                )


def weight_behind(failure: Failure) -> str | None:
    """The weight that a replay has traced the failure to."""
    ops = [step.op for step in failure.diagnosis.trail if step.op.startswith(_WEIGHT)]
    return ops[0].removeprefix(_WEIGHT) if ops and failure.culprit is None else None


def spoiled_after_backward(moment: Moment) -> Failure | None:
    """Under recording: backward gave finite gradients, and a later line made them bad."""
    with quiet():
        arrivals = [
            Arrival(each, gradient, kinds, taint.parts_of(gradient))
            for each in moment.parameters
            if (gradient := floats(each.grad)) is not None and (kinds := kinds_in(gradient))
        ]
        if not any(each.parts for each in arrivals):
            return None
        failure = blame.bad_gradients(Pass((), (), False, False, (), True), arrivals)
    names = _names(moment, [each.target for each in arrivals])
    *trail, last = failure.diagnosis.trail
    what = f"the {word(arrivals[0].kinds)} was in {names} when the gradients were to be used"
    summary = re.sub(r" \(backward call at [^)]*\)$", "", failure.diagnosis.summary)
    _change(
        failure,
        summary=f"{summary}, after the backward pass",
        trail=[*trail, Step(last.file, last.line, last.function, "optimizer.step", what)],
    )
    return failure


def already_bad(
    moment: Moment, optimizers: Sequence[Any], name: str, step: int, updated: bool, stack: Stack
) -> Failure:
    """`updated`: this very step made an update before it failed."""
    weights, bad = moment.named(buffers=True), bad_weights(moment)
    with quiet():
        tensor = floats(weights[name])
        assert tensor is not None
        mask = ~tensor.isfinite()
        count, index = int(mask.sum()), list(first_index(mask))
    sort = word(bad[name])
    when = f"after an update in step {step}" if updated else f"before step {step}"
    summary = f"the weights were already bad {when}: {name} holds {sort}"
    what = f"{name} has {count} of {tensor.numel()} elements not finite, the first at {index}"
    trail = [Stop("weights", what)]
    if others := [each for each in bad if each != name]:
        trail.append(Stop("weights", f"also not finite: {_listed(others)}"))
    for optimizer in optimizers:
        state = getattr(optimizer, "state", {}).get(weights[name], {})
        if keys := [str(key) for key, value in state.items() if kinds_in(value)]:
            what = f"the state of {type(optimizer).__name__} for it is bad too: {_listed(keys)}"
            trail.append(Stop("optimizer.step", what))
    hint = "check the checkpoint or the initialisation that the weights came from."
    if step > 1 or updated:
        last = step if updated else step - 1
        what = f"no bad gradient was seen up to step {last}, so an update or other code wrote it"
        trail.append(Stop("weights", what))
        hint = (
            "check the learning rate, the optimizer's eps in half precision, and code that writes "
            "to the weights. gradpdb.record() around these steps names the line."
        )
    return _built("forward-nonfinite", summary, trail, hint, stack)


def did_not_return(moment: Moment, finding: Finding | None, why: str, stack: Stack) -> Failure:
    """All that the first run showed. With no finding, it raised in a backward call."""
    kind: Kind = "backward-nonfinite"
    trail = []
    if finding is None:
        kind, headline = "backward-error", "a backward call raised"
    elif finding.loss:
        kind, headline = "forward-nonfinite", f"the loss is {word(finding.loss)}"
    elif finding.gradients:
        headline = f"a gradient became {word(finding.gradients[0][1])}"
    else:
        headline = "a loss or a gradient is not finite on another rank"
    if finding is not None and finding.gradients:
        names = _names(moment, [owner for owner, _ in finding.gradients])
        what = f"{word(finding.gradients[0][1])} was found in {names}"
        trail.append(Stop("backward", what, Site(stack) if stack else None))
    return _built(kind, f"{headline}, but {why}; the line is not known", trail, None, stack)


def in_step(failure: Failure, step: int, remarks: Sequence[str], advice: str | None) -> None:
    """Put the step's number first. `advice` replaces that of recording on how to carry on."""
    diagnosis = failure.diagnosis
    kept = [each for each in diagnosis.remarks if advice is None or _CARRY_ON not in each]
    if advice and len(kept) < len(diagnosis.remarks):
        remarks = [*remarks, advice]
    summary = diagnosis.summary
    if f"step {step}" not in summary:
        summary = f"in step {step}, {summary}"
    _change(failure, summary=summary, remarks=[*kept, *remarks])


def remark(failure: Failure, sentence: str) -> None:
    _change(failure, remarks=[*failure.diagnosis.remarks, sentence])


def _built(kind: Kind, summary: str, trail: list[Stop], hint: str | None, stack: Stack) -> Failure:
    if frame := user_frame(stack) or blamed_frame(stack):
        summary += f" (stopped at {frame.where})"
    failure = Failure.build("torch", kind, summary, trail=trail, hint=hint)
    failure.call = stack
    return failure


def _change(failure: Failure, **fields: Any) -> None:
    failure.diagnosis = dataclasses.replace(failure.diagnosis, **fields)


def _names(moment: Moment, owners: list[Any]) -> str:
    names = {id(each): f"{name}.grad" for name, each in moment.named().items()}
    return _listed([names.get(id(each), "the gradient of an input") for each in owners])


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
