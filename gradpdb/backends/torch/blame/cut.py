"""The graph does not reach from the loss to what it should: find where it was cut."""

from typing import NamedTuple

import torch
from torch import Tensor

from .... import frames
from ....frames import Snapshot
from ....model import Finding
from ....model.findings import graphs as g
from ....model.findings.doubts import Gap, Line, MissingEvidence
from ....model.findings.finding import Event
from ....model.findings.remarks import AlsoCut
from ..backward.names import members_of
from ..detect.symptoms import Unjoined
from ..record.recording import recording
from .places import at_call, called_at, finding_in, site_of, spoken
from .value_flow import TapeOp, ValueFlow

#: Least deliberate first: people write `detach` and `no_grad` on purpose all the time.
_SUSPICION = {
    "rewrap": 0,
    "parameter": 0,
    "item": 0,
    "checkpoint": 0,
    "detach": 1,
    "no-grad": 1,
    "integer": 2,
    "gradient": 3,
}
_MOST_RIVALS = 3


class Candidate(NamedTuple):
    """A cut on the way to the output."""

    #: Of several cuts, the least of these is the likeliest.
    rank: tuple[int, ...]
    #: The one to show, and the one that it stands for: a block without grad has many.
    step: TapeOp
    last: TapeOp


def finding_of(symptom: Unjoined) -> Finding:
    graph, which = symptom.graph, symptom.which
    disconnected, cuts = g.Disconnected(which=which), []
    if which == "unused":
        disconnected.name = graph.name_of(symptom.inputs[0]) if symptom.inputs else None
        cuts = _cuts(symptom.outputs, symptom.inputs, only=True)
    elif which == "output":
        cuts = _cuts(symptom.outputs, symptom.inputs or _trained(graph.call), only=False)
    refused = g.Refused(**at_call(graph.call))
    if not cuts:
        doubt = MissingEvidence(Gap.CUT_NOT_SEEN)
        return finding_in(graph, "disconnected", disconnected, events=(refused,), doubt=doubt)
    step = cuts[0].step
    assert step.how is not None
    events: list[Event] = [g.Cut(op=op_of_cut(step), site=site_of(step.snapshot), how=step.how)]
    if (entry := return_of(step)) is not None:
        events.append(g.CameBack(op="tensor", site=site_of(entry.snapshot)))
    rivals = [each.step for each in cuts if each.rank[:2] == cuts[0].rank[:2]]
    others = tuple(dict.fromkeys(map(_line_of, rivals)))[1 : 1 + _MOST_RIVALS]
    return finding_in(
        graph,
        "disconnected",
        disconnected,
        events=(*events, refused),
        culprit=events[0],
        facts=facts_of(step),
        remarks=(AlsoCut(others),) if others else (),
    )


def op_of_cut(step: TapeOp) -> str:
    op = {"item": "item", "rewrap": "tensor"}.get(step.how or "", step.op)
    if step.how == "no-grad":  # the first op of a call is often only its set-up
        op = called_at(step.snapshot) or op
    return spoken(op, step.snapshot)


def return_of(step: TapeOp) -> TapeOp | None:
    """Where the value came back into torch, if that is another line."""
    entry = step.came_back
    return entry if entry is not None and _line_of(entry) != _line_of(step) else None


def facts_of(step: TapeOp) -> frozenset[str]:
    return frozenset({"sample"} if _is_sampling(step) else ())


def _line_of(step: TapeOp) -> Line:
    return None if step.snapshot is None else step.snapshot.origin()


def _cuts(ends: list[Tensor], wanted: list[Tensor], only: bool) -> list[Candidate]:
    flow = ValueFlow(list(recording.history.tape))
    return ranked(flow, flow.cuts_behind(ends), flow.fed_by(wanted), only)


def ranked(
    flow: ValueFlow, cuts: list[tuple[TapeOp, int]], fed: set[TapeOp], only: bool
) -> list[Candidate]:
    """The likeliest first. With `only`, just those among the steps that the wanted tensors fed."""
    found = [
        Candidate(
            (step not in fed, side, _SUSPICION[step.how], order),
            flow.first_of_block(step, fed if only else None),
            step,
        )
        for order, (step, side) in enumerate(cuts[:256])
        if step.how is not None and (step in fed or not only)
    ]
    return sorted(found, key=lambda candidate: candidate.rank)


def _trained(call: Snapshot | None) -> list[Tensor]:
    """The weights of the optimizers that the caller can see."""
    variables = [pair for frame in frames.thaw(call) for pair in frame.locals.items()]
    values = [value for pair in variables for _, value in (pair, *members_of(*pair))]
    optimizers = [value for value in values if issubclass(type(value), torch.optim.Optimizer)]
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def _is_sampling(step: TapeOp) -> bool:
    codes = (each.info.code for each in step.snapshot or ())
    return any(code.co_name == "sample" and "distributions" in code.co_filename for code in codes)
