"""A custom backward disagrees with its forward: blame the line that applied the function."""

import dis
import inspect
from typing import Any

import torch

from .... import frames
from ....model import Finding, Site
from ....model.findings import training as t
from ..backward.graph import TorchGraph
from ..compat.custom_functions import takes_context
from ..detect.wrong_gradient import Mistake
from .places import finding_in


def finding_of(
    graph: TorchGraph, node: Any, function: Any, mistake: Mistake, call: int | None
) -> Finding:
    """`function` is the class, and `call` counts its calls from that line."""
    site, name = graph.site(node), function.__name__
    symptom = t.Disagreed(
        function=name,
        input=_input_name(function, mistake.position),
        how=mistake.how,
        amount=mistake.amount,
        other_input=_input_name(function, mistake.other_position or 0),
        call=call,
    )
    applied = t.Applied(op=name, site=site)
    returned = t.Returned(
        op=name,
        site=_end_of_backward(function, site),
        claimed=mistake.claimed,
        measured=mistake.measured,
    )
    return finding_in(
        graph,
        "wrong-gradient",
        symptom,
        node,
        events=(applied, returned),
        culprit=applied,
        facts=frozenset({f"wrong-{mistake.how}"}),
        order=1,
    )


def _input_name(function: Any, position: int) -> str:
    parameters = list(inspect.signature(function.forward).parameters.values())
    if takes_context(function):
        parameters = parameters[1:]
    named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return named[position] if position < len(named) else f"argument {position}"


def _end_of_backward(function: Any, applied: Site) -> Site | None:
    """A frame at its last `return`, on top of the stack that applied it. It has no variables."""
    is_named_vjp = function.backward is torch.autograd.Function.backward
    backward = inspect.unwrap(function.vjp if is_named_vjp else function.backward)
    if not inspect.isfunction(backward):
        return None
    returns = (each for each in dis.get_instructions(backward) if each.opname.startswith("RETURN"))
    last = max((each.offset for each in returns), default=0)
    frame = frames.info_of(backward.__code__, backward.__globals__).frame(last)
    return Site((*applied.stack, frame), applied.node)
