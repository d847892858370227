"""Follow non-finite gradients through one backward pass, from node hooks."""

import math
import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import frames
from ...model import Absent, Gradients
from . import checks, history, ops, private, taint, tokens
from .checks import Operand
from .holding import hold_tensor
from .taint import Link, Part, Passage, Source, What
from .tensors import (
    FLOATS,
    INF,
    NAN,
    broadcasts,
    dtype_name,
    element,
    extremes,
    first_index,
    floats,
    kinds_between,
    kinds_of,
)

#: A gradient this large may overflow when it is added to others.
_LARGE = {dtype: torch.finfo(dtype).max / 256 for dtype in FLOATS}
_SMALLEST_HALF = 6e-8
_norm = torch.linalg.vector_norm

Edge = tuple[Any, int]


class Share(NamedTuple):
    """A gradient on its way along an edge. Only bad ones and very large ones are remembered."""

    node: Any
    parts: list[Part]
    peak: float
    held: Any


class _Event(NamedTuple):
    node: Any
    grad_in: list[Operand | None]
    grad_out: list[Operand | None]
    saved: dict[str, Operand]
    packed: bool


class Flow:
    def __init__(self, call: frames.Snapshot | None, targets: set[Edge]) -> None:
        self.call = call
        #: Edges whose gradient is a result of the pass, and is looked at when it ends.
        self.targets = targets
        self.shares: dict[Any, dict[int, list[Share]]] = {}
        self.sizes: dict[Any, float] = {}
        self.grads: dict[Any, Gradients] = {}
        #: Nodes where something happened, for as long as the bad value that it made lives.
        self.events: weakref.WeakValueDictionary[Any, Link] = weakref.WeakValueDictionary()
        #: The storages of bad gradients that a nested pass gave to a node of this one.
        self.handed_on: set[int] = set()
        #: Whether any gradient so far may have been bad or very large.
        self.is_alert = False
        #: The history of the newest bad gradient.
        self.latest: Link | None = None

    def is_calm(self, node: Any, grad_in: tuple[Any, ...]) -> bool:
        """The quick test after a node has run: plain gradients on the CPU, of ordinary size."""
        if self.is_alert or checks.forced:
            return False
        total = 0.0
        for grad in grad_in:
            if grad is not None:
                if type(grad) is not Tensor or not private.is_dense_on_cpu(grad):
                    return False
                limit = _LARGE.get(grad.dtype)
                if limit is None or not (size := _norm(grad).item()) < limit:
                    return False
                total = math.hypot(total, size)
        self.sizes[node] = total
        return True

    def observe(self, node: Any, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> None:
        """After a node has run. Call it under `quiet`."""
        total, calm = 0.0, True
        for grad in grad_in:
            if grad is None:
                continue
            if not (type(grad) is Tensor and grad.dtype in FLOATS and private.is_dense(grad)):
                grad = floats(grad)
                if grad is None:
                    continue
            if checks.forced or not grad.is_cpu:
                self._defer(node, grad_in, grad_out)
                return
            size = _norm(grad).item()
            total = math.hypot(total, size)
            calm = calm and size < _LARGE[grad.dtype]
        self.sizes[node] = total
        if calm:
            if self.shares:
                self._consumed(node)
            return
        self.is_alert = True
        if checks.waiting:
            checks.flush()
        event = self._event(node, grad_in, grad_out, deferred=False)
        self._settle(
            event, [number.item() for number in self._measure(event, False)], can_rerun=True
        )

    def _defer(self, node: Any, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> None:
        self.is_alert = True
        event = self._event(node, grad_in, grad_out, deferred=True)
        checks.later(self._measure(event, True), partial(self._settle, event, can_rerun=False))

    def _event(self, node: Any, grad_in: Any, grad_out: Any, deferred: bool) -> _Event:
        def operand(name: str, value: Any) -> Operand | None:
            tensor = floats(value)
            return None if tensor is None else Operand(name, tensor, deferred)

        reader = private.Saved(node)
        saved = {name: operand(name, value) for name, value in reader.tensors().items()}
        return _Event(
            node,
            [operand(f"grad_in[{i}]", grad) for i, grad in enumerate(grad_in)],
            [operand(f"grad_out[{i}]", grad) for i, grad in enumerate(grad_out)],
            {name: each for name, each in saved.items() if each is not None},
            reader.is_packed(),
        )

    def _measure(self, event: _Event, deferred: bool) -> list[Tensor]:
        numbers: list[Tensor] = []
        for operand in filter(None, event.grad_in):
            tensor = operand.get()
            assert tensor is not None
            wide = torch.float32 if tensor.dtype is torch.float16 else None
            if not deferred and not tensor.is_complex():
                wide = torch.float64  # in float32 a norm overflows at 1e19
            numbers += [*extremes(tensor), _norm(tensor, dtype=wide)]
        return numbers

    def _consumed(self, node: Any) -> dict[int, list[Share]]:
        shares = self.shares.pop(node, {})
        if kept := {slot: each for slot, each in shares.items() if (node, slot) in self.targets}:
            self.shares[node] = kept
        return shares

    def _settle(self, event: _Event, numbers: list[float], can_rerun: bool) -> None:
        node = event.node
        self.sizes[node] = math.hypot(*numbers[2::3])
        shares = self._consumed(node)
        sources: list[Source] | None = None
        measured = iter(zip(numbers[::3], numbers[1::3], strict=True))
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
                parts = self._explain(event, slot, kinds, sources, can_rerun)
                self.latest = parts[0].link
            if edge[0] is not None and (kinds or peak >= _LARGE[operand.geometry.dtype]):
                tensor = operand.get()
                share = Share(node, parts, peak, None if tensor is None else hold_tensor(tensor))
                self.shares.setdefault(edge[0], {}).setdefault(edge[1], []).append(share)
        if sources is not None:
            self.grads[node] = Gradients(_held(event.grad_in), _held(event.grad_out))

    def _sources(self, event: _Event, shares: dict[int, list[Share]]) -> list[Source]:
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
                    parts = known.parts(operand.geometry, operand.size, ~tensor.isfinite())
                if not parts:
                    bad = ~tensor.isfinite()
                    parts = [Part(self._link("hook", event.node).locate(tensor, bad), bad)]
            else:
                continue
            sources += [Source(slot, tensor, parts)] if parts else []
        return sources

    def seed(self, edge: Edge, tensor: Tensor) -> None:
        """The caller handed in a gradient that is not finite."""
        bad = ~tensor.isfinite()
        link = Link("seed", "backward", self.call, 0).locate(tensor, bad)
        parts = [p for p in taint.parts_of(tensor, bad) if not p.link.innocent] or [Part(link, bad)]
        self.shares.setdefault(edge[0], {}).setdefault(edge[1], []).append(
            Share(None, parts, math.inf, None)
        )

    def arriving(self, tensor: Tensor, shares: list[Share], added: bool = False) -> list[Part]:
        """The histories of the bad elements in a sum of shares. Empty if they explain none.

        With `added`, the sum includes a gradient from an earlier pass.
        """
        left = ~tensor.isfinite()
        given = sorted(
            (p for share in shares for p in share.parts), key=lambda p: taint.urgency(p[0])
        )
        parts = []
        for link, mask in given:
            # A hook may have reshaped the gradient, and a sparse one has other elements.
            mask = left if mask is None or mask.shape != left.shape else mask & left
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
        guilty = max(shares, key=lambda share: share.peak)
        addends: list[Any] = []
        if tensor is not None and mask is not None:
            index = first_index(mask)
            total = torch.zeros((), dtype=tensor.dtype)
            for share in shares:
                part = share.held and share.held.tensor()
                if part is not None and part.shape == tensor.shape:
                    addends = [total.item(), part[index].item()]
                    total += addends[1]
                    if not total.isfinite():
                        guilty = share
                        break
            else:
                addends = []
        link = self._link("sum", guilty.node).locate(tensor, mask)
        link.kinds, link.operands = link.kinds or INF, tuple(addends)
        return link

    def _explain(
        self, event: _Event, slot: int, kinds: int, sources: list[Source], can_rerun: bool
    ) -> list[Part]:
        operand = event.grad_in[slot]
        assert operand is not None
        node, tensor = event.node, operand.get_bad()
        name = ops.forward_name(node.name())
        is_python = isinstance(node, private.PythonNode)
        if is_python and (known := operand.record.taint) is not None:
            # A nested backward pass, as under reentrant checkpointing, has followed it this far.
            self.handed_on.add(operand.record.key)
            bad = None if tensor is None else ~tensor.isfinite()
            return list(known.parts(operand.geometry, operand.size, bad))
        pointwise = not is_python and ops.is_pointwise(name)
        parts: list[Part] = []
        left = None
        if sources:
            safe = can_rerun and not (is_python or event.packed or "::" in node.name())
            rerun = partial(_rerun, event, slot) if safe else _reshaping(name, operand, sources)
            passage = Passage(pointwise, name in ops.SELECTS, rerun, 0.0)
            parts, left = taint.follow(tensor, sources, passage)

            def turned(link: Link, mask: Tensor | None) -> Link:
                return self._detailed("turned", event, operand, mask, link, NAN)

            parts = taint.with_turns(tensor, kinds, parts, turned)
            if left is None:
                return parts
        elif tensor is not None:
            left = ~tensor.isfinite()
        for cause, mask in self._causes(event, left, pointwise):
            masks = [None] if tensor is None or mask is None else taint.split_nans(tensor, mask)
            for each in masks:
                if each is not None or len(masks) == 1:
                    link = self._detailed("derivative", event, operand, each, cause, kinds)
                    parts.append(Part(link, each))
        return parts

    def _causes(
        self, event: _Event, left: Tensor | None, pointwise: bool
    ) -> list[tuple[Link | None, Tensor | None]]:
        """Split a node's own bad elements by the bad forward value, if any, that they come from."""
        saved: list[Part] = []
        for operand in event.saved.values():
            if (known := operand.record.taint) is not None:
                tensor = operand.get()
                bad = None if tensor is None else ~tensor.isfinite()
                if bad is None or bad.any():
                    saved += known.parts(operand.geometry, operand.size, bad)
        if event.packed and (token := tokens.token_of(event.node)) is not None:
            made = [each for each in list(history.spoiled) if token.serial in each.serials]
            saved += [Part(link) for each in made for link in each.links]
        saved.sort(key=lambda part: taint.urgency(part.link))
        causes: list[tuple[Link | None, Tensor | None]] = []
        for link, mask in saved:
            if left is None or mask is None:
                return [*causes, (link, left)]
            fits = broadcasts(mask.shape, left.shape) if pointwise else mask.shape == left.shape
            if fits and (mask := mask & left).any():
                causes.append((link, mask))
                left = left & ~mask
                if not left.any():
                    return causes
            elif not fits and pointwise:  # this operand was broadcast, and its gradient summed
                return [*causes, (link, left)]
        return [*causes, (saved[0].link if saved and not pointwise else None, left)]

    def _link(self, what: What, node: Any, previous: Link | None = None) -> Link:
        token = tokens.token_of(node)
        snapshot = tokens.own_snapshot(node)
        link = Link(what, node.name(), snapshot and snapshot.lasting(large=True), 0, previous)
        link.token = token or tokens.new_token(None, None, 0)
        self.events.setdefault(node, link)
        return link

    def _detailed(
        self,
        what: What,
        event: _Event,
        result: Operand,
        mask: Tensor | None,
        previous: Link | None,
        kinds: int,
    ) -> Link:
        link = self._link(what, event.node, previous)
        link.kinds = kinds
        link.locate(result.get(), mask)
        link.dtype = dtype_name(result.geometry.dtype)
        operands = [*event.saved.values(), *filter(None, (*event.grad_in, *event.grad_out))]
        link.values = {each.name: each.kept() for each in operands[:16]}
        link.large = frames.large_in(link.values.values())
        shape, index = result.geometry.shape, link.index

        def at(operand: Operand | None) -> Any:
            tensor = operand and operand.get()
            return None if tensor is None or index is None else element(tensor, index, shape)

        link.incoming = at(next(filter(None, event.grad_out), None))
        link.saved = {name: at(each) for name, each in event.saved.items()}
        if what == "derivative":
            link.facts = _facts(event)
            assert link.token is not None
            if link.dtype == "float16" and history.small_constants(
                link.token.serial, _SMALLEST_HALF
            ):
                link.facts.add("tiny-epsilon")
            if not isinstance(event.node, private.PythonNode):
                link.saved |= private.Saved(event.node).numbers()
        return link


def _facts(event: _Event) -> set[str]:
    facts = set()
    for name, operand in event.saved.items():
        tensor = operand.get()
        if tensor is None:
            continue
        if name == "result" and (tensor == 0).any():
            facts.add("zero-result")
        if name in ("eigenvalues", "S") and tensor.shape[-1] > 1:
            gaps = (tensor[..., :, None] - tensor[..., None, :]).abs()
            ties = gaps <= 4 * torch.finfo(tensor.dtype).eps * tensor.abs().max()
            if ties.sum() > tensor.numel():
                facts.add("repeated-values")
    return facts


def _held(operands: list[Operand | None]) -> tuple[Any, ...]:
    def held(operand: Operand) -> Any:
        tensor = operand.get()
        return operand.value or Absent("overwritten") if tensor is None else hold_tensor(tensor)

    return tuple(operand and held(operand) for operand in operands)


def _rerun(event: _Event, slot: int, replaced: dict[int, Tensor]) -> Tensor:
    """A built-in node is a pure function of its gradients while it has its saved tensors."""
    grads = [replaced.get(i, each and each.get()) for i, each in enumerate(event.grad_out)]
    computed = event.node(*grads)
    result = computed[slot] if isinstance(computed, tuple) else computed
    operand = event.grad_in[slot]
    assert operand is not None
    return result.sum_to_size(operand.geometry.shape)  # type: ignore[no-any-return]


def _reshaping(name: str, result: Operand, sources: list[Source]) -> taint.Rerun | None:
    """The derivatives of the commonest rearrangements, for a node that cannot be run again."""
    if name in ("view", "unsafe_view", "reshape_alias", "squeeze", "unsqueeze", "clone", "alias"):
        return lambda replaced: replaced[sources[0].position].reshape(result.geometry.shape)
    return (lambda replaced: replaced[sources[0].position].t()) if name == "t" else None
