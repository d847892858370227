"""Breakpoints on graph nodes. Like pdb's own, they belong to the process, not to one prompt."""

import functools
import itertools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType

from ..model import Graph, Node, Site, Stack, short_path
from ..runtime import session
from ..runtime.faults import contained
from . import namespace
from .places import place_of
from .python import dollar
from .values import exception_text


@dataclass
class NodeBreak:
    """One breakpoint that `break_node` has set."""

    number: int
    #: A node's name, its module's path or a leaf's name; or else a file and a line.
    target: str | tuple[str, int]
    condition: str = ""
    code: CodeType | None = None
    hits: int = 0

    def __str__(self) -> str:
        target = self.target
        what = target if isinstance(target, str) else f"{short_path(target[0])}:{target[1]}"
        return f"Node breakpoint {self.number} at {what}" + (
            f", if {self.condition}" if self.condition else ""
        )

    def matches(self, node: Node, stack: Callable[[], Stack]) -> bool:
        if isinstance(self.target, str):
            names = (re.sub(end, "", node.name) for end in ("$", r"\d+$", r"Backward\d*$"))
            in_path = f".{self.target}." in f".{node.leaf or node.module or ''}."
            return in_path or self.target.lower() in map(str.lower, names)
        file, line = self.target
        # A leaf's node is made at the first use of the leaf, but is not that line's work.
        return not node.leaf and any(
            line == frame.line and same_file(file, frame.file) for frame in stack()
        )


def same_file(first: str, second: str) -> bool:
    return first == second or os.path.realpath(first) == os.path.realpath(second)


class NodeBreaks:
    """All of them, and the listener that stops at one."""

    def __init__(self) -> None:
        self.all: list[NodeBreak] = []
        #: Whether to stop at the next node, whichever it is.
        self.stepping = False
        #: Opens the prompt at a node, with the lines that say why.
        self.stop: Callable[[Graph, Node, list[str]], None] | None = None
        self._numbers = itertools.count(1)

    def add(
        self, target: str | tuple[str, int], condition: str, code: CodeType | None
    ) -> NodeBreak:
        self.all.append(NodeBreak(next(self._numbers), target, condition, code))
        return self.all[-1]

    def arm(self) -> None:
        """Listen only while there is something to stop for: backends pay for a listener."""
        session.node_listener = self._node_ran if self.all or self.stepping else None

    def stopped(self) -> None:
        """The program has stopped, for whatever reason."""
        if session.node_listener is None:  # recording has ended since they were set
            self.all.clear()
        self.stepping = False
        self.arm()

    def _node_ran(self, graph: Graph, node: Node) -> None:
        if session.pauses or self.stop is None:
            return
        reasons = None
        with session.paused(), contained("checking a node breakpoint"):
            reasons = self._reasons(graph, node)
        if reasons or self.stepping:
            self.stop(graph, node, reasons or [])

    def _reasons(self, graph: Graph, node: Node) -> list[str]:
        stack = functools.cache(lambda: graph.stack(node))
        reasons = []
        for each in self.all:
            if not each.matches(node, stack):
                continue
            reason = str(each)
            try:
                if each.code is not None and not _holds(each, graph, node, stack()):
                    continue
            except Exception as error:  # as in pdb: stop, so that the user sees it
                reason += f"\n*** the condition raised {exception_text(error)}"
            each.hits += 1
            reasons.append(reason)
        return reasons


def _holds(each: NodeBreak, graph: Graph, node: Node, stack: Stack) -> bool:
    """Evaluate the condition in the forward frame: that of the breakpoint's line, if it has one."""
    assert each.code is not None
    place = place_of(Site(stack, node), graph)
    frame = place.entries[place.start][0]
    if not isinstance(each.target, str):
        file, line = each.target
        named = (f for f, at in place.entries[::-1] if at == line and same_file(file, f.frame.file))
        frame = next(named, frame)
    # The callers' names are in view too: the loop counter is seldom in the innermost frame.
    variables = {name: value for f, _ in place.entries for name, value in f.f_locals.items()}
    variables.update(frame.f_locals)
    dollars = namespace.Dollars(lambda name: dollar(place, name))
    return bool(namespace.run(each.code, frame, variables, dollars))


breaks = NodeBreaks()
