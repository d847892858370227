"""A lazy view of a computation graph, and the places in a program that one can stand at."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from .frame import Stack


@dataclass(frozen=True)
class Node:
    """One node of a graph, as every framework has it."""

    #: Unique within its graph.
    id: int
    #: The framework's name for it, such as `SqrtBackward0`.
    name: str
    #: The path of the module that made it, such as `encoder.0`.
    module: str | None = None
    #: For a leaf, its name: `encoder.0.weight`, or its variable.
    leaf: str | None = None
    #: That of the `grad` call that made it: 0 for a forward node, 1 for one that helps to compute
    #: a plain gradient, and so on. A call's order is one more than that of the nodes it runs.
    order: int = 0
    #: In compiled loops such as JAX's `scan`, which no variable counts: outermost first.
    iterations: tuple[int, ...] = ()

    @property
    def label(self) -> str:
        if self.leaf:
            return f"leaf {self.leaf}"
        return f"{self.name} in {self.module}" if self.module else self.name


class Gradients(NamedTuple):
    """Named as in torch's node hooks. An entry is an array, None or `Absent`."""

    #: What the node computed: gradients for the forward op's inputs.
    grad_in: tuple[Any, ...]
    #: What the node was given: gradients for the forward op's outputs.
    grad_out: tuple[Any, ...]


class Graph(Protocol):
    """Each backend and the dump implement this. Directions are those of the forward pass."""

    def roots(self) -> list[Node]:
        """The nodes that the backward pass started from."""

    def inputs(self, node: Node) -> list[Node]:
        """The nodes that made this one's operands."""

    def outputs(self, node: Node) -> list[Node]:
        """The known nodes that used this one's result."""

    def parent(self, node: Node) -> Node | None:
        """The node whose backward made this one."""

    def stack(self, node: Node) -> Stack:
        """The stack that made it, maybe empty; for a derivative's node, the `grad` call's."""

    def origin(self, node: Node) -> tuple[str, int] | None:
        """File and line of the blamed frame of `stack(node)`, without the cost of its locals."""

    def grads(self, node: Node) -> Gradients | None:
        """Its gradients, where they were kept."""

    def gradient_size(self, node: Node) -> float | None:
        """The norm of the gradients that it computed, where that was measured."""

    def saved(self, node: Node) -> dict[str, Any]:
        """What it kept for its backward."""

    def real(self, node: Node) -> Any:
        """The framework's own object, or None."""


@dataclass(eq=False)
class Site:
    """A place to stand: a stack, and the graph node that it made if there is one."""

    stack: Stack
    node: Node | None = None
    #: The operands and result of the op that ran here, where they were kept as evidence.
    values: dict[str, Any] = field(default_factory=dict)
    #: The path of the module that was running, for a site that has no node to say so.
    module: str | None = None


def ancestry(graph: Graph, node: Node) -> Iterator[Node]:
    """The node, its parent, and so on to the oldest backward level."""
    current: Node | None = node
    while current is not None:
        yield current
        current = graph.parent(current)


def _downstream(graph: Graph, node: Node) -> set[Node]:
    """The nodes that a backward pass runs on its way to this one."""
    found: set[Node] = set()
    waiting = [node]
    while waiting:
        fresh = set(graph.outputs(waiting.pop())) - found
        found |= fresh
        waiting += fresh
    return found


def failed_order(graph: Graph, node: Node) -> int:
    """Which derivative failed, given that this node did in the graph's own backward pass.

    As a rule it is one more than the node's order. But a derivative may use a forward result, as
    that of `exp` does. The next `grad` call then runs the forward nodes again, and what their
    backward made the last time tells how often that has happened.
    """

    def is_same_op(other: Node) -> bool:  # nested traces have a node each for one op
        return other.name == node.name and graph.origin(other) == graph.origin(node)

    order = node.order
    for later in _downstream(graph, node):
        if later.order > order and any(map(is_same_op, list(ancestry(graph, later))[1:])):
            order = later.order
    return order + 1
