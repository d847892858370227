"""A node gave a non-finite gradient: find out whether it made it or was given it."""

from collections.abc import MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .... import frames
from ....model import Gradients
from ....model.findings import values as v
from ..compat import autodiff
from ..compat.saved import SavedValues
from ..provenance import taint
from ..provenance.reading import Operand
from ..provenance.taint import BadOperand, Passage
from ..record import node_stacks, ops
from ..record.holding import hold_tensor
from ..record.links import Link, urgency
from ..record.recording import recording
from ..record.sightings import Sighting
from ..record.taints import Part
from ..tensors import NAN, SMALLEST_HALF, bad_mask, broadcasts, dtype_name, element, floats
from .late_nodes import LateNode

#: Nodes where something happened, each with the first link made there.
Events = MutableMapping[Any, Link]


def link_at(
    what: type[v.BadValue], node: Any, events: Events, previous: Link | None = None
) -> Link:
    token = node_stacks.token_of(node)
    snapshot = node_stacks.own_snapshot(node)
    link = Link(what, node.name(), snapshot and snapshot.lasting(large=True), 0, previous)
    link.anchor.token = token or node_stacks.new_token(None, None, 0)
    events.setdefault(node, link)
    return link


class NodeRun:
    """One run of a node that is being looked into."""

    def __init__(self, run: LateNode, events: Events, is_late: bool) -> None:
        def operand(name: str, value: object) -> Operand | None:
            given = value if isinstance(value, Sighting) else floats(value)
            return None if given is None else Operand(name, given)

        saved = {name: operand(name, value) for name, value in run.saved.items()}
        self.node = run.node
        self.grad_in = [operand(f"grad_in[{i}]", grad) for i, grad in enumerate(run.grad_in)]
        self.grad_out = [operand(f"grad_out[{i}]", grad) for i, grad in enumerate(run.grad_out)]
        self.saved = {name: each for name, each in saved.items() if each is not None}
        kinds = (Tensor, Sighting, type(None))
        self.packed = not all(isinstance(each, kinds) for each in run.saved.values())
        self.packed |= not is_late and SavedValues(run.node).is_packed()
        #: By now the node can be run again only if it is of a sort that saves no tensor.
        self.is_late = is_late
        self._events = events

    def held(self) -> Gradients:
        return Gradients(_held(self.grad_in), _held(self.grad_out))

    def explain(self, slot: int, kinds: int, sources: list[BadOperand]) -> list[Part]:
        operand = self.grad_in[slot]
        assert operand is not None
        node, tensor = self.node, operand.get_bad()
        name = ops.forward_name(node.name())
        is_python = isinstance(node, autodiff.PythonNode)
        pointwise = not is_python and ops.is_pointwise(name)
        parts: list[Part] = []
        left = None
        if sources:
            is_built_in = not (is_python or "::" in node.name())
            lacks_saved = self.packed or (self.is_late and SavedValues(node).tensors())
            rerun = partial(_rerun, self, slot) if is_built_in and not lacks_saved else None
            passage = Passage(pointwise, name in ops.SELECTS, rerun, 0.0)
            parts, left = taint.follow(tensor, sources, passage)

            def turned(link: Link, mask: Tensor | None) -> Link:
                return self._detailed(v.Turned, operand, mask, link, NAN)

            parts = taint.with_turns(tensor, kinds, parts, turned)
            if left is None:
                return parts
        elif tensor is not None:
            left = bad_mask(tensor)
        for cause, mask in self._causes(left, pointwise):
            masks = [None] if tensor is None or mask is None else taint.split_nans(tensor, mask)
            for each in masks:
                if each is not None or len(masks) == 1:
                    link = self._detailed(v.Derivative, operand, each, cause, kinds)
                    parts.append(Part(link, each))
        return parts

    def _causes(
        self, left: Tensor | None, pointwise: bool
    ) -> list[tuple[Link | None, Tensor | None]]:
        """Split a node's own bad elements by the bad forward value, if any, that they come from."""
        saved: list[Part] = []
        for operand in self.saved.values():
            if (known := operand.record.taint) is not None:
                tensor = operand.get()
                bad = None if tensor is None else bad_mask(tensor)
                if bad is None or bad.any():
                    saved += known.parts(operand.geometry, operand.size, bad)
        if self.packed and (token := node_stacks.token_of(self.node)) is not None:
            made = [
                each for each in list(recording.history.spoiled) if token.serial in each.serials
            ]
            saved += [Part(link) for each in made for link in each.links]
        saved.sort(key=lambda part: urgency(part.link))
        causes: list[tuple[Link | None, Tensor | None]] = []
        for link, mask in saved:
            if left is None or mask is None:
                return [*causes, (link, left)]
            fits = broadcasts(mask.shape, left.shape) if pointwise else mask.shape == left.shape
            if fits and (mask := mask.to(left.device) & left).any():
                causes.append((link, mask))
                left = left & ~mask
                if not left.any():
                    return causes
            elif not fits and pointwise:  # this operand was broadcast, and its gradient summed
                return [*causes, (link, left)]
        return [*causes, (saved[0].link if saved and not pointwise else None, left)]

    def _detailed(
        self,
        what: type[v.BadValue],
        result: Operand,
        mask: Tensor | None,
        previous: Link | None,
        kinds: int,
    ) -> Link:
        link = link_at(what, self.node, self._events, previous)
        link.kinds = kinds
        link.locate(result.get(), mask)
        link.element.dtype = dtype_name(result.geometry.dtype)
        operands = [*self.saved.values(), *filter(None, (*self.grad_in, *self.grad_out))]
        link.kept.by_name = {each.name: each.kept() for each in operands[:16]}
        link.kept.pinned = frames.large_in(link.kept.by_name.values())
        shape, index = result.geometry.shape, link.element.index

        def at(operand: Operand | None) -> Any:
            tensor = operand.get() if operand else None
            return None if tensor is None or index is None else element(tensor, index, shape)

        link.element.incoming = at(next(filter(None, self.grad_out), None))
        link.element.saved = {name: at(each) for name, each in self.saved.items()}
        if what is v.Derivative:
            link.facts = _facts(self)
            assert link.anchor.token is not None
            if link.element.dtype == "float16" and recording.history.has_small_constant(
                link.anchor.token.serial, SMALLEST_HALF
            ):
                link.facts.add("tiny-epsilon")
            if not isinstance(self.node, autodiff.PythonNode):
                link.element.saved |= SavedValues(self.node).numbers()
        return link


def _held(operands: list[Operand | None]) -> tuple[Any, ...]:
    def held(operand: Operand) -> Any:
        tensor = operand.get()
        return operand.absent() if tensor is None else hold_tensor(tensor)

    return tuple(operand and held(operand) for operand in operands)


def _facts(event: NodeRun) -> set[str]:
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


def _rerun(event: NodeRun, slot: int, replaced: dict[int, Tensor]) -> Tensor:
    """A built-in node is a pure function of its gradients while it has its saved tensors."""
    grads = [replaced.get(i, each and each.get()) for i, each in enumerate(event.grad_out)]
    computed = event.node(*grads)
    result = computed[slot] if isinstance(computed, tuple) else computed
    operand = event.grad_in[slot]
    assert operand is not None
    return result.sum_to_size(operand.geometry.shape)  # type: ignore[no-any-return]
