"""Read the weights of a loss's terms from its graph. One that is turned up makes no spike.

This runs in every watched step, of which each call into torch is a measurable share.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..compat import autodiff, dispatch, memory
from ..compat.saved import saved_other, saved_self
from ..tensors import PLAIN_TYPES, quiet

_MOST_NODES = 32
#: A loss is put together from its terms by these, and by products with one number.
_JOINING = frozenset(map(autodiff.node_class, ("Add", "Sub", "Neg", "Sum", "Mean", "Div")))
_PRODUCT = autodiff.node_class("Mul")

#: The weight of each term of a loss.
Terms = tuple[float, ...]


def terms_of(roots: Sequence[Any]) -> Terms:
    """Call it before the backward pass, which frees the weights."""
    terms: list[float] = []
    with quiet() if dispatch.mode_count() else dispatch.no_torch_function():
        waiting = [(root.grad_fn, 1.0) for root in roots if isinstance(root, Tensor)]
        room = _MOST_NODES
        while waiting and room:
            room -= 1
            node: Any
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


def _weighted_by(product: Any, weight: float) -> list[tuple[Any, float]]:
    """The terms that it multiplies by constants, last first, each with its whole weight.

    A constant on a device is not read, which would wait.
    """
    (first, _), (second, _) = product.next_functions
    if first is not None and second is not None:
        return []
    term, constant = (
        (second, saved_self(product)) if first is None else (first, saved_other(product))
    )
    if type(constant) not in PLAIN_TYPES:
        return []
    if not constant.ndim or constant.numel() == 1:
        return [(term, weight * abs(constant.item()) if constant.is_cpu else weight)]
    # A vector of weights, for stacked terms.
    edges = term.next_functions if type(term).__name__ == "StackBackward0" else ()
    if len(edges) != constant.numel() or len(edges) > _MOST_NODES or not memory.is_dense(constant):
        return []
    factors = constant.flatten().tolist() if constant.is_cpu else [1.0] * len(edges)
    pairs = zip(edges, factors, strict=True)
    return [(each, weight * abs(factor)) for (each, _), factor in pairs][::-1]
