"""A gradient spike: find the first line whose value or derivative grew far more than its operands.

The largest gradient is followed back to the loss, to the node at which it grew for good. If that
node's operands had grown, they are followed back through the forward pass in turn.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from .... import frames
from ....model import Finding, Site
from ....model.findings import training as t
from ..backward.graph import TorchGraph
from ..compat import autodiff
from ..record import node_stacks
from ..record.sightings import Sighting
from ..record.sizes import FAR, GIVEN, LOADED, Standout, standout_in
from .growth import Gradients, Op, Usual, Values
from .places import at_node, finding_in, spoken
from .zeroed import Shares

#: One growth accounts for a greater one if it does so at this power, or at a lower one.
_HIGHEST_POWER = 4
WEIGHT = "weight"


class Evidence(NamedTuple):
    """What was measured of the step, and of earlier ones."""

    graph: TorchGraph
    shares: Shares
    gradients: Gradients
    values: Values
    usual: Usual


class _Edge(NamedTuple):
    """A gradient that a node gave, on the way to the leaf."""

    node: Any
    slot: int
    norm: float
    #: Over its usual norm; None for a node that earlier steps did not have.
    growth: float | None


def finding_of(evidence: Evidence, leaf: Any) -> Finding:
    """`leaf` is the node of the largest gradient. The caller fills the symptom in."""
    graph = evidence.graph
    found = finding_in(graph, "spike", t.Spiked(parameter=graph.node(leaf).leaf), order=1)
    path = _path(evidence, leaf)
    growths = [each.growth for each in path if each.growth is not None]
    if not growths:  # no earlier step was measured, or none had these lines
        return replace(found, doubt=t.NoneStandsOut("unmeasured"))
    edge, jump = _steepest(path)
    token = None if edge is None else node_stacks.token_of(edge.node)
    if edge is None or token is None or jump < max(FAR, growths[-1] ** (1 / _HIGHEST_POWER)):
        return replace(found, doubt=t.NoneStandsOut("spread"))
    if token.region is not None:
        return replace(found, doubt=t.NoneStandsOut("compiled"))
    if "Checkpoint" in edge.node.name():
        return replace(found, doubt=t.NoneStandsOut("unmeasured"))
    # A node of a derivative's formula has no op of its own.
    written = node_stacks.token_of(node_stacks.written_node(edge.node)) or token
    ops = evidence.values.behind(written.serial)
    ops = ops if isinstance(edge.node, autodiff.PythonNode) else ops[:1]
    steep = _steep(evidence, edge, jump, leaf, ops)
    least = max(FAR, jump ** (1 / _HIGHEST_POWER))
    grown = next(filter(None, (_grown_before(evidence, op, least) for op in ops)), None)
    if isinstance(grown, t.NoneStandsOut):
        return replace(found, events=(steep,), doubt=grown)
    if grown is not None and not grown.rows:
        grown.rows, grown.samples = steep.rows, steep.samples
        grown.rows = grown.rows if grown.index else ()
    culprit = grown or steep
    return replace(
        found,
        events=(steep,) if grown is None else (grown, steep),
        culprit=culprit,
        node=graph.node(edge.node),
        facts=frozenset({f"grew-{culprit.what}"}),
    )


def _path(evidence: Evidence, leaf: Any) -> list[_Edge]:
    """From the loss to the leaf, along the largest share of each gradient."""
    gradients = evidence.gradients
    largest: dict[Any, tuple[float, Any, int]] = {}
    # Users come before the nodes that they use. One that was not measured hands its gradient on.
    for node in sorted(evidence.shares, key=_newest_first):
        sizes = [
            (_or(gradients.norm(user, slot), largest.get(user, (1.0,))[0]), user, slot)
            for user, slot in evidence.shares[node]
        ]
        if sizes:
            largest[node] = max(sizes, key=lambda each: each[0])
    path, node = [], leaf
    while node in largest:
        norm, node, slot = largest[node]
        if (place := gradients.places.get(node)) is not None and norm:
            usual = evidence.usual.typical(place, slot)
            path.append(_Edge(node, slot, norm, norm / usual if usual else None))
    return path[::-1]


def _newest_first(node: Any) -> float:
    is_leaf = type(node) is autodiff.AccumulateGrad
    return math.inf if is_leaf else -autodiff.sequence_number(node)


def _or(value: float | None, otherwise: float) -> float:
    return otherwise if value is None else value


def _steepest(path: list[_Edge]) -> tuple[_Edge | None, float]:
    """Only growth that lasts counts: that of `log` is often undone by the `sigmoid` before it."""
    best: tuple[_Edge | None, float] = None, 0.0
    lasting, least = [], math.inf
    for edge in reversed(path):
        least = min(least, _or(edge.growth, math.inf))
        lasting.append(least)
    before, incoming = 1.0, 1.0
    new: list[tuple[float, _Edge]] = []
    for edge, growth in zip(path, reversed(lasting), strict=True):
        if edge.growth is None:
            new.append((edge.norm / incoming, edge))
        else:
            jump = growth / max(before, 1.0)
            gain, steepest = max(new, key=lambda pair: pair[0], default=(0.0, edge))
            if jump > best[1]:
                best = (steepest, min(gain, jump)) if gain >= max(FAR, jump**0.5) else (edge, jump)
            before, new = growth, []
        incoming = edge.norm
    if new and best[1] < FAR:
        gain, steepest = max(new, key=lambda pair: pair[0])
        return (steepest, gain) if gain >= FAR**2 else best
    return best


def _steep(evidence: Evidence, edge: _Edge, jump: float, leaf: Any, ops: list[Op]) -> t.Grew:
    at = at_node(evidence.graph, edge.node)
    event = t.Grew(**at, what="derivative", factor=jump, is_new=edge.growth is None)
    if (steep := evidence.gradients.steep.get((edge.node, edge.slot))) is not None:
        is_of_weight = steep.standout.shape.numel() == leaf.variable.numel()
        _locate(event, steep.standout, None if is_of_weight or not ops else ops[0])
        event.operands = steep.operands
    return event


def _grown_before(evidence: Evidence, start: Op, least: float) -> t.Grew | t.NoneStandsOut | None:
    """The earliest op behind this one whose result leapt. None if no operand had grown."""
    usual = evidence.usual
    op, found = start, None
    expected = None if op.place is None else usual.most(op.place, "result")
    while op.place is not None:
        growths = [
            (each.peak / size, size, each)
            for part, each in enumerate(op.operands)
            if each and each.peak and (size := _or_new(usual.most(op.place, part), expected))
        ]
        growth, size, operand = max(growths, key=lambda each: each[0], default=(1.0, 0.0, None))
        own = op.peak / expected if op.peak and expected else 0.0
        if op is not start and own >= FAR * max(growth, 1.0):
            found = _value(evidence, op, op, "value", own)
        if operand is None or growth < (least if op is start else FAR):
            # Over several ops that each add a little, the growth has no one line.
            return found or (None if op is start else _spread_or(evidence, op, own, growth))
        user, op, expected = op, _maker(operand), size
        if op.sized.entry.op == GIVEN:
            return _value(evidence, user, op, "given", growth)
        if op.sized.entry.op == WEIGHT:
            return t.NoneStandsOut("weights", evidence.graph.name_of(op.sized.entry.value))
    return found


def _spread_or(evidence: Evidence, op: Op, own: float, growth: float) -> t.Grew | t.NoneStandsOut:
    if own >= 3 * max(growth, 1.0):
        return _value(evidence, op, op, "value", own)
    return t.NoneStandsOut("spread")


def _or_new(size: float | None, expected: float | None) -> float | None:
    """An op that is new has no usual operands: hold them to what its user usually gets."""
    return expected if size is None else size


def _maker(op: Op) -> Op:
    """Through views."""
    while op.place is None and op.sized.entry.op != GIVEN:
        if (inner := max(filter(None, op.operands), key=_peak, default=None)) is None:
            break
        op = inner
    return op


def _peak(op: Op) -> float:
    return op.peak or 0.0


def _value(evidence: Evidence, at: Op, grown: Op, what: Any, factor: float) -> t.Grew:
    entry, snapshot = at.sized.entry, at.sized.snapshot
    assert at.place is not None and snapshot is not None
    site = Site(frames.thaw(snapshot), module=evidence.graph.module_at(snapshot))
    if (
        node := evidence.graph.made_among(range(entry.serial, entry.serial + 1), snapshot)
    ) is not None:
        site.node = evidence.graph.node(node)
    is_new = what == "value" and evidence.usual.most(at.place, "result") is None
    event = t.Grew(
        op=spoken(entry.op, snapshot), site=site, what=what, factor=factor, is_new=is_new
    )
    result = grown.sized.result
    if isinstance(result, Sighting):
        result = None if (tensor := result.tensor()) is None else standout_in(tensor)
    if result is not None:
        _locate(event, result, grown)
    return event


def _locate(event: t.Grew, standout: Standout, op: Op | None) -> None:
    event.index, event.value, event.rows = standout.at, standout.value, standout.rows
    indices = () if op is None else _batch_behind(op)
    # Rows are samples only if no other axis could be the batch's.
    if (
        standout.rows
        and standout.shape[0] == len(indices)
        and len(indices) not in standout.shape[1:]
    ):
        event.samples = tuple(sorted(indices[row] for row in standout.rows))


def _batch_behind(start: Op) -> tuple[int, ...]:
    """The dataset indices of the one batch that an op's operands were computed from."""
    waiting, seen, batches = [start], {id(start)}, []
    for op in waiting:
        if op.sized.entry.op == LOADED:
            batches.append(op.sized.entry.value)
        waiting += [each for each in op.operands if each and id(each) not in seen]
        seen.update(map(id, op.operands))
    return batches[0] if len(batches) == 1 else ()  # type: ignore[return-value]
