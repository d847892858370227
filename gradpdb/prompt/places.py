"""Where one can stand at the prompt, and how those places connect. Nothing here prints."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..explain import order_words
from ..model import Failure, Frame, Graph, Node, Site, Stack, ancestry, blamed_frame, short_path
from .fake_frames import Duck, is_framework, is_own

#: A frame, real or duck, and its line: what pdb's stack holds.
Entry = tuple[Any, int]

FORWARD = "the forward pass, as it was then"
BACKWARD = "the backward pass"
CALL = "the backward call"


class CommandError(Exception):
    """A command cannot do what was asked. The message is for the user."""


@dataclass(eq=False)
class Place:
    """A stack to show, and the node or the evidence that belongs to it."""

    entries: list[Entry]
    #: The frame to open at.
    start: int
    graph: Graph | None = None
    node: Node | None = None
    values: dict[str, Any] = field(default_factory=dict)
    #: Where a stack is put together from parts: each part's name, by its first index.
    parts: dict[int, str] = field(default_factory=dict)
    #: Whether this is a real stack and no more, which the base debugger can handle alone.
    ordinary: bool = False
    #: Whether no frame is known, so that a stand-in fills the stack.
    frameless: bool = False

    def part_at(self, index: int) -> str | None:
        return next((self.parts[at] for at in sorted(self.parts)[::-1] if at <= index), None)

    def extend(self, entries: Sequence[Entry]) -> None:
        """Add the frames of a backward function or hook, as if the forward line had called it."""
        if entries:
            self.parts = {0: FORWARD, **self.parts, len(self.entries): BACKWARD}
            self.entries += entries


def _ducks(stack: Stack) -> list[Entry]:
    entries: list[Entry] = []
    for frame in stack:
        if frame.owner != "framework":
            entries.append((Duck(frame), frame.line))
        elif entries:
            entries[-1][0].hidden_callees.append(frame)
    return entries


def place_of(site: Site, graph: Graph | None) -> Place:
    entries = _ducks(site.stack)
    frameless = not entries
    entries = entries or _ducks((Frame("<no frames>", 1, "<unknown>"),))
    return Place(entries, len(entries) - 1, graph, site.node, site.values, frameless=frameless)


def made_at(graph: Graph, node: Node) -> str:
    """A node and its line, for lists."""
    origin = graph.origin(node)
    if origin is None:
        return node.label if node.leaf else f"{node.label} (no frames)"
    return f"{node.label} at {short_path(origin[0])}:{origin[1]}"


class Tour:
    """The places of one stop. Each is built once, so that what the user assigns there stays."""

    def __init__(self, home: Place, failure: Failure | None = None) -> None:
        self.failure = failure
        #: Where the prompt opened, and where `origin` leads.
        self.home = self.place = self._opened_at = home
        #: The stack of the backward call, or the running one.
        self.call: Place | None = None
        #: What to say before the first prompt.
        self.remarks: list[str] = []
        #: What `goto N` chooses from: the list that was shown last.
        self.numbered: list[Site | Place | None] = list(failure.sites) if failure else []
        self._places: dict[object, Place] = {}
        self.numbered_in = self.main_graph = failure.graph if failure else home.graph
        self._main_node = failure.node if failure else home.node
        #: The levels around the current node, oldest first.
        self.chain: list[Node] = []
        if home.node:
            self._places[id(home.graph), home.node.id] = home
        self.move(home)

    @classmethod
    def of_failure(cls, failure: Failure) -> "Tour":
        graph, node = failure.graph, failure.node
        call = place_of(Site(failure.call), graph)
        if failure.culprit is not None:
            tour = cls(place_of(failure.culprit, graph), failure)
        else:
            last = failure.sites[-1] if call.frameless and failure.sites else None
            tour = cls(call if last is None else place_of(last, graph), failure)
            known = "not known" if failure.diagnosis.culprit is None else "in another process"
            is_call = last is None and not (failure.finding and failure.finding.stopped)
            here = f"this is {CALL}" if is_call else "this is where the program stopped"
            here = "there are no frames to show" if tour.home.frameless else here
            tour.remarks.append(f"The culprit is {known}: {here}.")
        tour.call = None if call.frameless else call
        if raised := _ducks(failure.raised):
            linked = graph is not None and node is not None and node in tour.chain
            holder = tour.at(Site((), node), graph) if linked else tour.home
            holder.extend(raised)
            if holder is call:
                holder.parts[0] = CALL
            frame = raised[-1][0].frame
            tour.remarks.append(
                f"The exception was raised at {frame.where} in {frame.function}: "
                "`down` leads there."
            )
        return tour

    @classmethod
    def of_node(cls, graph: Graph, node: Node, running: Sequence[Entry] = ()) -> "Tour":
        """At the line that made a node. `running` is the real stack, if the program is stopped."""
        tour = cls(place_of(Site(graph.stack(node), node), graph))
        if running:
            tour.call = Place(list(running), len(running) - 1, ordinary=True)
        return tour

    @classmethod
    def of_stack(cls, entries: list[Entry], index: int) -> "Tour":
        return cls(Place(entries, index, ordinary=True))

    @classmethod
    def of_backward(cls, graph: Graph, node: Node, real: list[Entry], index: int) -> "Tour":
        """Stopped in a backward function or hook: its node's forward stack goes above it.

        `real` still has gradpdb's frames. The innermost of them wraps the backward call.
        """
        above = range(index - 1, -1, -1)
        borders = [at for at in above if is_own(real[at][0])]
        borders += [at for at in above if is_framework(real[at][0])]
        border = borders[0] if borders else 0
        outer = [entry for entry in real[:border] if not is_framework(entry[0])]
        inner = [e for e in real[border:] if e is real[index] or not is_framework(e[0])]
        forward = _ducks(graph.stack(node))
        entries = [*outer, *forward, *inner]
        starts = {0: CALL, len(outer): FORWARD, len(outer) + len(forward): BACKWARD}
        tour = cls(Place(entries, entries.index(real[index]), graph, node, parts=starts))
        if forward:
            tour.remarks.append(f"In the backward of {made_at(graph, node)}: `up` leads there.")
        else:
            tour.remarks.append(f"In the backward of {made_at(graph, node)}.")
        return tour

    def follow(self, failure: Failure) -> None:
        """Take up another story, and stay at the same place."""
        if self.call is None and self.home.ordinary:
            self.call = self.home  # so that `levels` still leads back to the running program
        self.failure, self.main_graph, self._main_node = failure, failure.graph, failure.node
        culprit = failure.culprit
        self.home = self._opened_at if culprit is None else place_of(culprit, failure.graph)

    def at(self, target: Site | Place, graph: Graph | None) -> Place:
        """The place for a site. One with a node and no stack stands for where that was made."""
        if isinstance(target, Place):
            return target
        if self.failure and target is self.failure.culprit:
            return self.home
        node = target.node
        whole = graph is not None and node is not None and not target.stack
        key = (id(graph), node.id) if whole and node else target
        if key not in self._places:
            stack = graph.stack(node) if whole and graph and node else target.stack
            self._places[key] = place_of(Site(stack, node, target.values), graph)
        return self._places[key]

    def places(self) -> list[Place]:
        """All that have been built."""
        return [self.home, self.place, *self._places.values(), *filter(None, [self.call])]

    def subject(self) -> Place:
        """Whose node the commands describe: this place's, or if it has none, the failing one."""
        failure = self.failure
        if self.place.node is None and failure and failure.graph and failure.node:
            return self.at(Site((), failure.node), failure.graph)
        return self.place

    def failed_elsewhere(self) -> Place | None:
        """At the culprit: the place of the node that failed, if that is another one."""
        failure = self.failure
        if not (failure and failure.node and self.place is self.home):
            return None
        return (
            None
            if failure.node == self.place.node
            else self.at(Site((), failure.node), failure.graph)
        )

    def is_at_write(self) -> bool:
        return (
            bool(self.failure and self.failure.diagnosis.kind == "inplace")
            and self.place is self.home
        )

    def saver(self) -> Place:
        """Whose saved tensors are meant. A write in place is blamed for those of another node."""
        if self.is_at_write() and (failed := self.failed_elsewhere()):
            return failed
        return self.place if self.place.values else self.subject()

    def is_at(self, target: Site | Place | None) -> bool:
        """Whether the prompt stands at this entry of a list."""
        if not isinstance(target, Site):
            return target is self.place
        if not target.stack:
            return target.node is not None and target.node == self.place.node
        is_culprit = self.failure is not None and target is self.failure.culprit
        return self.place is (self.home if is_culprit else self._places.get(target))

    def move(self, place: Place, along_chain: bool = False) -> None:
        self.place = place
        if along_chain:
            return
        self.chain = []
        if place.graph is not None and place.node is not None:
            main = self.main_chain() if place.graph is self.main_graph else []
            own = list(ancestry(place.graph, place.node))[::-1]
            self.chain = main if place.node in main else own

    def main_chain(self) -> list[Node]:
        """From the oldest ancestor to the node that failed, or that the program stopped at."""
        graph, node = self.main_graph, self._main_node
        return list(ancestry(graph, node))[::-1] if graph is not None and node is not None else []

    def level(self, offset: int) -> Place | None:
        """The place one level older (-1) or newer (+1)."""
        node = self.place.node
        if node is None or node not in self.chain:
            return None
        index = self.chain.index(node) + offset
        if not 0 <= index < len(self.chain):
            return None
        return self.at(Site((), self.chain[index]), self.place.graph)

    def describe_level(self, graph: Graph, node: Node, chain: list[Node]) -> str:
        index = chain.index(node)
        text = made_at(graph, node)
        if len(chain) > 1 or node.order:
            text = f"{order_words(node.order)}: {text}"
        if index:
            text += f", made by the backward of {chain[index - 1].name}"
        if self.failure and node == self.failure.node:
            text += " (the node that failed)"
        return text


def source_of(stack: Stack) -> str:
    frame = blamed_frame(stack)
    return frame.text if frame else ""
