"""A backward pass reached nodes that an earlier one had freed."""

from functools import partial
from typing import Any

from .... import frames, source
from ....frames import Snapshot
from ....model import Finding
from ....model.findings import graphs as g
from ....model.findings.doubts import Gap, MissingEvidence
from ..backward.graph import TorchGraph
from ..backward.names import members_of
from ..compat import autodiff
from ..compat.saved import SavedValues
from ..detect.symptoms import GraphFreed
from ..record import node_stacks
from ..record.holding import HeldTensor
from ..record.recording import recording
from ..record.tokens import Freeing
from .places import at_call, at_node, finding_in


def finding_of(symptom: GraphFreed) -> Finding:
    graph, failed = symptom.graph, symptom.node
    finding = partial(finding_in, graph, "freed-graph", g.AlreadyFreed(), failed)
    saved, token = g.Saved(**at_node(graph, failed)), node_stacks.token_of(failed)
    mark = token.freed if token is not None else None
    if token is None and not recording.history.calls and any(map(_serial, graph.everything())):
        # It was made and freed before recording began, as in a replayed step.
        mark = Freeing(None, 0)
    if mark is None:
        return finding(events=(saved,), doubt=MissingEvidence(Gap.FREEING_NOT_SEEN))
    call, last = mark
    by_grad = any(each.info.code is autodiff.GRAD_CODE for each in call or ())
    freed = g.Freed(**at_call(call), function="grad" if by_grad else "backward")
    uses = [
        (_serial(user), -_serial(node), user, node)
        for node in _old_graph(graph, failed, mark)
        for user in graph.users(node)
        if _serial(user) > last
    ]
    if not uses:
        return finding(events=(saved, freed, g.NeededAgain(**at_call(graph.call))), culprit=freed)
    *_, user, node = min(uses, key=lambda use: use[:2])
    variable = _carrier(node_stacks.own_snapshot(user), node)
    if variable is None and (made_at := node_stacks.own_snapshot(node)) is not None:
        variable = source.assigned_name(made_at.place())
    made = g.MadeCarrier(**at_node(graph, node), variable=variable)
    reused = g.Reused(**at_node(graph, user), variable=variable, freed=freed)
    fact = "carried-state" if _is_remade(graph, node, last) else "reused"
    return finding(events=(made, freed, reused), culprit=reused, facts=frozenset({fact}))


def _serial(node: Any) -> int:
    token = node_stacks.token_of(node)
    return 0 if token is None else token.serial


def _old_graph(graph: TorchGraph, failed: Any, mark: Freeing) -> list[Any]:
    """The nodes from before that call which lead to one that it really freed.

    An old node that saved nothing, such as a sum of weights, can be used for ever.
    """

    def is_broken(node: Any) -> bool:
        token = node_stacks.token_of(node)
        return token is not None and token.freed is mark and SavedValues(node).is_freed()

    old = [failed, *(node for node in graph.everything() if node is not failed and is_broken(node))]
    seen = set(old)
    for node in old:
        for user in graph.users(node):
            if user not in seen and _serial(user) <= mark.serial:
                seen.add(user)
                old.append(user)
    return old


def _is_remade(graph: TorchGraph, node: Any, last: int) -> bool:
    """Whether the line that made the old tensor has made a new one from it: a running state."""
    snapshot = node_stacks.own_snapshot(node)
    origin = snapshot and snapshot.origin()
    later, seen = [node], {node}
    for each in later:
        fresh = [user for user in graph.users(each) if user not in seen]
        seen.update(fresh)
        later += fresh
    snapshots = (node_stacks.own_snapshot(each) for each in later if _serial(each) > last)
    return any(each is not None and each.origin() == origin for each in snapshots)


def _carrier(snapshot: Snapshot | None, node: Any) -> str | None:
    """The variable that held the old node's result, innermost frame first."""
    for frame in reversed(frames.thaw(snapshot)):
        direct = list(frame.locals.items())
        inside = [pair for name, value in direct for pair in members_of(name, value)]
        deeper = [pair for name, value in inside for pair in members_of(name, value)]
        for name, value in (*direct, *inside, *deeper):
            if autodiff.made_by(value, node):
                return name
    # The variable has been rebound since, and its tensor is gone; the tape still has its id.
    entry = next(
        (each for each in list(recording.history.tape) if each.serial >= _serial(node)), None
    )
    if entry is None or entry.serial - _serial(node) > len(entry.inputs):
        return None
    for each in snapshot or ():
        for name, held in zip(each.names, each.values, strict=False):
            items = (item for item in frames.held_items(held) if type(item) is HeldTensor)
            if any(item.attached and item.identity in entry.outputs for item in items):
                return name
    return None
