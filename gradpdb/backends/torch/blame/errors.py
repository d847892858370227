"""An exception in a backward function or a hook, and the user's own predicate."""

from typing import Any

from .... import frames
from ....model import Finding, Site, blamed_frame
from ....model.findings import graphs as g
from ....model.findings.finding import Event
from ..backward.graph import TorchGraph
from ..compat import autodiff, messages
from ..detect.symptoms import NodeRaised, PredicateFired
from ..record import node_stacks
from .places import at_node, finding_in


def of_exception(symptom: NodeRaised) -> Finding:
    graph, node, error = symptom.graph, symptom.node, symptom.error
    error_type, message = type(error).__name__, messages.text_of(error)
    raised = g.Raised(**at_node(graph, node), error_type=error_type, message=message)
    stack = frames.stack_of_traceback(error.__traceback__)
    if (frame := blamed_frame(stack)) is not None:
        raised.op = raised.function = frame.function
        raised.site = Site(frames.thaw(graph.call) + stack)
    observed = {
        "higher-order": node_stacks.written_node(node) is not node,
        "no-derivative": messages.NO_DERIVATIVE in message,
        "once-differentiable": messages.ONCE_DIFFERENTIABLE in message,
    }
    making = _making(graph, node)
    return finding_in(
        graph,
        "backward-error",
        g.BackwardRaised(error_type=error_type, node_label=graph.node(node).label),
        node,
        events=(*making, raised),
        culprit=making[0],
        facts=frozenset(fact for fact, holds in observed.items() if holds),
        raised=stack if frame else (),
        order=graph.failed_order(node),
    )


def of_predicate(symptom: PredicateFired) -> Finding:
    graph, node = symptom.graph, symptom.node
    making, fired = _making(graph, node), g.CheckFired(node_label=graph.node(node).label)
    events = (*making, g.Checked(**at_node(graph, node)))
    order = graph.failed_order(node)
    return finding_in(graph, "filter", fired, node, events=events, culprit=making[0], order=order)


def _making(graph: TorchGraph, node: Any) -> list[Event]:
    if type(node) is autodiff.AccumulateGrad and (users := graph.users(node)):
        # A leaf's own node may date from the first step; its use in this graph says more.
        first = min(users, key=lambda user: getattr(node_stacks.token_of(user), "serial", 0))
        return [g.UsedLeaf(**at_node(graph, first), leaf=graph.node(node).leaf)]
    written = node_stacks.written_node(node)
    events: list[Event] = [g.MadeNode(**at_node(graph, written), node_name=written.name())]
    if written is not node:
        site, name = Site(graph.stack(graph.node(node)), graph.node(node)), node.name()
        events.append(g.MadeNode(op=name, site=site, node_name=name, by_derivative=True))
    return events
