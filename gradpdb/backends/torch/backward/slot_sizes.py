"""The norm of each gradient that each node gave, for the checks that ask where one died or grew."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import frames
from ..compat import autodiff
from ..compat.saved import SavedValues
from ..record import ops
from ..record.gauges import norms_of, read
from ..record.sightings import Sighting
from ..record.sizes import Standout, standout_in
from ..tensors import element, floats, quiet

_MOST_STEEP = 64
_SMALL, _STRIDED = 32 << 10, torch.strided
#: Their derivatives hand the whole gradient on, so they need no measuring.
_HAND_ON = ops.RESHAPES | {"add", "sub", "neg", "sum", "select", "slice", "split", "unbind"}
_hands_on: dict[type, bool] = {}


class Steep(NamedTuple):
    """The largest element of a gradient, and what the node had saved at that place."""

    standout: Standout
    operands: tuple[Any, ...]


class SlotSizes:
    """Those of one backward pass."""

    def __init__(self, every_node: bool, notable: dict[type, float]) -> None:
        #: Otherwise the nodes that only hand their gradient on may be missing.
        self.every_node = every_node
        #: By the class of node: the norm beyond which its gradients are looked into.
        self._notable = notable
        #: For each node, one for each of its edges; None where it gave no gradient.
        self.norms: dict[Any, list[float | None]] = {}
        #: The nodes that gave only zeros, and had been given only zeros.
        self.unfed: set[Any] = set()
        self.steep: dict[tuple[Any, int], Steep] = {}
        self._aside: list[tuple[Any, tuple[Any, ...]]] = []
        self._room = frames.store.budget.limit // 2

    def needs(self, nodes: list[Any]) -> list[Any]:
        """Those that must be measured, if nothing else is looking at them."""
        needed = []
        for node in nodes:
            if (rests := _hands_on.get(type(node))) is None:
                is_leaf = type(node) is autodiff.AccumulateGrad
                rests = _hands_on[type(node)] = is_leaf or ops.built_in_name(node) in _HAND_ON
            if not rests:
                needed.append(node)
        return needed

    def put_aside(self, grad_in: tuple[Any, ...]) -> bool:
        """Keep the running node's gradients unmeasured, if they are small. Few are ever needed."""
        size = 0
        for each in grad_in:
            if each is not None:
                if type(each) is not Tensor or each.layout is not _STRIDED:
                    return False
                size += each.nbytes
        if size > _SMALL or size > self._room:
            return False
        self._room -= size
        self._aside.append((autodiff.current_node(), grad_in))
        return True

    def catch_up(self) -> None:
        """Measure what was put aside. Call it under `quiet`."""
        aside, self._aside = self._aside, []
        tensors = [each for _, grad_in in aside for each in grad_in if each is not None]
        norms = iter(read(norms_of(tensors)))
        for node, grad_in in aside:
            sizes = [None if each is None else next(norms) for each in grad_in]
            self.note(node, sizes, grad_in, (), saved={})

    def forget(self) -> None:
        self._aside = []

    def note(
        self,
        node: Any,
        norms: list[float | None],
        grad_in: Sequence[Any],
        grad_out: Sequence[Any],
        saved: dict[str, Any] | None = None,
    ) -> None:
        """Values are tensors or sightings. Without `saved`, the node has not been freed yet."""
        self.norms[node] = norms
        largest = self.largest(node)
        if not largest and self.every_node:
            with quiet():
                given = [_tensor(each) for each in grad_out if each is not None]
                if all(each is not None and not each.any() for each in given):
                    self.unfed.add(node)
        elif largest > self._notable.get(type(node), math.inf) and len(self.steep) < _MOST_STEEP:
            with quiet():
                kept = SavedValues(node).tensors() if saved is None else saved
                self._look_into(node, grad_in, [_tensor(each) for each in kept.values()])

    def largest(self, node: Any) -> float:
        return max(filter(None, self.norms[node]), default=0.0)

    def _look_into(self, node: Any, grad_in: Sequence[Any], saved: list[Tensor | None]) -> None:
        for slot, gradient in enumerate(map(_tensor, grad_in)):
            if gradient is not None:
                found = standout_in(gradient)
                alike = [each for each in saved if each is not None]
                if not ops.is_pointwise(ops.built_in_name(node) or ""):
                    alike = []
                operands = (element(each, found.at, gradient.shape) for each in alike)
                self.steep[node, slot] = Steep(found, tuple(x for x in operands if x is not None))


def _tensor(value: object) -> Tensor | None:
    return floats(value.tensor() if isinstance(value, Sighting) else value)


def shares_into(nodes: list[Any]) -> dict[Any, list[tuple[Any, int]]]:
    """For each node, the nodes that send it a gradient, each with the slot of that edge."""
    shares: dict[Any, list[tuple[Any, int]]] = {node: [] for node in nodes}
    for node in nodes:
        for slot, (earlier, _) in enumerate(node.next_functions):
            if earlier is not None:
                shares[earlier].append((node, slot))
    return shares
