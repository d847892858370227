"""One element on the way from cause to symptom, put into words."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...model import Site, Stack, Stop, blamed_frame, brief, summarize
from .graph import TapeGraph, name_of
from .places import as_array, position_of, primal_element, primal_of, spot_of
from .walk import ELEMENTWISE, Element, operands


class Scene:
    """One element of the way, with the op that computed it and the line that this op is for."""

    def __init__(self, graph: TapeGraph, element: Element, via: Element | None = None) -> None:
        self.tape = tape = graph.tape
        assert element.value.op is not None
        self.element, self.op = element, element.value.op
        self.place = place = self.op.place
        self.spot = spot_of(tape, element, via)
        primal = primal_of(tape, self.op) or self.op
        mark = self.op.where.mark
        self.inner = (mark and mark.primitive) or primal.name
        self.name = name_of(place) if place and place.mark.name else self.inner
        if place:
            graph.batches.setdefault(place, self.spot.batch)
        values = {f"operand{i}": as_array(each.data) for i, each in enumerate(primal.inputs[:8])}
        values["result"] = as_array(primal.outputs[0].data)
        stack = graph.stack_at(place, self.spot.batch)
        self.site = Site(stack, graph.node(place) if place else None, values)
        self.position = position_of(self.op, self.spot.batch)
        forward = element if self.op.primal else primal_element(tape, element)
        lines_up = forward and forward.value.op and forward.value.op.name in ELEMENTWISE
        self.operands = operands(primal, forward.index) if forward and lines_up else []
        self.primal = primal

    def __str__(self) -> str:
        frame = blamed_frame(self.site.stack)
        return f"{self.name} at {frame.where}" if frame else self.name

    def got(self) -> str:
        """Such as "sqrt at f.py:3 got 0.0 at [2]"; empty if the operands do not line up."""
        if not self.operands:
            return ""
        thin = self.inner.lstrip("a").replace("integer_", "") in self.name
        who = str(self) if thin else f"{self.inner} inside {self}"
        numbers = " and ".join(shown(each.number) for each in self.operands)
        if self.inner == "integer_pow":
            numbers += f" and {self.exponent}"
        return f"{who} got {numbers}{at_index(self.spot.index)}"

    @property
    def exponent(self) -> int:
        return int(self.primal.evaluate.args[1]["y"])  # type: ignore[attr-defined]

    def facts(self) -> Iterator[str]:
        """What the hints want to know of the forward op."""
        if self.name in ("mean", "average") and self.operands and self.operands[-1].number == 0:
            yield "empty"
        for op in self.tape.ops[: self.op.time]:
            if op.name in ("eigh", "svd") and op.place == self.place:
                values = min(op.outputs, key=lambda value: len(value.shape)).numbers
                if np.any(np.diff(values) == 0):
                    yield "repeated-values"

    def stop(self, what: str) -> Stop:
        return Stop(self.name, what, self.site)


def where_of(stack: Stack) -> str:
    frame = blamed_frame(stack)
    return frame.where if frame else "an unknown line"


def sort_of(element: Element) -> str:
    return "NaN" if element.is_nan else "inf"


def real(number: Any) -> float:
    return abs(number) if isinstance(number, complex) else float(number)


def shown(number: Any) -> str:
    if isinstance(number, complex):
        return f"{number:.6g}"
    if isinstance(number, float):
        return "NaN" if math.isnan(number) else repr(float(f"{number:.6g}"))
    return repr(number)


def at_index(index: tuple[int, ...]) -> str:
    return f" at [{', '.join(map(str, index))}]" if index else ""


def glimpse(value: Any) -> str:
    if type(value) is tuple and len(value) <= 4:
        return f"({', '.join(map(glimpse, value))})"
    summary = summarize(value)
    if summary and summary.data is not None and summary.data.ndim < 2 and summary.data.size <= 3:
        text = ", ".join(map(shown, summary.data.ravel().tolist()))
        return f"[{text}]" if summary.data.ndim else text
    return brief(value, 1)
