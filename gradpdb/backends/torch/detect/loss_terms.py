"""Read the weights of a loss's terms from its graph. One that is turned up makes no spike.

This runs in every watched step, of which each call into torch is a measurable share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..compat import autodiff, dispatch, memory
from ..compat.saved import saved_other, saved_self
from ..tensors import PLAIN_TYPES, quiet

_MOST_NODES = 32
#: A loss is put together from its terms by these, and by products with one number.
_JOINING = frozenset(map(autodiff.node_class, ("Add", "Sub", "Neg", "Sum", "Mean", "Div")))
_PRODUCT = autodiff.node_class("Mul")


@dataclass
class _UnreadWeight:
    """One with a factor on a device. To read that would wait, so only a suspected spike does."""

    rest: "_Weight"
    #: A copy, since the program may change its own in place.
    factor: Tensor

    def __mul__(self, number: float) -> "_UnreadWeight":
        return _UnreadWeight(self.rest * number, self.factor)

    def __float__(self) -> float:
        with quiet():
            return float(self.rest) * abs(self.factor.item())


_Weight = float | _UnreadWeight
#: The weight of each term of a loss. `float` gives its value.
Terms = tuple[_Weight, ...]


def terms_of(roots: Sequence[Any]) -> Terms:
    """Call it before the backward pass, which frees the weights."""
    terms: list[_Weight] = []
    with quiet() if dispatch.mode_count() else dispatch.no_torch_function():
        waiting: list[tuple[Any, _Weight]]
        waiting = [(root.grad_fn, 1.0) for root in roots if isinstance(root, Tensor)]
        room = _MOST_NODES
        while waiting and room:
            room -= 1
            node, weight = waiting.pop()
            if type(node) in _JOINING:
                for earlier, _ in node.next_functions[::-1]:
                    if earlier is not None:
                        waiting.append((earlier, weight))
            elif type(node) is _PRODUCT and (parts := _weighted_by(node, weight)):
                waiting += parts
            else:
                terms.append(weight)
    return tuple(terms)


def _weighted_by(product: Any, weight: _Weight) -> list[tuple[Any, _Weight]]:
    """The terms that it multiplies by constants, last first, each with its whole weight."""
    (first, _), (second, _) = product.next_functions
    if first is not None and second is not None:
        return []
    term, constant = (
        (second, saved_self(product)) if first is None else (first, saved_other(product))
    )
    if type(constant) not in PLAIN_TYPES:
        return []
    if not constant.ndim or constant.numel() == 1:
        if constant.is_cpu:
            return [(term, weight * abs(constant.item()))]
        return [(term, _UnreadWeight(weight, constant.clone()))]
    # A vector of weights, for stacked terms.
    edges = term.next_functions if type(term).__name__ == "StackBackward0" else ()
    if len(edges) != constant.numel() or len(edges) > _MOST_NODES or not memory.is_dense(constant):
        return []
    if constant.is_cpu:
        weights = [weight * abs(factor) for factor in constant.flatten().tolist()]
    else:
        weights = [_UnreadWeight(weight, factor) for factor in constant.flatten().clone()]
    return [(each, own) for (each, _), own in zip(edges, weights, strict=True)][::-1]
