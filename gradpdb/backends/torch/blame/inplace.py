"""A tensor was written to between being saved and being needed."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from .... import source
from ....model import Finding, brief, describe
from ....model.findings import graphs as g
from ....model.findings.doubts import Gap, MissingEvidence
from ..backward.graph import TorchGraph
from ..compat import autodiff, memory
from ..compat.saved import HAS_RAW_DATA, SavedValues
from ..detect.symptoms import VersionMismatch
from ..forward import optimizers
from ..record import node_stacks, ops
from ..record.history import Write
from ..record.recording import recording
from .places import at_node, finding_in, site_of, spoken


class _Suspect(NamedTuple):
    """A tensor that the failing node may have saved."""

    storage: int
    layout: str
    #: The leaf that it is, or is a view of.
    weight: Tensor | None


def finding_of(symptom: VersionMismatch) -> Finding:
    graph, node = symptom.graph, symptom.node
    modified = g.Modified(node_name=node.name())
    token, found = node_stacks.token_of(node), []
    if symptom.versions and token is not None:
        now, expected = symptom.versions
        suspects = _suspects(node, now) if HAS_RAW_DATA else _used_by(symptom, token.serial)
        found = [
            (write, suspect)
            for suspect in suspects
            if (write := _first_write(suspect.storage, expected, token.serial)) is not None
        ]
    if not found:
        saved, doubt = g.Saved(**at_node(graph, node)), MissingEvidence(Gap.WRITE_NOT_SEEN)
        return finding_in(graph, "inplace", modified, node, events=(saved,), doubt=doubt)
    write, suspect = min(found, key=lambda pair: pair[0].serial)
    is_weight = suspect.weight is not None
    # The name first: it is best taken from the backward call, and the first one found is kept.
    name = graph.name_of(suspect.weight) if is_weight else None
    saved = g.Saved(**at_node(graph, node), name=name, layout=suspect.layout)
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


def _suspects(node: Any, version: int) -> Iterator[_Suspect]:
    """The saved tensors that are at the version the error names."""
    saved = [each for each in SavedValues(node).tensors().values() if each is not None]
    dense = [each for each in saved if memory.is_dense(each)]
    for tensor in [each for each in dense if memory.version(each) == version] or dense:
        base = memory.base_of(tensor)
        weight = base if base.is_leaf and base.requires_grad else None
        yield _Suspect(id(tensor.untyped_storage()), brief(tensor), weight)


def _used_by(symptom: VersionMismatch, serial: int) -> Iterator[_Suspect]:
    """With an older torch: the tensors of the node's op that fit what the error says."""
    if symptom.shape is None or symptom.versions is None:
        return
    leaves = [n.variable for n in symptom.graph.everything() if type(n) is autodiff.AccumulateGrad]
    weights = {id(each.untyped_storage()): each for each in leaves if memory.is_dense(each)}
    for used in list(recording.history.used):
        fits = math.prod(used.shape) == math.prod(symptom.shape)
        if serial in used.serials and fits and used.version == symptom.versions[1]:
            layout = describe(used.dtype, symptom.shape)
            yield _Suspect(used.storage, layout, weights.get(used.storage))


def _first_write(key: int, version: int, serial: int) -> Write | None:
    """The write, made after the node, that took this storage's tensor away from that version."""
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
