"""What every kind of blame needs: the op and the site behind a node, and a finding's context."""

from typing import Any, NamedTuple, TypedDict

from .... import frames, source
from ....frames import Snapshot
from ....model import Finding, Kind, Site
from ....model.findings.finding import Symptom
from .. import FRAMEWORK
from ..backward.graph import TorchGraph
from ..compat import autodiff
from ..record import node_stacks, ops
from ..record.links import Link

#: With the word for each where the line calls nothing.
_INTERNAL = {
    "t": "transpose",
    "to_copy": "a cast",
    "copy_slices": "an assignment",
    "resize_": "resize_",
    "scalar_tensor": "a constant",
    "nll_loss_forward": "nll_loss",
    "lift_fresh": "tensor",
}


class Verdict(NamedTuple):
    """A finding, with the evidence that compiled code and ranks may yet improve on."""

    finding: Finding
    #: For a non-finite value: the last link of the history that it tells, and the one it blames.
    told: Link | None = None
    blamed: Link | None = None


class At(TypedDict):
    """The fields that every event has."""

    op: str
    site: Site | None


def op_of(node: Any) -> str:
    """The forward op behind a node, or behind the ancestor that a line of the program made."""
    written = node_stacks.written_node(node)
    name = str(written.name())
    if isinstance(written, autodiff.PythonNode):
        return name.removesuffix("Backward")
    return spoken(ops.forward_name(name), node_stacks.own_snapshot(written))


def spoken(op: str, snapshot: Snapshot | None) -> str:
    """An op's name; or what the line calls, where the op is only torch's way of doing that."""
    internal = op in _INTERNAL or op.startswith(("mkldnn_", "cudnn_"))
    return (called_at(snapshot) if internal else None) or _INTERNAL.get(op) or op


def called_at(snapshot: Snapshot | None) -> str | None:
    return None if snapshot is None else source.called_name(snapshot.place())


def site_of(snapshot: Snapshot | None) -> Site | None:
    return None if snapshot is None else Site(frames.thaw(snapshot))


def at_node(graph: TorchGraph, node: Any) -> At:
    return {"op": op_of(node), "site": graph.site(node)}


def at_call(call: Snapshot | None) -> At:
    return {"op": "backward", "site": site_of(call)}


def finding_in(
    graph: TorchGraph, kind: Kind, symptom: Symptom, node: Any = None, **fields: Any
) -> Finding:
    """`node` is the real one that failed, and `fields` are further ones of `Finding`."""
    return Finding(
        framework=FRAMEWORK,
        kind=kind,
        symptom=symptom,
        graph=graph,
        node=None if node is None else graph.node(node),
        call=frames.thaw(graph.call),
        **fields,
    )
