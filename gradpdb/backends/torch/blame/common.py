"""What every kind of explanation needs."""

from typing import Any

from .... import frames, hints, source
from ....frames import Snapshot
from ....model import Clue, Failure, Kind, Site, Stop, short_path
from .. import ops, private, tokens
from ..passes import Pass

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
UNRECORDED = "a line that ran while nothing was recorded"


def where(snapshot: Snapshot | None) -> str:
    origin = snapshot and snapshot.origin()
    return f"{short_path(origin[0])}:{origin[1]}" if origin else UNRECORDED


def op_of(node: Any) -> str:
    """The forward op behind a node, or behind the ancestor that a line of the program made."""
    written = tokens.written_node(node)
    name = str(written.name())
    if isinstance(written, private.PythonNode):
        return name.removesuffix("Backward")
    return spoken(ops.forward_name(name), tokens.own_snapshot(written))


def spoken(op: str, snapshot: Snapshot | None) -> str:
    """An op's name; or what the line calls, where the op is only torch's way of doing that."""
    internal = op in _INTERNAL or op.startswith(("mkldnn_", "cudnn_"))
    return (
        (internal and source.called_name(snapshot and snapshot.place())) or _INTERNAL.get(op) or op
    )


def made(node: Any) -> str:
    """`sqrt at train.py:14`."""
    return f"{op_of(node)} at {where(tokens.own_snapshot(node))}"


def site_of(snapshot: Snapshot | None) -> Site | None:
    return None if snapshot is None else Site(frames.thaw(snapshot))


def node_stop(run: Pass, node: Any, what: str) -> Stop:
    return Stop(op_of(node), what, run.graph().site(node))


def call_stop(run: Pass, what: str) -> Stop:
    return Stop("backward", what, site_of(run.call))


def failure(
    run: Pass,
    kind: Kind,
    summary: str,
    trail: list[Stop],
    culprit: Stop | None,
    clue: Clue | None = None,
    node: Any = None,
    **more: Any,
) -> Failure:
    graph = run.graph()
    node = run.failed if node is None else node
    return Failure.build(
        "torch",
        kind,
        summary,
        culprit=culprit.site if culprit else None,
        op=culprit.op if culprit else "",
        trail=trail,
        hint=hints.advise("torch", kind, clue) if clue else None,
        graph=graph,
        node=None if node is None else graph.node(node),
        call=frames.thaw(run.call),
        **more,
    )
