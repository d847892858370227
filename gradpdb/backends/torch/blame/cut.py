"""The graph does not reach from the loss to what it should: find where it was cut."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import frames, source
from ....model import Clue, Failure, Stop
from .. import history
from ..names import members_of
from ..passes import Pass
from .common import call_stop, failure, site_of, spoken, where
from .dataflow import Dataflow, Step

#: Least deliberate first: people write `detach` and `no_grad` on purpose all the time.
_SUSPICION = {
    "rewrap": 0,
    "parameter": 0,
    "item": 0,
    "detach": 1,
    "no-grad": 1,
    "integer": 2,
    "gradient": 3,
}
_SENTENCES = {
    "rewrap": "the tensor made at {where} copied plain numbers out of tensors of the graph",
    "parameter": "{where} put a tensor of the graph into a parameter, which is always a leaf",
    "item": "{where} took a plain Python number out of a tensor of the graph",
    "gradient": "the {op} call at {where} gave gradients with no graph (create_graph is off)",
    "detach": "{where} detached a tensor from the graph",
    "integer": "{op} at {where} gave an integer or boolean result, which has no gradient",
    "no-grad": "{op} at {where} ran with gradients off (no_grad, inference_mode, set_grad_enabled)",
}


class _Candidate(NamedTuple):
    #: Of several cuts, the least of these is the likeliest.
    rank: tuple[Any, ...]
    step: Step


def unattached(run: Pass, message: str) -> Failure:
    """The loss, or an input of `grad`, "does not require grad"."""
    about_input = "differentiated Tensors" in message
    tensors = [
        each for each in (run.inputs if about_input else run.roots) if isinstance(each, Tensor)
    ]
    loose = [each for each in tensors if not each.requires_grad][:1]
    thing = "an input of grad" if about_input else "the value that backward was called on"
    flow = Dataflow(history.entries())
    cuts = [] if about_input else _cuts(flow, loose, _trained(run), only=False)
    unknown = "no cut was seen: perhaps nothing that it is computed from has requires_grad=True"
    if about_input:
        unknown = "call requires_grad_() on it before computing with it"
    return _tell(run, f"{thing} does not require grad", cuts, unknown)


def unused(run: Pass, message: str) -> Failure:
    """An input of `grad` "appears to not have been used in the graph"."""
    reached = set(run.nodes)
    missing = [
        each for each in run.inputs if (edge := run.edge_of(each)) is None or edge[0] not in reached
    ]
    index = re.search(r"at index (\d+)", message)
    missing = [run.inputs[int(index[1])]] if index else missing[:1]
    missing = [each for each in missing if isinstance(each, Tensor)]
    name = run.graph().name_of(missing[0]) if missing else "an input"
    flow = Dataflow(history.entries())
    roots = [each for each in run.roots if isinstance(each, Tensor)]
    cuts = _cuts(flow, roots, missing, only=True)
    unknown = "no cut was seen: the output may never have been computed from that tensor"
    return _tell(run, f"the output's graph does not reach {name}", cuts, unknown)


def _cuts(flow: Dataflow, ends: list[Tensor], wanted: list[Tensor], only: bool) -> list[_Candidate]:
    """The cuts on the way to `ends`, likeliest first. With `only`, just those behind `wanted`."""
    cuts = flow.cuts_behind(ends)
    fed = flow.fed_by(wanted)
    found = [
        _Candidate(
            (step not in fed, side, _SUSPICION[step.how], order),
            flow.first_of_block(step, fed if only else None),
        )
        for order, (step, side) in enumerate(cuts[:256])
        if step.how is not None and (step in fed or not only)
    ]
    return sorted(found, key=lambda candidate: candidate.rank)


def _trained(run: Pass) -> list[Tensor]:
    """What the caller wants gradients for: the inputs given, or the weights of its optimizers."""
    if run.inputs:
        return [each for each in run.inputs if isinstance(each, Tensor)]
    variables = [pair for frame in frames.thaw(run.call) for pair in frame.locals.items()]
    values = [value for pair in variables for _, value in (pair, *members_of(*pair))]
    optimizers = [value for value in values if issubclass(type(value), torch.optim.Optimizer)]
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def _is_sampling(step: Step) -> bool:
    codes = (each.info.code for each in step.snapshot or ())
    return any(code.co_name == "sample" and "distributions" in code.co_filename for code in codes)


def _tell(run: Pass, headline: str, cuts: list[_Candidate], unknown: str) -> Failure:
    end = call_stop(run, f"so at {where(run.call)}, {headline}")
    if not cuts:
        end = call_stop(run, f"at {where(run.call)}, {headline}")
        return failure(run, "disconnected", f"{headline}; {unknown}", [end], None)
    step = cuts[0].step
    assert step.how is not None
    place = where(step.snapshot)
    op = "item" if step.how == "item" else "tensor" if step.how == "rewrap" else step.op
    if step.how == "no-grad":  # the first op of a call is often only its set-up
        op = source.called_name(step.snapshot and step.snapshot.place()) or op
    op = spoken(op, step.snapshot)
    culprit = Stop(op, _SENTENCES[step.how].format(op=op, where=place), site_of(step.snapshot))
    trail = [culprit]
    if (entry := step.came_back) is not None and where(entry.snapshot) != place:
        what = f"its value came back as a new tensor at {where(entry.snapshot)}"
        trail.append(Stop("tensor", what, site_of(entry.snapshot)))
    rivals = [each.step for each in cuts if each.rank[:2] == cuts[0].rank[:2]]
    others = list(dict.fromkeys(where(each.snapshot) for each in rivals))[1:4]
    remarks = [f"The graph is also cut at {', '.join(others)}."] if others else []
    clue = Clue(op, facts=frozenset({step.how} | ({"sample"} if _is_sampling(step) else set())))
    summary = f"{headline}: the graph was cut by {op}"
    return failure(run, "disconnected", summary, [*trail, end], culprit, clue, remarks=remarks)
