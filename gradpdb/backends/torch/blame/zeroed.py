"""A leaf's gradient is exactly zero: find the node that was given one and passed none on."""

from collections import deque
from typing import Any

from ..backward.slot_sizes import SlotSizes
from ..compat import autodiff
from ..record import node_stacks, ops
from .no_gradient import Cause
from .places import op_of

#: What these give one operand is the gradient times the other.
_PRODUCTS = frozenset(
    ("mul", "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution", "addcmul")
)
#: The ops and slots whose operand is only added to the result.
_OFFSETS = frozenset(
    (
        *(("add", 0), ("add", 1), ("sub", 0), ("sub", 1), ("addmm", 0), ("convolution", 2)),
        *(("native_layer_norm", 2), ("native_batch_norm", 2), ("native_group_norm", 2)),
    )
)
Shares = dict[Any, list[tuple[Any, int]]]


class Zeros:
    """The zero gradients of one finished pass."""

    def __init__(self, sizes: SlotSizes, shares: Shares) -> None:
        self._sizes, self._shares = sizes, shares
        self._causes: dict[Any, Cause | None] = {}

    def cause_of(self, leaf: Any) -> Cause | None:
        """Given the leaf's node."""
        cause = self._search(leaf)
        return cause and cause._replace(is_harmless=self._is_offset(leaf))

    def _is_offset(self, node: Any) -> bool:
        """Whether it is only ever added to results that do get a gradient."""
        for user, slot in self._shares[node]:
            name = ops.built_in_name(user)
            if name in ops.RESHAPES or name == "to_copy":
                if not self._is_offset(user):
                    return False
            elif (name, slot) not in _OFFSETS or not self._was_fed(user):
                return False
        return bool(self._shares[node])

    def _search(self, leaf: Any) -> Cause | None:
        """Nodes that an earlier call has walked are not walked again."""
        waiting, seen = deque([leaf]), {leaf}
        found: list[Cause] = []
        while waiting:
            node = waiting.popleft()
            if node in self._causes:
                found += filter(None, [self._causes[node]])
                continue
            live = [user for user, slot in self._shares[node] if self._norm(user, slot)]
            if len(live) > 1:
                found += filter(
                    None, [_cause(max(live, key=autodiff.sequence_number), "cancelled")]
                )
            for user, slot in () if live else self._shares[node]:
                if user not in self._sizes.norms:  # it did not run
                    continue
                if self._was_fed(user):
                    found += filter(None, [self._zeroed_by(user, slot)])
                elif user not in seen:
                    seen.add(user)
                    waiting.append(user)
        # A zero operand is as a rule the effect of a dead unit, which other paths show.
        cause = min(found, key=lambda each: each.how == "product", default=None)
        if len(set(map(Cause.line, found))) <= 1:
            self._causes.update(dict.fromkeys(seen, cause))
        return cause

    def _norm(self, node: Any, slot: int) -> float | None:
        norms = self._sizes.norms.get(node, ())
        return norms[slot] if slot < len(norms) else None

    def _was_fed(self, node: Any) -> bool:
        shares = self._shares[node]
        if node in self._sizes.unfed:
            return False
        return not shares or any(self._norm(user, slot) for user, slot in shares)

    def _zeroed_by(self, node: Any, slot: int) -> Cause | None:
        if self._norm(node, slot) is None and isinstance(node, autodiff.PythonNode):
            return _cause(node, "none")
        name = ops.built_in_name(node)
        if name not in _PRODUCTS:
            return _cause(node, "flat")
        # Dead units give zeros to the layer after them, even if nothing before them is trained.
        others = [each for n, (each, _) in enumerate(node.next_functions) if n != slot]
        for other in filter(None, others):
            while ops.built_in_name(other) in ops.RESHAPES and other.next_functions[0][0]:
                other = other.next_functions[0][0]
            is_relu = ops.built_in_name(other) == "relu" and other in self._sizes.norms
            if is_relu and not self._sizes.largest(other) and self._was_fed(other):
                return _cause(other, "flat")
        return _cause(node, "product")


def _cause(node: Any, how: Any) -> Cause | None:
    token, snapshot = node_stacks.token_of(node), node_stacks.own_snapshot(node)
    if token is None or token.region is not None or snapshot is None:
        return None  # compiled code is one node, with no lines
    if "Checkpoint" in node.name():
        return None
    return Cause(how, op_of(node), snapshot.lasting(), frozenset({f"zeroed-{how}"}))
