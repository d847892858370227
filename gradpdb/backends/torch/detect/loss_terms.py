"""Read the weights of a loss's terms from its graph. One that is turned up makes no spike."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..compat import autodiff, dispatch, memory
from ..compat.saved import SavedValues
from ..tensors import quiet

_MOST_NODES = 32
#: A loss counts as unchanged once this many in a row have come after the same number of nodes.
_SETTLED = 8
#: A loss is put together from its terms by these, and by products with one number.
_JOINING = frozenset(map(autodiff.node_class, ("Add", "Sub", "Neg", "Sum", "Mean", "Div")))
_PRODUCT = autodiff.node_class("Mul")

#: The weight of each term of a loss.
Terms = tuple[float, ...]


class TermReader:
    """For the backward calls of one run. It skips a loss that has no weights and has not changed.

    To walk even a few nodes is a good part of what the spike check adds to a small step.
    """

    def __init__(self) -> None:
        self._terms: Terms = ()
        self._has_met_product = False
        self._place: int | None = None
        self._start = self._alike = 0

    def begin_step(self) -> None:
        self._start = autodiff.nodes_made()

    def read(self, roots: Sequence[Any]) -> Terms:
        """Before the backward pass, which frees the weights."""
        with dispatch.no_torch_function():
            nodes = [root.grad_fn for root in roots if isinstance(root, Tensor)]
        place = None  # a new term or weight takes a new node, and so moves the loss
        if len(nodes) == 1 and nodes[0] is not None and not self._has_met_product:
            place = autodiff.sequence_number(nodes[0]) - self._start
            self._start += place
        if place != self._place or place is None:
            self._place, self._alike = place, 0
        if self._alike < _SETTLED:
            self._alike += 1
            self._terms = self._walk(nodes)
        return self._terms

    def _walk(self, roots: list[Any]) -> Terms:
        terms: list[float] = []
        waiting = [(root, 1.0) for root in roots]
        room = _MOST_NODES
        while waiting and room:
            room -= 1
            node, weight = waiting.pop()
            cls = type(node)
            self._has_met_product |= cls is _PRODUCT
            if cls in _JOINING:
                for earlier, _ in node.next_functions[::-1]:
                    if earlier is not None:
                        waiting.append((earlier, weight))
            elif cls is _PRODUCT and (weighted := _weighted_by(node)):
                waiting += [(each, weight * factor) for each, factor in reversed(weighted)]
            else:
                terms.append(weight)
        return tuple(terms)


def _weighted_by(product: Any) -> list[tuple[Any, float]]:
    """The terms that it multiplies by constants, each with its constant."""
    factors = _factors_of(product)
    earlier = [each for each, _ in product.next_functions if each is not None]
    if len(factors) > 1:  # a vector of weights, for terms that were stacked
        is_stack = type(earlier[0]).__name__ == "StackBackward0"
        earlier = [each for each, _ in earlier[0].next_functions] if is_stack else []
    else:
        factors *= len(earlier)
    return list(zip(earlier, factors, strict=True)) if len(earlier) == len(factors) else []


def _factors_of(product: Any) -> list[float]:
    """The few constants that it multiplies by. Those on a device are not read, which would wait."""
    with quiet():
        saved = [each for each in SavedValues(product).tensors().values() if each is not None]
        if len(saved) != 1 or saved[0].numel() > _MOST_NODES or not memory.is_dense(saved[0]):
            return []
        values = saved[0].flatten().tolist() if saved[0].is_cpu else [1.0] * saved[0].numel()
        return [float(abs(each)) for each in values]
