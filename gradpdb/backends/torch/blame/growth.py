"""Compare each op and each node of a step with itself in earlier steps."""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from statistics import median
from typing import Any, NamedTuple

from ....frames import Snapshot
from ..backward.slot_sizes import SlotSizes
from ..compat.training import module_tables
from ..record import node_stacks
from ..record.history import ATTACHED, PARAMETER
from ..record.sizes import FAR, GIVEN, LOADED, Sized

_SAMPLES = 5
_MOST_PLACES = 200_000

#: An expression, an op, and how many times that has run so far in the step.
Place = tuple[Any, ...]


def expression_of(snapshot: Snapshot | None) -> int:
    """Stands for the blamed expression and the layer that it is running, in any step.

    It leaves out the callers and the bytecode, since a replay has others.
    """
    blamed = None if snapshot is None else snapshot.blamed()
    if snapshot is None or blamed is None:
        return 0
    layer = 0
    for each in snapshot:
        module = each.values[0]() if each.info.is_module_call and each.values else None
        # A module with no weights may be made anew at each step, so its id would say nothing.
        if module is not None and any(module_tables(vars(module))[:2]):
            layer = id(module)
            break
    return hash(
        (blamed.info.code.co_filename, blamed.info.span(blamed.lasti) or blamed.line, layer)
    )


class Places:
    """Numbers the runs of each op within one step."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[int, str]] = Counter()
        self._expression_of = cache(expression_of)  # the nodes of one call share a snapshot

    def next(self, snapshot: Snapshot | None, op: str) -> Place:
        key = self._expression_of(snapshot), op
        self._counts[key] += 1
        return (*key, self._counts[key])


class Usual:
    """The sizes that each place had in a few earlier steps."""

    def __init__(self) -> None:
        self._sizes: dict[Place, tuple[float, ...]] = {}
        #: By the name of an op, and by the class of a node: the sizes that are far out.
        self.notable_values: dict[str, float] = {}
        self.notable_gradients: dict[type, float] = {}

    def learn(self, values: "Values", gradients: "Gradients") -> None:
        if len(self._sizes) > _MOST_PLACES:
            self._sizes.clear()
        known = self._sizes
        for place, size in (*values.sizes(), *gradients.sizes()):
            known[place] = (size, *known.get(place, ()))[:_SAMPLES]
        for notable, found in (
            (self.notable_values, values.by_op()),
            (self.notable_gradients, gradients.by_class()),
        ):
            largest: dict[Any, float] = {}
            for sort, size in found:
                largest[sort] = max(largest.get(sort, 0.0), FAR * size / 2)
            notable.update(largest)

    def _samples(self, place: Place, part: object) -> tuple[float, ...] | None:
        """A loop may run longer than it has before: its first round then stands in."""
        return self._sizes.get((*place, part)) or self._sizes.get((*place[:2], 1, part))

    def typical(self, place: Place, part: object) -> float | None:
        return median(samples) if (samples := self._samples(place, part)) else None

    def most(self, place: Place, part: object) -> float | None:
        return max(samples) if (samples := self._samples(place, part)) else None


class Op(NamedTuple):
    """A forward op, joined to those that made its operands."""

    sized: Sized
    #: None for a view, a weight, or a tensor that no op made.
    place: Place | None
    peak: float | None
    operands: tuple["Op | None", ...]

    def __repr__(self) -> str:
        return self.sized.entry.op


class Values:
    """The forward ops of a step."""

    def __init__(
        self, earlier: Iterable[Sized], ops: Iterable[Sized], weights: list[Sized]
    ) -> None:
        self._weights = {each.entry.outputs[0]: Op(each, None, each.peak(), ()) for each in weights}
        self._makers: dict[int, Op] = {}
        self._earlier, self.ops = self._join(earlier), self._join(ops)

    def _join(self, ops: Iterable[Sized]) -> list[Op]:
        places, makers, joined = Places(), self._makers, []
        for sized in ops:
            entry = sized.entry
            operands = tuple(
                (self._weights if each & PARAMETER else makers).get(each & ~(ATTACHED | PARAMETER))
                for each in entry.inputs
                if type(each) is int
            )
            peak, place = sized.peak(), None
            if entry.op == GIVEN:
                operands = (makers.get(entry.outputs[0]),)
                operands = operands if _is_batch(operands[0]) else ()
            elif sized.snapshot is not None:
                # An evaluation between two steps must not shift the count.
                place = places.next(sized.snapshot, entry.op + " no grad" * entry.grad_off)
            if (peak is None and sized.size is not None) or (place is None and entry.op != GIVEN):
                peak = max((each.peak for each in operands if each and each.peak), default=None)
            joined.append(op := Op(sized, place, peak, operands))
            makers.update(dict.fromkeys(entry.outputs, op))
        return joined

    def sizes(self) -> Iterator[tuple[Place, float]]:
        for op in self.ops:
            if op.place is not None:
                for part, each in (("result", op), *enumerate(op.operands)):
                    if each is not None and each.peak is not None:
                        yield (*op.place, part), each.peak

    def by_op(self) -> Iterator[tuple[str, float]]:
        return ((op.sized.entry.op, peak) for op in self.ops if (peak := op.sized.peak()))

    def behind(self, serial: int) -> list[Op]:
        """The ops that ran from when this node was made until the next one was."""
        ops = [op for op in (*self._earlier, *self.ops) if op.place is not None]
        start = bisect.bisect_left(ops, serial, key=lambda op: op.sized.entry.serial)
        return [op for op in ops[start:] if op.sized.entry.serial == ops[start].sized.entry.serial]


def _is_batch(op: Op | None) -> bool:
    return op is not None and op.sized.entry.op == LOADED


class Gradients:
    """The nodes of a backward pass."""

    def __init__(self, sizes: SlotSizes, scale: float) -> None:
        self._sizes, self._scale, self.steep = sizes, scale, sizes.steep
        tokens = [(token, node) for node in sizes.norms if (token := node_stacks.token_of(node))]
        places = Places()
        self.places: dict[Any, Place] = {
            node: places.next(token.snapshot, node.name())
            for token, node in sorted(tokens, key=lambda pair: pair[0].serial)
        }

    def norm(self, node: Any, slot: int) -> float | None:
        """None if it was not measured."""
        norms = self._sizes.norms.get(node)
        return None if not norms else (norms[slot] or 0.0) / self._scale

    def sizes(self) -> Iterator[tuple[Place, float]]:
        for node, place in self.places.items():
            for slot, norm in enumerate(self._sizes.norms[node]):
                if norm is not None:
                    yield (*place, slot), norm / self._scale

    def by_class(self) -> Iterator[tuple[type, float]]:
        return ((type(node), self._sizes.largest(node)) for node in self.places)
