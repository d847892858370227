"""Follow non-finite gradients through one backward pass, from node hooks."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import frames
from ....explain import rules
from ....model import Gradients
from ....model.findings import values as v
from ..compat import autodiff, memory
from ..compat.saved import SavedValues
from ..provenance import taint
from ..provenance.reading import Operand
from ..provenance.taint import BadOperand
from ..record.holding import hold_tensor
from ..record.links import Link, urgency
from ..record.recording import recording
from ..record.taints import Part
from ..tensors import (
    FLOAT8,
    FLOATS,
    INF,
    PLAIN_TYPES,
    all_kinds_of,
    bad_mask,
    extremes,
    first_index,
    floats,
    kinds_between,
    kinds_of,
)
from .derivatives import NodeRun, link_at
from .late_nodes import LateNode, Window
from .slot_sizes import SlotSizes

#: A gradient this large may overflow when it is added to others.
_LARGE = {dtype: torch.finfo(dtype).max / 256 for dtype in FLOATS}
#: One this large is worth checking every node for.
_STEEP = 1e6
#: Below this, the squares in a float32 norm may have underflowed.
_FAINT = 1e-15
_norm = torch.linalg.vector_norm

Edge = tuple[Any, int]


class Share(NamedTuple):
    """A gradient on its way along an edge. Only bad ones and very large ones are remembered."""

    node: Any
    parts: list[Part]
    peak: float
    held: Any


class GradientFlow:
    """What the hooks of one pass have seen of its gradients."""

    def __init__(self, call: frames.Snapshot | None, targets: set[Edge]) -> None:
        self.call = call
        #: Edges whose gradient is a result of the pass, and is looked at when it ends.
        self.targets = targets
        self.shares: dict[Any, dict[int, list[Share]]] = {}
        self.sizes: dict[Any, float] = {}
        #: Only where a check needs more than each node's total.
        self.slots: SlotSizes | None = None
        self.grads: dict[Any, Gradients] = {}
        #: Nodes where something happened, for as long as the bad value that it made lives.
        self.events: weakref.WeakValueDictionary[Any, Link] = weakref.WeakValueDictionary()
        #: The storages of bad gradients that a nested pass gave to a node of this one.
        self.handed_on: set[int] = set()
        #: Whether any gradient so far may have been bad or very large.
        self.is_alert = False
        #: Set once a gradient is on an accelerator. The nodes that it has let go of are `unread`.
        self.window: Window | None = None
        self.unread: list[LateNode] = []
        #: The seeds that wait with them, each with its edge.
        self.unread_seeds: list[tuple[Edge, Tensor]] = []
        #: The derivatives of views that have no hook. A share goes straight through those.
        self.passed_over: set[Any] = set()
        #: Whether every node has been checked from the start.
        self.sees_all = True
        #: The history of the newest bad gradient.
        self.latest: Link | None = None

    def is_calm(self, node: Any, grad_in: Sequence[Any], grad_out: Sequence[Any]) -> bool:
        """The quick test after a node has run: plain gradients on the CPU, of ordinary size."""
        total = 0.0
        sizes: list[float | None] = []
        for grad in grad_in:
            if grad is None:
                sizes.append(None)
            else:
                if type(grad) not in PLAIN_TYPES or not (
                    grad.is_cpu and memory.is_surely_dense(grad)
                ):
                    return False
                limit = _LARGE.get(grad.dtype)
                if (
                    limit is None
                    or grad.dtype in FLOAT8
                    or not (size := _norm(grad).item()) < limit
                ):
                    return False
                size = size if size > _FAINT else _wide_norm(grad)
                total = math.hypot(total, size)
                sizes.append(size)
        self.sizes[node] = total
        if self.slots is not None:
            self.slots.note(node, sizes, grad_in, grad_out)
        if total > _STEEP:
            self.is_alert = True
        return True

    def observe(self, node: Any, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> None:
        """After a node has run. Call it under `quiet`."""
        readable = list(map(floats, grad_in))
        dense = [tensor for tensor in readable if tensor is not None]
        if any(map(recording.checks.is_deferred, dense)):
            self.is_alert, self.window = True, Window()
            self.window.add(self.unread, node, grad_in, grad_out)
            return
        if self.is_calm(node, readable, grad_out):
            self._consumed(node)
            return
        self.is_alert = True
        run = LateNode(node, grad_in, grad_out, SavedValues(node).tensors())
        self._note_sizes(run, readable, list(map(_wide_norm, dense)))
        ends = [(low.item(), high.item()) for low, high in map(extremes, dense)]
        self._settle(NodeRun(run, self.events, is_late=False), ends)

    def catch_up(self) -> None:
        """Look at the nodes that ran on an accelerator. Call it under `quiet`."""
        if self.window is None:
            return
        while self.unread_seeds:
            self.seed(*self.unread_seeds.pop(0))
        self.window.let_go()
        runs = self.unread[:]
        del self.unread[: len(runs)]
        for run, norms in zip(runs, self.window.read(runs), strict=True):
            ends = [(each.extent.low, each.extent.high) for each in run.measured]
            # Where the squares left the range of their dtype, the largest element stands in.
            sizes = [
                norm if _FAINT < norm < math.inf else max(-low, high)
                for norm, (low, high) in zip(norms, ends, strict=True)
            ]
            self._note_sizes(run, run.grad_in, sizes)
            if run.node in self.passed_over:  # it was hooked after all, for a prompt
                continue
            dtypes = [each.dtype for each in run.grad_in if each is not None]
            if all(max(-a, b) < _LARGE[t] for (a, b), t in zip(ends, dtypes, strict=True)):
                self._consumed(run.node)
            else:
                self._settle(NodeRun(run, self.events, is_late=True), ends)

    def _note_sizes(self, run: LateNode, grad_in: Sequence[Any], sizes: list[float]) -> None:
        """`sizes` has one for each gradient that is not None."""
        self.sizes[run.node] = math.hypot(*sizes)
        if self.slots is not None:
            left = iter(sizes)
            by_slot = [None if each is None else next(left) for each in grad_in]
            self.slots.note(run.node, by_slot, grad_in, run.grad_out, run.saved)

    def _consumed(self, node: Any) -> dict[int, list[Share]]:
        shares = self.shares.pop(node, {})
        if kept := {slot: each for slot, each in shares.items() if (node, slot) in self.targets}:
            self.shares[node] = kept
        return shares

    def _settle(self, event: NodeRun, ends: list[tuple[float, float]]) -> None:
        """`ends` has the least and the greatest element of each gradient that the node gave."""
        node = event.node
        shares = self._consumed(node)
        sources: list[BadOperand] | None = None
        measured = iter(ends)
        for slot, (operand, edge) in enumerate(
            zip(event.grad_in, node.next_functions, strict=False)
        ):
            if operand is None:
                continue
            low, high = next(measured)
            kinds, peak = kinds_between(low, high), max(-low, high)
            parts: list[Part] = []
            if kinds:
                sources = self._sources(event, shares) if sources is None else sources
                parts = self._handed_on(node, operand) or event.explain(slot, kinds, sources)
                self.latest = parts[0].link
            if edge[0] is not None and (kinds or peak >= _LARGE[operand.geometry.dtype]):
                self._send(edge, node, parts, peak, operand.get())
        if sources is not None:
            self.grads[node] = event.held()

    def _send(
        self, edge: Edge, node: Any, parts: list[Part], peak: float, tensor: Tensor | None
    ) -> None:
        """Leave a node's share where the next hook, or the end of the pass, will look for it."""
        while (view := edge[0]) in self.passed_over:
            parts = [Part(link, _rearranged(view, mask)) for link, mask in parts]
            edge, tensor = view.next_functions[0], _rearranged(view, tensor)
        share = Share(node, parts, peak, None if tensor is None else hold_tensor(tensor))
        self.shares.setdefault(edge[0], {}).setdefault(edge[1], []).append(share)

    def _handed_on(self, node: Any, operand: Operand) -> list[Part]:
        """A nested pass, as under reentrant checkpointing, may have followed it this far."""
        if not isinstance(node, autodiff.PythonNode) or (known := operand.record.taint) is None:
            return []
        self.handed_on.add(operand.record.key)
        tensor = operand.get_bad()
        bad = None if tensor is None else bad_mask(tensor)
        return list(known.parts(operand.geometry, operand.size, bad))

    def _sources(self, event: NodeRun, shares: dict[int, list[Share]]) -> list[BadOperand]:
        sources = []
        for slot, operand in enumerate(event.grad_out):
            if operand is None:
                continue
            tensor, own = operand.get(), shares.get(slot, [])
            if tensor is None:
                parts = [Part(link) for share in own for link, _ in share.parts]
                # Its values are gone; several very large shares may have overflowed.
                if (
                    not parts
                    and sum(each.peak for each in own) > torch.finfo(operand.geometry.dtype).max
                ):
                    parts = [Part(self._overflow(own, None, None))]
            elif kinds_of(tensor):
                known = operand.record.taint
                parts = self.arriving(tensor, own)
                if not parts and known is not None:  # the seed, or a nested pass's result
                    parts = known.parts(operand.geometry, operand.size, bad_mask(tensor))
                if not parts:
                    bad = bad_mask(tensor)
                    link = link_at(
                        v.Hooked if self.sees_all else v.Unexplained, event.node, self.events
                    )
                    parts = [Part(link.locate(tensor, bad), bad)]
            else:
                continue
            sources += [BadOperand(slot, tensor, parts)] if parts else []
        return sources

    def seed(self, edge: Edge, tensor: Tensor) -> None:
        """Look at a gradient that the caller handed in."""
        if not all_kinds_of(tensor):
            return
        bad = bad_mask(tensor)
        link = Link(v.Seeded, "backward", self.call, 0).locate(tensor, bad)
        parts = [p for p in taint.parts_of(tensor, bad) if not p.link.innocent] or [Part(link, bad)]
        self._send(edge, None, parts, math.inf, None)

    def arriving(self, tensor: Tensor, shares: list[Share], added: bool = False) -> list[Part]:
        """The histories of the bad elements in a sum of shares. Empty if they explain none.

        With `added`, the sum includes a gradient from an earlier pass.
        """
        left = bad_mask(tensor)
        given = sorted((p for share in shares for p in share.parts), key=lambda p: urgency(p[0]))
        parts = []
        for link, mask in given:
            # A hook may have reshaped the gradient, and a sparse one has other elements.
            mask = left if mask is None or mask.shape != left.shape else mask.to(left.device) & left
            if mask.any():
                parts.append(Part(link, mask))
                left = left & ~mask
        if left.any():
            large = [share for share in shares if not share.parts]
            if large and (added or len(shares) > 1 or not given):
                parts.append(Part(self._overflow(large, tensor, left), left))
            elif given:
                parts.append(Part(given[0].link, left))
        return parts

    def _overflow(self, shares: list[Share], tensor: Tensor | None, mask: Tensor | None) -> Link:
        """Blame the share at which the running sum left the finite range."""
        amounts, is_exact = [share.peak for share in shares], False
        if tensor is not None and mask is not None:
            held = (share.held and share.held.tensor() for share in shares)
            whole = [each for each in held if each is not None and each.shape == tensor.shape]
            if is_exact := len(whole) == len(shares):
                amounts = [each[first_index(mask)].real.item() for each in whole]
        largest = torch.finfo(tensor.dtype).max if tensor is not None and is_exact else math.inf
        position = rules.overflowing_share(amounts, largest)
        link = link_at(v.Summed, shares[position].node, self.events).locate(tensor, mask)
        link.kinds = link.kinds or INF
        if abs(sum(amounts[: position + 1])) > largest:
            link.element.operands = (sum(amounts[:position]), amounts[position])
        return link


def _rearranged(view: Any, tensor: Tensor | None) -> Tensor | None:
    """What the derivative of a view makes of a gradient, or of a mask of one."""
    try:
        return None if tensor is None else view(tensor)
    except (RuntimeError, IndexError):  # they are the values of a sparse or a batched gradient
        return None


def _wide_norm(tensor: Tensor) -> float:
    """Scaled by the largest element: in float32, squares overflow at 1e19 and vanish at 1e-23."""
    low, high = extremes(tensor)
    peak = max(-low.item(), high.item())
    if not 0 < peak < math.inf:
        return abs(peak)
    wide = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    return peak * _norm(wide / peak).item()
