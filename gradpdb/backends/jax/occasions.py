"""One element on the way from cause to symptom, with its op, its line and its operands."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from ...model import Site
from ...model.findings.values import BadValue, Derivative, Made
from . import backsolve, indexing
from .graph import TapeGraph, name_of
from .places import as_array, position_of, primal_element, spot_of
from .walk import ELEMENTWISE, Element, operands

_Event = TypeVar("_Event", bound=BadValue)


class Occasion:
    """One element of the way, with the op that computed it and the line that this op is for."""

    def __init__(self, graph: TapeGraph, element: Element, via: Element | None = None) -> None:
        self.tape = tape = graph.tape
        assert element.value.op is not None
        self.element, self.op = element, element.value.op
        self.place = place = self.op.place
        self.spot = spot_of(tape, element, via)
        primal = tape.primal_of(self.op) or self.op
        mark = self.op.where.mark
        self.inner = (mark and mark.primitive) or primal.name
        self.name = name_of(place) if place and place.mark.name else self.inner
        if place:
            graph.batches.setdefault(place, self.spot.batch)
        values = {f"operand{i}": as_array(each.data) for i, each in enumerate(primal.inputs[:8])}
        values["result"] = as_array(primal.outputs[0].data)
        stack = graph.stack_at(place, self.spot.batch)
        self.site = Site(stack, graph.node(place) if place else None, values)
        forward = element if self.op.primal else primal_element(tape, element)
        lines_up = forward and forward.value.op and forward.value.op.name in ELEMENTWISE
        self.operands = operands(primal, forward.index) if forward and lines_up else []
        self.primal = primal

    def event(self, sort: type[_Event], **fields: Any) -> _Event:
        """An event about this element."""
        numbers = [each.number for each in self.operands]
        numbers += [int(self.primal.params["y"])] if numbers and self.inner == "integer_pow" else []
        # `jnp.arccos` is no more than `acos`, but `softmax` is more than the `sub` inside it.
        is_whole = self.inner.lstrip("a").replace("integer_", "") in self.name
        usual = {
            "op": self.name,
            "site": self.site,
            "value": self.element.number,
            "index": self.spot.index,
            "shape": self.shape,
            "dtype": str(self.element.value.dtype),
            "operands": tuple(numbers),
            "part": None if is_whole or not numbers else self.inner,
        }
        if sort is Derivative:
            usual["order"] = max(self.op.where.order, 1)
        elif sort is Made and self.op.name == "gather":
            table, indices = self.op.inputs
            usual["out_of_range"] = indexing.in_gather(
                self.primal.params,
                table.shape,
                indices.numbers,
                self.element.index,
                self.name != "gather",
            )
        return sort(**{**usual, **fields})

    @property
    def position(self) -> list[tuple[str, int]]:
        step = backsolve.forward_step(self.tape, self.place, self.spot.batch)
        return position_of(self.tape, self.op, self.spot.batch, step)

    @property
    def shape(self) -> tuple[int, ...]:
        """Empty under `vmap`, where the index is not one into this element's own array."""
        return tuple(self.element.value.shape) if self.spot.index == self.element.index else ()

    def facts(self) -> Iterator[str]:
        """What the hints want to know of the forward op."""
        if self.name in ("mean", "average") and self.operands and self.operands[-1].number == 0:
            yield "empty"
        for op in self.tape.ops:
            if op.name in ("eigh", "svd") and op.place == self.place and op.time < self.op.time:
                values = min(op.outputs, key=lambda value: len(value.shape)).numbers
                if np.any(np.diff(values) == 0):
                    yield "repeated-values"
