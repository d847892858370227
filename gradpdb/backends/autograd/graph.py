"""The model's `Graph` over recorded autograd nodes."""

import math
from collections.abc import Iterable
from typing import Any

from ... import frames
from ...model import Gradients, Node, Site, Stack
from . import values
from .nodes import Recorded, ReversePass


def unboxed(stack: Stack) -> Stack:
    """Snapshots hold no box, except in containers that were too large to copy."""
    for frame in stack:
        frame.locals = {name: values.plain(value) for name, value in frame.locals.items()}
    return stack


def leaf_name(root: Recorded) -> str:
    names = root.constants
    if type(names) is tuple:
        return f"({', '.join(name or '?' for name in names)})"
    return names or "the argument"


class View:
    """The graph below one node, with the gradients of the passes that ran through it."""

    def __init__(self, start: Recorded, run: ReversePass | None) -> None:
        self._start = run.end if run else start
        self._passes: list[ReversePass] = []
        self._nodes: dict[int, Recorded] = {}
        self._users: dict[Recorded, list[Recorded]] = {}
        self._sites: dict[Node, Site] = {}
        self._unindexed = [start]
        while run is not None:
            self.include(run)
            run = run.outer

    def include(self, run: ReversePass) -> None:
        """Show the gradients and edges of another pass too."""
        if run not in self._passes:
            self._passes.append(run)
            self._unindexed.append(run.end)

    def reach(self, ends: Iterable[Recorded]) -> None:
        """Know the users of all that lies behind these nodes too."""
        self._unindexed += ends

    def node(self, real: Recorded) -> Node:
        self._nodes[real.serial] = real
        leaf = None if real.parents else leaf_name(real)
        return Node(real.serial, real.name(), leaf=leaf, order=real.order)

    def site(self, real: Recorded) -> Site:
        """Where to stand for a node: at the line that it, or its nearest ancestor, has."""
        node = self.node(real.written())
        if node not in self._sites:
            self._sites[node] = Site(self.stack(node), node)
        return self._sites[node]

    def roots(self) -> list[Node]:
        return [self.node(self._start)]

    def inputs(self, node: Node) -> list[Node]:
        return [self.node(each) for each in dict.fromkeys(self.real(node).parents)]

    def outputs(self, node: Node) -> list[Node]:
        return [self.node(each) for each in self.users(self.real(node))]

    def users(self, real: Recorded) -> list[Recorded]:
        users = self._users
        while self._unindexed:
            start = self._unindexed.pop()
            todo = [] if start in users else [start]
            users.setdefault(start, [])
            while todo:
                user = todo.pop()
                for each in dict.fromkeys(user.parents):
                    if each not in users:
                        todo.append(each)
                    users.setdefault(each, []).append(user)
        return sorted(users.get(real, ()), key=lambda each: each.serial)

    def parent(self, node: Node) -> Node | None:
        parent = self.real(node).parent
        return None if parent is None else self.node(parent)

    def stack(self, node: Node) -> Stack:
        return unboxed(frames.thaw(self.real(node).snapshot))

    def origin(self, node: Node) -> tuple[str, int] | None:
        snapshot = self.real(node).snapshot
        return None if snapshot is None else snapshot.origin()

    def grads(self, node: Node) -> Gradients | None:
        real = self.real(node)
        seen = next((run.gradients[real] for run in self._passes if real in run.gradients), None)
        if seen is None:
            return None
        given, *computed = map(values.plain, seen)
        return Gradients(tuple(computed), (given,))

    def gradient_size(self, node: Node) -> float | None:
        real = self.real(node)
        norms = next((run.norms[real] for run in self._passes if real in run.norms), None)
        if norms is None:
            return None
        computed = norms[1:] or norms
        return math.nan if any(map(math.isnan, computed)) else math.hypot(*computed)

    def saved(self, node: Node) -> dict[str, Any]:
        real = self.real(node)
        if not real.parents:
            return {"value": values.shown(real.value)}
        operands = {
            f"arg{argnum}": values.shown(operand)
            for argnum, operand in enumerate(real.operands())
            if next(values.leaves(operand), None) is not None
        }
        return {**operands, "ans": values.shown(real.value)}

    def real(self, node: Node) -> Recorded:
        return self._nodes[node.id]
