"""The backend for HIPS autograd: the functions of `model.Backend`."""

from contextlib import ExitStack

from ...model import Failure, Graph, Node
from ...runtime.patching import patch
from . import internals, nodes
from .backward import backward_pass
from .graph import View


def install(undo: ExitStack) -> None:
    nodes.start(undo)
    # Both are looked up at each call, so a `grad` that was imported earlier is recorded too.
    patch(undo, internals.core, "VJPNode", nodes.Recorded)
    patch(undo, internals.core, "backward_pass", backward_pass)


def explain(error: BaseException) -> Failure | None:
    """An error outside the backward pass has no node: the ordinary post-mortem shows it."""
    return None


def running() -> tuple[Graph, Node] | None:
    run = nodes.thread.running
    if run is None:
        return None
    view = View(run.node, run)
    return view, view.node(run.node)


def locate(value: object) -> tuple[Graph, Node] | None:
    node = internals.node_of(value)
    if type(node) is not nodes.Recorded:
        return None
    view = View(node, nodes.thread.running)
    return view, view.node(node)
