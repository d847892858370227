"""An exception in a backward function or a hook, and the user's own predicate."""

from typing import Any

from .... import frames
from ....model import Clue, Failure, Site, Stop, blamed_frame
from .. import private, tokens
from ..passes import Pass
from .common import failure, made, node_stop, op_of


def explain(run: Pass, error: Exception) -> Failure:
    node = run.failed
    name = run.graph().node(node).label
    raised = frames.stack_of_traceback(error.__traceback__)
    message = str(error.args[0]) if error.args and type(error.args[0]) is str else ""
    what = f"{type(error).__name__}: {message.partition(chr(10))[0][:160]}".removesuffix(": ")
    trail = _making(run, node)
    if (frame := blamed_frame(raised)) is not None:
        site = Site(frames.thaw(run.call) + raised)
        trail.append(Stop(frame.function, f"{frame.function} at {frame.where} raised {what}", site))
    else:
        raised = ()
        trail.append(node_stop(run, node, f"{name} raised {what}"))
    facts = {"higher-order"} if tokens.written_node(node) is not node else set()
    facts |= {"no-derivative"} if "is not implemented" in message else set()
    facts |= {"once-differentiable"} if "@once_differentiable" in message else set()
    clue = Clue(op_of(node), derivative=True, facts=frozenset(facts))
    summary = f"the backward pass raised {type(error).__name__} in {name}"
    return failure(run, "backward-error", summary, trail, trail[0], clue, raised=raised)


def fired(run: Pass) -> Failure:
    node = run.fired
    name = run.graph().node(node).label
    trail = _making(run, node)
    trail.append(node_stop(run, node, f"your check returned true for the gradients of {name}"))
    return failure(run, "filter", f"your check fired at {name}", trail, trail[0], node=node)


def _making(run: Pass, node: Any) -> list[Stop]:
    graph = run.graph()
    if type(node) is private.AccumulateGrad and (users := graph.users(node)):
        # A leaf's own node may date from the first step; its use in this graph says more.
        first = min(users, key=lambda user: getattr(tokens.token_of(user), "serial", 0))
        return [node_stop(run, first, f"{made(first)} used {graph.node(node).leaf}")]
    written = tokens.written_node(node)
    trail = [node_stop(run, written, f"{made(written)} made {written.name()}")]
    if written is not node:
        what = f"differentiating it with create_graph=True made {node.name()}"
        trail.append(Stop(node.name(), what, Site(graph.stack(graph.node(node)), graph.node(node))))
    return trail
