"""What `model.Backend` asks for, for HIPS autograd."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from ... import frames
from ...model import ArrayType, Finding, Graph, Holder, Membership, Node, TrainingRun, ValueHistory
from ...runtime.patching import patch
from . import FRAMEWORK as FRAMEWORK
from . import blame, findings, internals, nodes, values
from .backward import backward_pass
from .graph import View

DIRECTORIES = tuple(internals.directories())
MODULE_CALLS = ()
ARRAYS: dict[type, ArrayType] = {internals.ArrayBox: nodes.BoxReader()}
HOLDERS: dict[type, Holder | None] = {
    internals.Box: nodes.hold_box,
    internals.VJPNode: frames.hold_weakly,
}


def install(undo: ExitStack) -> None:
    internals.check()
    nodes.start(undo)
    # Both are looked up at each call, so a `grad` that was imported earlier is recorded too.
    patch(undo, internals.core, "VJPNode", nodes.Recorded)
    patch(undo, internals.core, "backward_pass", backward_pass)


def explain(error: BaseException) -> Finding | None:
    """An error outside the backward pass has no node: the ordinary post-mortem shows it."""
    return None


def history_of(value: object) -> ValueHistory | None:
    node = internals.node_of(value)
    if type(node) is not nodes.Recorded:
        return None
    numbers = values.flat(node.result())
    element = blame.first_of(numbers, np.arange(numbers.size))
    return None if element is None else findings.BoxHistory(node, element)


def running() -> tuple[Graph, Node] | None:
    run = nodes.thread.running
    if run is None:
        return None
    view = View(run.node, run)
    return view, view.node(run.node)


def locate(value: object, near: Sequence[object]) -> tuple[Graph, Node] | None:
    node = internals.node_of(value)
    if type(node) is not nodes.Recorded:
        return None
    having = (each for each in near if type(each) is View and each.users(node))
    view = next(having, None) or View(node, nodes.thread.running)
    view.reach(each for each in map(internals.node_of, near) if type(each) is nodes.Recorded)
    return view, view.node(node)


def configure() -> None:
    """Each check reads the options when it runs."""


def enter_thread() -> None:
    """Recording is the same in every thread."""


def leave_thread() -> None:
    """Recording is the same in every thread."""


def membership() -> Membership | None:
    return None  # autograd runs in one process


def training() -> TrainingRun | None:
    return None  # it has no optimizers or modules of its own
