"""Read a lazy graph once, and find the path from cause to symptom in it."""

import math
from itertools import islice, pairwise

from ...model import Failure, Graph, Node, ancestry
from . import walks

_MOST_STEPS = 24
_MOST_LEVELS = 8


class Survey:
    """Every node in reach, by id, with what is cheap to ask. No stack is read."""

    def __init__(self, graph: Graph, node: Node | None, failure: Failure | None) -> None:
        self.graph = graph
        roots = graph.roots()
        story = _story(graph, failure, roots)
        culprit = failure.culprit.node if failure and failure.culprit else None
        wanted = [each for each in (node, culprit, *story) if each] or roots[:1]
        #: Pairs of a node and a node that its backward made, for the nodes that matter.
        self.births: dict[tuple[int, int], None] = {}
        for each in tuple(wanted):
            chain = list(islice(ancestry(graph, each), _MOST_LEVELS))
            self.births |= {(parent.id, child.id): None for child, parent in pairwise(chain)}
            wanted += chain
        #: The nodes that are never folded. The first is the centre of the picture.
        self.anchors = list(dict.fromkeys(each.id for each in wanted))
        self.roots = {root.id for root in roots}

        self.nodes: dict[int, Node] = {}
        self.inputs: dict[int, list[int]] = {}
        self._read(roots)
        self._read(self._users(wanted))
        self.outputs: dict[int, list[int]] = {each: [] for each in self.nodes}
        #: Each node comes after its inputs.
        self.order = walks.postorder(self.nodes, self.inputs)
        for user in self.order:
            for operand in self.inputs[user]:
                self.outputs[operand].append(user)
        self.origin = {key: graph.origin(each) for key, each in self.nodes.items()}
        #: The links on the way from cause to symptom, in the direction of the forward pass.
        self.path: set[tuple[int, int]] = set()
        for start, end in pairwise(each.id for each in story):
            self._join(start, end)

    def size(self, key: int) -> float | None:
        return self.graph.gradient_size(self.nodes[key])

    def _read(self, starts: list[Node]) -> None:
        pending = starts[::-1]
        while pending:
            node = pending.pop()
            if node.id not in self.nodes:
                operands = self.graph.inputs(node)
                self.nodes[node.id] = node
                self.inputs[node.id] = list(dict.fromkeys(each.id for each in operands))
                pending += operands

    def _users(self, starts: list[Node]) -> list[Node]:
        """What the roots do not lead to: an older level's graph, or one that was cut off."""
        found: dict[int, Node] = {}
        pending = starts[::-1]
        while pending:
            node = pending.pop()
            if node.id not in self.nodes and node.id not in found:
                found[node.id] = node
                pending += self.graph.outputs(node)
        return list(found.values())

    def _is_spoiled(self, key: int) -> bool:
        return not math.isfinite(self.size(key) or 0.0)

    def _join(self, start: int, end: int) -> None:
        if (start, end) in self.births:
            self.path.add((start, end))
            return
        way = (
            walks.route(start, end, self.inputs, self._is_spoiled)[::-1]
            or walks.route(start, end, self.inputs, lambda _: True)[::-1]
            or walks.route(start, end, self.outputs, lambda _: True)
        )
        self.path.update(pairwise(way))


def _story(graph: Graph, failure: Failure | None, roots: list[Node]) -> list[Node]:
    """The nodes that the diagnosis names, from cause to symptom."""
    if failure is None:
        return []
    story = [site.node for site in failure.sites if site and site.node]
    del story[_MOST_STEPS // 2 : -_MOST_STEPS // 2]
    culprit = failure.culprit.node if failure.culprit else None
    if culprit and culprit not in story:
        story.insert(0, culprit)
    if failure.node and failure.node not in story:
        chain = list(ancestry(graph, failure.node))[::-1]
        if culprit in chain:  # the failing node is part of the culprit's derivative
            after = story.index(culprit) + 1
            story[after:after] = chain[chain.index(culprit) + 1 :]
        else:
            story.append(failure.node)
    if story and len(roots) == 1 and failure.diagnosis.kind == "forward-nonfinite":
        story.append(roots[0])
    return story
