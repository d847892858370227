"""The model's `Graph` over the nodes that a dump holds."""

from dataclasses import dataclass, field
from typing import Any

from ...model import Gradients, Node, Stack, blamed_frame


@dataclass(eq=False)
class Entry:
    """All that a dump holds of one node."""

    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    parent: Node | None = None
    stack: Stack = ()
    grads: Gradients | None = None
    gradient_size: float | None = None
    saved: dict[str, Any] = field(default_factory=dict)


class DumpGraph:
    """A graph that was read from a dump."""

    def __init__(self, roots: list[Node], entries: dict[int, Entry]) -> None:
        self._roots, self._entries = roots, entries

    def roots(self) -> list[Node]:
        return list(self._roots)

    def inputs(self, node: Node) -> list[Node]:
        return list(self._entries[node.id].inputs)

    def outputs(self, node: Node) -> list[Node]:
        return list(self._entries[node.id].outputs)

    def parent(self, node: Node) -> Node | None:
        return self._entries[node.id].parent

    def stack(self, node: Node) -> Stack:
        return self._entries[node.id].stack

    def origin(self, node: Node) -> tuple[str, int] | None:
        frame = blamed_frame(self.stack(node))
        return None if frame is None else (frame.file, frame.line)

    def grads(self, node: Node) -> Gradients | None:
        return self._entries[node.id].grads

    def gradient_size(self, node: Node) -> float | None:
        return self._entries[node.id].gradient_size

    def saved(self, node: Node) -> dict[str, Any]:
        return dict(self._entries[node.id].saved)

    def real(self, node: Node) -> None:
        return None
