"""Autograd's backward pass, step for step, with a look at each gradient."""

import math
import sys
from types import FrameType
from typing import Any

import numpy as np

from ...frames import store
from ...model import Finding
from ...runtime import session
from ...runtime.faults import contained, hide_own_frames, report_fault
from . import findings, internals, nodes, values
from .graph import View
from .internals import SparseObject, add_outgrads, box_types, is_builtin, toposort, unbox
from .nodes import Recorded, ReversePass, thread


def backward_pass(g: Any, end_node: Any) -> Any:
    try:
        return _checked_pass(g, end_node, sys._getframe(1))
    except BaseException as error:
        hide_own_frames(error)
        raise


def _checked_pass(g: Any, end_node: Any, caller: FrameType) -> Any:
    if not nodes.active():
        return internals.backward_pass(g, end_node)
    if type(end_node) is not Recorded:
        result = internals.backward_pass(g, end_node)
        if _checking() and type(result) not in box_types:
            _arrive(findings.unrecorded, result, caller)
        return result

    run = ReversePass(end_node, end_node, _capture(caller), None, thread.running)
    if run.outer is None and not end_node.nested and isinstance(end_node.value, float):
        nodes.losses.append(float(end_node.value))
    # An inner gradient may yet be masked: only the outermost result arrives anywhere.
    reported = (
        end_node.bad and not end_node.nested and _checking() and _arrive(findings.bad_loss, run, g)
    )
    result = _run(run, g)
    if not math.isfinite(run.norms[run.node][0]):
        if type(result) in box_types:
            for node in internals.nodes_of(result):
                if type(node) is Recorded and node.derived:
                    node.gradient_of = run
        if run.outer is not None:
            run.outer.inner.setdefault(run.outer.node, []).append(run)
        elif type(result) not in box_types and not reported and _checking():
            _arrive(findings.bad_gradient, run)
    run.outer = None
    return result


def _capture(frame: FrameType) -> Any:
    with contained("recording a backward call"):
        # Snapshots hold no box and so die with their graph: they need no ageing. This lets go of
        # the frames of the forward pass, and of the long lists that those held.
        store.release(frame)
        return store.capture(frame)
    return None


def _checking() -> bool:
    return thread.running is None and session.options().checks_values and not session.ignoring()


def _arrive(diagnose: Any, *evidence: Any) -> bool:
    finding: Finding | None = None
    with contained("explaining a non-finite value"), np.errstate(all="ignore"):
        finding = diagnose(*evidence)
    if finding is not None:
        session.arrived(finding)
    return finding is not None


def _run(run: ReversePass, g: Any) -> Any:
    predicate = None if session.ignoring() else session.options().predicate
    outgrads = {run.end: (g, False)}
    run.frame = sys._getframe()
    thread.running = run
    try:
        for node in toposort(run.end):
            run.node = node
            outgrad = outgrads.pop(node)[0]
            seen = run.gradients[node] = [outgrad]
            if type(outgrad) is np.ndarray and node.parents and not is_builtin(node.primitive):
                # The user's rule may write to the gradient that it is given.
                seen[0], run.last = outgrad.copy(), (None, 0.0)
            try:
                # The rule's result may be a generator, which does its work in this loop.
                for parent, ingrad in zip(node.parents, node.vjp(outgrad), strict=False):
                    seen.append(ingrad)
                    outgrads[parent] = add_outgrads(outgrads.get(parent), ingrad)
            except Exception as error:
                _failed(run, error)
                raise
            if predicate is not None or session.node_listener is not None:
                _show(run, predicate)
            _measure(run, node, seen)
    finally:
        thread.running = run.outer
        run.frame, run.last = None, (None, 0.0)
    return outgrad


def _measure(run: ReversePass, node: Recorded, seen: list[Any]) -> None:
    """Note the norms of a node's gradients, and drop those that are large and finite."""
    norms: list[float] = []
    large = []
    try:
        for index, gradient in enumerate(seen):
            if type(gradient) in box_types:
                gradient = seen[index] = unbox(gradient)
            # A sparse gradient is the given one, put in its place.
            if index and (gradient is seen[0] or type(gradient) is SparseObject):
                norms.append(norms[0])
                if 0 in large:
                    large.append(index)
                continue
            # A gradient that had no other share to be added to it was measured a moment ago.
            if gradient is not run.last[0]:
                run.last = gradient, values.norm(gradient)
            norms.append(run.last[1])
            if not values.is_small(gradient):
                large.append(index)
        if large and node.parents and all(map(math.isfinite, norms)):
            for index in large:
                seen[index] = values.NOT_KEPT
    except Exception as error:
        report_fault("measuring a gradient", error)
    run.norms[node] = norms or [0.0]


def _show(run: ReversePass, predicate: Any) -> None:
    """Hand the node that has just run to the user's predicate and to the prompt."""
    view = View(run.end, run)
    node = view.node(run.node)
    if predicate is not None and run.node.parents:
        grad_in, grad_out = view.grads(node) or ((), ())
        with session.paused():
            fired = predicate(run.node, grad_in, grad_out)
        if fired:
            _arrive(findings.filtered, run)
    if (listener := session.node_listener) is not None:
        listener(view, node)


def _failed(run: ReversePass, error: Exception) -> None:
    if type(error).__name__ == "BdbQuit":  # the user left a prompt inside the rule
        return
    with contained("explaining an error in the backward pass"), np.errstate(all="ignore"):
        if not session.is_attached(error):  # by a pass inside the rule
            session.attach(error, findings.raised(run, error))
