"""A backward pass reached nodes that an earlier one had freed."""

from typing import Any

from .... import frames, source
from ....frames import Snapshot
from ....model import Clue, Failure, Stop
from .. import history, private, tokens
from ..holding import HeldTensor
from ..names import members_of
from ..passes import Pass
from .common import call_stop, failure, made, node_stop, site_of, where


def explain(run: Pass) -> Failure:
    token = tokens.token_of(run.failed)
    mark = token.freed if token is not None else None
    if token is None and not history.calls and any(map(_serial, run.nodes)):
        mark = (None, 0)  # it was made and freed before recording began, as in a replayed step
    if mark is None:
        summary = (
            "backward ran through a graph that was already freed, by a call that was not recorded"
        )
        trail = [node_stop(run, run.failed, f"{made(run.failed)} had lost what it saved")]
        return failure(run, "freed-graph", summary, trail, None)
    call, last = mark
    by_grad = any(each.info.code is private.GRAD_CODE for each in call or ())
    caller = "grad" if by_grad else "backward"
    freeing = Stop(
        "backward", f"the {caller} call at {where(call)} freed that graph", site_of(call)
    )
    old = _old_graph(run, mark)
    uses = [
        (_serial(user), -_serial(node), user, node)
        for node in old
        for user in run.graph().users(node)
        if _serial(user) > last
    ]
    if not uses:
        trail = [
            node_stop(run, run.failed, f"{made(run.failed)} saved tensors for its backward"),
            freeing,
            call_stop(run, f"the backward call at {where(run.call)} needed them again"),
        ]
        summary = f"the {caller} call at {where(call)} freed a graph that was needed again"
        return failure(
            run, "freed-graph", summary, trail, freeing, Clue(facts=frozenset({"shared", caller}))
        )
    *_, user, node = min(uses, key=lambda use: use[:2])
    made_at = tokens.own_snapshot(node)
    variable = _carrier(tokens.own_snapshot(user), node) or source.assigned_name(
        made_at and made_at.place()
    )
    name = f"`{variable}`" if variable else "a tensor"
    culprit = node_stop(run, user, f"{made(user)} used {name} again, after its graph was freed")
    trail = [node_stop(run, node, f"{made(node)} made {name}"), freeing, culprit]
    facts = {"carried-state" if _is_remade(run, node, last) else "reused", caller}
    summary = f"{name} carried over a graph that the {caller} call at {where(call)} had freed"
    clue = Clue(culprit.op, facts=frozenset(facts), name=variable or "")
    return failure(run, "freed-graph", summary, trail, culprit, clue)


def _serial(node: Any) -> int:
    token = tokens.token_of(node)
    return 0 if token is None else token.serial


def _old_graph(run: Pass, mark: tuple[Snapshot | None, int]) -> list[Any]:
    """The nodes from before that call which lead to one that it really freed.

    An old node that saved nothing, such as a sum of weights, can be used for ever.
    """

    def is_broken(node: Any) -> bool:
        token = tokens.token_of(node)
        return token is not None and token.freed is mark and private.Saved(node).is_freed()

    old = [run.failed, *(node for node in run.nodes if node is not run.failed and is_broken(node))]
    seen = set(old)
    for node in old:
        for user in run.graph().users(node):
            if user not in seen and _serial(user) <= mark[1]:
                seen.add(user)
                old.append(user)
    return old


def _is_remade(run: Pass, node: Any, last: int) -> bool:
    """Whether the line that made the old tensor has made a new one from it: a running state."""
    snapshot = tokens.own_snapshot(node)
    origin = snapshot and snapshot.origin()
    later, seen = [node], {node}
    for each in later:
        fresh = [user for user in run.graph().users(each) if user not in seen]
        seen.update(fresh)
        later += fresh
    snapshots = (tokens.own_snapshot(each) for each in later if _serial(each) > last)
    return any(each is not None and each.origin() == origin for each in snapshots)


def _carrier(snapshot: Snapshot | None, node: Any) -> str | None:
    """The variable that held the old node's result, innermost frame first."""
    for frame in reversed(frames.thaw(snapshot)):
        direct = list(frame.locals.items())
        inside = [pair for name, value in direct for pair in members_of(name, value)]
        deeper = [pair for name, value in inside for pair in members_of(name, value)]
        for name, value in (*direct, *inside, *deeper):
            if private.made_by(value, node):
                return name
    # The variable has been rebound since, and its tensor is gone; the tape still has its id.
    entry = next((each for each in history.entries() if each.serial >= _serial(node)), None)
    if entry is None or entry.serial - _serial(node) > len(entry.inputs):
        return None
    for each in snapshot or ():
        for name, held in zip(each.names, each.values, strict=False):
            items = (item for item in frames.held_items(held) if type(item) is HeldTensor)
            if any(item.attached and item.identity in entry.outputs for item in items):
                return name
    return None
