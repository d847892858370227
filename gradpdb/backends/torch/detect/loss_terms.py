"""Read the weights of a loss's terms from its graph. One that is turned up makes no spike."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..compat import autodiff, dispatch, memory
from ..compat.saved import SavedValues, saved_other
from ..tensors import quiet

_MOST_NODES = 32
#: A loss counts as unchanged once this many in a row have come after the same number of nodes.
_SETTLED = 8
#: A loss is put together from its terms by these, and by products with one number.
_JOINING = frozenset(map(autodiff.node_class, ("Add", "Sub", "Neg", "Sum", "Mean", "Div")))
_PRODUCT = autodiff.node_class("Mul")

#: The weight of each term of a loss.
Terms = tuple[float, ...]
#: From a loss's node to an earlier one: which of `next_functions` to take at each.
_Path = tuple[int, ...]


class TermReader:
    """For the backward calls of one run. Of a loss that has not changed, it reads only the weights.

    To walk even a few nodes is a good part of what the spike check adds to a small step.
    """

    def __init__(self) -> None:
        self._terms: Terms = ()
        #: The products that the last walk took for weights, each with its factors.
        self._weights: list[tuple[_Path, list[float]]] = []
        #: How many nodes the step made before the loss's, and the class of that one.
        self._place: tuple[int, type] | None = None
        self._start = self._alike = 0

    def begin_step(self) -> None:
        self._start = autodiff.nodes_made()

    def read(self, roots: Sequence[Any]) -> Terms:
        """Before the backward pass, which frees the weights."""
        with dispatch.no_torch_function():
            nodes = [root.grad_fn for root in roots if isinstance(root, Tensor)]
        place = None  # a new term or weight takes a new node, and so moves the loss
        if len(nodes) == 1 and nodes[0] is not None:
            place = autodiff.sequence_number(nodes[0]) - self._start, type(nodes[0])
            self._start += place[0]
        if place != self._place or place is None:
            self._place, self._alike = place, 0
        if self._alike >= _SETTLED and self._weights and not self._weighs_alike(nodes[0]):
            self._alike = 0
        if self._alike < _SETTLED:
            self._alike += 1
            self._terms = self._walk(nodes)
        return self._terms

    def _weighs_alike(self, root: Any) -> bool:
        """The usual weight is one number, which is read directly if no mode would see that."""
        is_seen = dispatch.mode_count() or dispatch.has_function_mode()
        for path, factors in self._weights:
            node = root
            try:
                for slot in path:
                    node = node.next_functions[slot][0]
            except (AttributeError, IndexError):  # the graph ends sooner
                return False
            if type(node) is not _PRODUCT:
                return False
            other: Any = None if is_seen else saved_other(node)
            is_number = type(other) is Tensor and other.is_cpu and not other.ndim
            if factors != ([abs(other.item())] if is_number else _factors_of(node)):
                return False
        return True

    def _walk(self, roots: list[Any]) -> Terms:
        terms: list[float] = []
        waiting: list[tuple[Any, _Path, float]] = [(root, (), 1.0) for root in roots]
        self._weights = []
        room = _MOST_NODES
        while waiting and room:
            room -= 1
            node, path, weight = waiting.pop()
            parts = []
            if type(node) in _JOINING:
                parts = _earlier(node, path, 1.0)
            elif type(node) is _PRODUCT:
                factors = _factors_of(node)
                if parts := _weighted_by(node, path, factors):
                    self._weights.append((path, factors))
            waiting += [(each, way, weight * factor) for each, way, factor in reversed(parts)]
            if not parts:
                terms.append(weight)
        return tuple(terms)


def _factors_of(product: Any) -> list[float]:
    """The few constants that it multiplies by. Those on a device are not read, which would wait."""
    with quiet():
        saved = [each for each in SavedValues(product).tensors().values() if each is not None]
        if len(saved) != 1 or saved[0].numel() > _MOST_NODES or not memory.is_dense(saved[0]):
            return []
        values = saved[0].flatten().tolist() if saved[0].is_cpu else [1.0] * saved[0].numel()
        return [float(abs(each)) for each in values]


def _earlier(node: Any, path: _Path, factor: float) -> list[tuple[Any, _Path, float]]:
    edges = enumerate(node.next_functions)
    return [(each, (*path, slot), factor) for slot, (each, _) in edges if each is not None]


def _weighted_by(product: Any, path: _Path, factors: list[float]) -> list[tuple[Any, _Path, float]]:
    """The terms that it multiplies by these constants, each with its own."""
    if len(factors) < 2:
        return _earlier(product, path, factors[0]) if factors else []
    stack, path, _ = _earlier(product, path, 1.0)[0]  # a vector of weights, for stacked terms
    edges = stack.next_functions if type(stack).__name__ == "StackBackward0" else ()
    if len(edges) != len(factors):
        return []
    return [(each, (*path, slot), factors[slot]) for slot, (each, _) in enumerate(edges)]
