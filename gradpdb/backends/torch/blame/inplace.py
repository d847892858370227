"""A tensor was written to between being saved and being needed."""

from typing import Any

from torch import Tensor

from .... import source
from ....model import Finding, brief
from ....model.findings import graphs as g
from ....model.findings.doubts import Gap, MissingEvidence
from ..backward.graph import TorchGraph
from ..compat import autodiff, memory
from ..detect.symptoms import VersionMismatch
from ..forward import optimizers
from ..record import node_stacks, ops
from ..record.history import Write
from ..record.recording import recording
from .places import at_node, finding_in, site_of, spoken


def finding_of(symptom: VersionMismatch) -> Finding:
    graph, node = symptom.graph, symptom.node
    modified = g.Modified(node_name=node.name())
    token, found = node_stacks.token_of(node), []
    if symptom.versions and token is not None:
        now, expected = symptom.versions
        found = [
            (write, tensor)
            for tensor in _suspects(node, now)
            if (write := _first_write(tensor, expected, token.serial)) is not None
        ]
    if not found:
        saved, doubt = g.Saved(**at_node(graph, node)), MissingEvidence(Gap.WRITE_NOT_SEEN)
        return finding_in(graph, "inplace", modified, node, events=(saved,), doubt=doubt)
    write, tensor = min(found, key=lambda pair: pair[0].serial)
    base = memory.base_of(tensor)
    is_weight = base.is_leaf and base.requires_grad
    # The name first: it is best taken from the backward call, and the first one found is kept.
    name = graph.name_of(base) if is_weight else None
    saved = g.Saved(**at_node(graph, node), name=name, layout=brief(tensor))
    culprit = _overwrote(graph, write, saved)
    noticed = g.WrongVersion(
        **at_node(graph, node), node_name=node.name(), expected=expected, found=now
    )
    facts = {"weight"} if is_weight or write.op == optimizers.STEP else set()
    if (reused := _carried_over(graph, node, write)) is not None:
        facts.add(reused)
    events = (saved, culprit, noticed)
    return finding_in(
        graph, "inplace", modified, node, events=events, culprit=culprit, facts=frozenset(facts)
    )


def _overwrote(graph: TorchGraph, write: Write, saved: g.Saved) -> g.Overwrote:
    op, site = spoken(write.op, write.snapshot), site_of(write.snapshot)
    own = graph.made_among(range(write.serial, write.serial + 3), write.snapshot)
    if site and own and ops.forward_name(own.name()) in (op.rstrip("_"), "copy_slices"):
        site.node = graph.node(own)
    return g.Overwrote(op=op, site=site, saved=saved)


def _suspects(node: Any, version: int) -> list[Tensor]:
    """The saved tensors that are at the version the error names."""
    saved = [each for each in autodiff.SavedValues(node).tensors().values() if each is not None]
    dense = [each for each in saved if memory.is_dense(each)]
    return [each for each in dense if memory.version(each) == version] or dense


def _first_write(tensor: Tensor, version: int, serial: int) -> Write | None:
    """The write, made after the node, that took the tensor away from that version."""
    key = id(tensor.untyped_storage())
    writes = [
        w
        for w in recording.history.writes_to(key)
        if w.serial >= serial and w.targets[key] == version
    ]
    # Several can claim one version, because `.data` shares the memory and counts by itself: its
    # writes raise no error.
    counted = [
        w for w in writes if not (w.snapshot and source.writes_through(w.snapshot.place(), "data"))
    ]
    return next(iter(counted or writes), None)


def _carried_over(graph: TorchGraph, node: Any, write: Write) -> str | None:
    """If a backward call came between the save and the write: how the graph came back."""
    token = node_stacks.token_of(node)
    calls = [
        n
        for n in recording.history.calls
        if token is not None and token.serial <= n <= write.serial
    ]
    if not calls:
        return None
    # A state that is carried over is made, each step, by the very line that uses it.
    origins: dict[bool, set[Any]] = {True: set(), False: set()}
    for each in graph.everything():
        if (
            type(each) is not autodiff.AccumulateGrad
            and (other := node_stacks.token_of(each)) is not None
        ):
            origins[other.serial > calls[0]].add(other.snapshot and other.snapshot.origin())
    origin = None if token is None else token.snapshot and token.snapshot.origin()
    return "carried-state" if origin in origins[True] else "between-backwards"
