"""The words for a graph that was overwritten, freed or cut, and for a node that raised."""

from ..model.findings import graphs as g
from ..model.findings.finding import Event, Finding, Symptom
from .words import derivative_words, exception, number, op_at, where

_CUTS: dict[g.HowCut, str] = {
    "rewrap": "the tensor made at {where} copied plain numbers out of tensors of the graph",
    "parameter": "{where} put a tensor of the graph into a parameter, which is always a leaf",
    "item": "{where} took a plain Python number out of a tensor of the graph",
    "gradient": "the {op} call at {where} gave gradients with no graph (create_graph is off)",
    "checkpoint": "the reentrant checkpoint at {where} had no input that requires grad",
    "detach": "{where} detached a tensor from the graph",
    "integer": "{op} at {where} gave an integer or boolean result, which has no gradient",
    "no-grad": "{op} at {where} ran with gradients off (no_grad, inference_mode, set_grad_enabled)",
}


def headline(symptom: Symptom) -> str | None:
    """The symptom alone. None for one of another family."""
    match symptom:
        case g.Modified():
            return f"a tensor that {symptom.node_name} saved was modified in place"
        case g.AlreadyFreed():
            return "backward ran through a graph that was already freed"
        case g.Disconnected(which="output"):
            return "the value that backward was called on does not require grad"
        case g.Disconnected(which="input"):
            return "an input of grad does not require grad"
        case g.Disconnected():
            return f"the output's graph does not reach {symptom.name or 'an input'}"
        case g.BackwardRaised(error_type=None):
            return "a backward call raised"
        case g.BackwardRaised():
            return f"the backward pass raised {symptom.error_type} in {symptom.node_label}"
        case g.CheckFired():
            return f"your check fired at {symptom.node_label}"
    return None


def summary(finding: Finding) -> str | None:
    """The symptom with its cause."""
    match culprit := finding.culprit:
        case g.Overwrote(saved=saved):
            return f"{culprit.op} overwrote {_saved(saved)} that {saved.op} had saved for backward"
        case g.Freed():
            return f"{_call(culprit)} freed a graph that was needed again"
        case g.Reused():
            carrier = _variable(culprit.variable)
            return f"{carrier} carried over a graph that {_call(culprit.freed)} had freed"
        case g.Cut():
            return f"{headline(finding.symptom)}: the graph was cut by {culprit.op}"
    return headline(finding.symptom)


def sentence(event: Event, finding: Finding) -> str | None:
    """None for an event of another family."""
    op, place = op_at(event), where(event.site)
    match event:
        case g.Saved():
            return f"{op} saved {_saved(event)} for its backward"
        case g.Overwrote():
            return f"{op} then wrote to it in place"
        case g.WrongVersion(node_name=node):
            return f"{node} needed version {event.expected} and found version {event.found}"
        case g.Freed():
            return f"{_call(event)} freed that graph"
        case g.NeededAgain():
            return f"the backward call at {place} needed them again"
        case g.MadeCarrier():
            return f"{op} made {_variable(event.variable)}"
        case g.Reused():
            return f"{op} used {_variable(event.variable)} again, after its graph was freed"
        case g.Cut():
            return _CUTS[event.how].format(op=event.op, where=place)
        case g.CameBack():
            return f"its value came back as a new tensor at {place}"
        case g.Refused():
            return f"{'so ' * bool(finding.culprit)}at {place}, {headline(finding.symptom)}"
        case g.MadeNode(by_derivative=True):
            return f"differentiating it with create_graph=True made {event.node_name}"
        case g.MadeNode():
            return f"{op} made {event.node_name}"
        case g.UsedLeaf():
            return f"{op} used {event.leaf}"
        case g.Raised():
            derivative = f"the {derivative_words(finding.order or 1)} of {op}"
            who = f"{event.function} at {place}" if event.function else derivative
            return f"{who} raised {exception(event.error_type, event.message)}"
        case g.Checked():
            return f"your check returned true for the gradients of {op}"
        case g.WrongShape():
            what = f"a gradient of {event.gradient} for an operand of {event.operand}"
            return f"the derivative of {op} gave {what}"
        case g.Drifted():
            change = "shrank" if event.last < event.first else "grew"
            sizes = f"from {number(event.first)} at {place} to {number(event.last)}"
            return f"over {event.nodes} nodes, the gradient {change} {sizes}"
    return None


def _saved(event: g.Saved) -> str:
    return event.name or (f"a tensor ({event.layout})" if event.layout else "tensors")


def _call(event: g.Freed) -> str:
    return f"the {event.function} call at {where(event.site)}"


def _variable(name: str | None) -> str:
    return f"`{name}`" if name else "a tensor"
