"""Tell when the program has dealt with a bad value itself, so that it is no failure."""

import os
import sys
from collections.abc import Container, Iterator, Sequence
from itertools import islice

import numpy as np

from . import libraries
from .places import callers
from .tape import NEVER, Equation, Path, Tape
from .walk import Element, first, operands, trace

_MAGNITUDES = frozenset(
    {"reduce_sum", "reduce_max", "dot_general", "abs", "square", "integer_pow", "sqrt"}
)
_COLLECTING = frozenset(
    """broadcast_in_dim concatenate convert_element_type dynamic_update_slice reshape scatter
    select_n squeeze stack""".split()  # noqa: SIM905
)
_SUMMARIES = frozenset({"reduce_sum", "reduce_max", "reduce_min"})
_MOST_TESTS = 8
#: It is ignored for its search for a starting point, but every fit runs its model through it too.
_ALSO_ELSEWHERE = ("numpyro.infer.util",)


class Logs:
    """Tells which bad results of one run are just figures for the log."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._has_guard = False
        #: By the iteration that they are in. The tape grows, and so many of its ops are read.
        self._gates: dict[Path, list[Equation]] = {}
        self._read = 0
        self._seen: set[Element] = set()
        self._listed: set[object] = set()

    def excuses(self, way: Sequence[Element]) -> bool:
        """Whether the result is such a figure, of a step that has tested its bad gradient.

        The gradient's size may be that after any such test. A value of the forward pass, such as
        the loss, only under `optax.apply_if_finite`: a test alone does not show that the step is
        skipped. Had the gradient got into the weights, they would be a failure in their own right.
        """
        tests = _tests_of_gradients(self._tape)
        if cotangents := [at for at, each in enumerate(way) if each.is_cotangent]:
            return is_figure(way[cotangents[-1] + 1 :], _MAGNITUDES) and any(True for _ in tests)
        self._has_guard = self._has_guard or any(map(_is_under_guard, tests))
        is_plain = self._has_guard and is_figure(way) and not passed_a_guard(way)
        return is_plain and self._is_of_skipped_step(way)

    def _is_of_skipped_step(self, way: Sequence[Element]) -> bool:
        """One call may make several steps, and skip only some."""
        for op in self._tape.ops[self._read :]:
            if op.name == "or" and _is_gate(op):
                self._gates.setdefault(_loops(op), []).append(op)
        self._read = len(self._tape.ops)
        ops = [maker for each in way if (maker := each.value.op) and not maker.moves]
        for depth in sorted(set(map(len, self._gates)), reverse=True):
            for op in ops:
                if len(loops := _loops(op)[:depth]) == depth and loops in self._gates:
                    gates = _next_gates(self._tape, op, self._gates[loops])
                    return any(_is_shut(gate, way) for gate in gates)
        return not self._gates  # then the guard is not written as we know it

    def hidden_by(self, way: Sequence[Element]) -> Iterator[tuple[Element, Sequence[Element]]]:
        """The other bad figures that a result lists or sums up, each with the rest of its way.

        A way shows only the first, and that its step was skipped says nothing of theirs.
        """
        if any(each.is_cotangent for each in way):
            return
        fresh = [at for at, each in enumerate(way) if each not in self._seen]
        self._seen.update(way)
        for at in reversed(fresh):
            element, rest = way[at], way[at + 1 :]
            value, op = element.value, element.value.op
            if op is None or not is_figure(way[: at + 1]):
                return
            if op.skipped:
                for later in op.skipped.relapses(op.outputs.index(value), element.index):
                    yield Element(later, element.index), way[at:]
            elif op.name == "add":
                terms = (each for each in operands(op, element.index) if each.is_bad)
                yield from ((each, way[at:]) for each in terms if each not in self._seen)
            reader = rest[0].value.op if rest else None
            is_summed = reader and reader.name in _SUMMARIES and not reader.where.differentiated
            if (is_summed or not rest) and (value, *rest[:1]) not in self._listed:
                self._listed.add((value, *rest[:1]))
                for index in np.argwhere(_summed_with(element, reader)).tolist():
                    if (other := Element(value, tuple(index))) != element:
                        yield other, rest


def _is_gate(op: Equation) -> bool:
    """Whether it is the guard's `or`, of "the gradient is finite" and "it is time to give up"."""
    return (place := op.place) is not None and libraries.is_guard(place.mark.shots[-1].code)


def _loops(op: Equation) -> Path:
    return tuple(turn for turn in op.where.path if turn.kind == "loop")


def _next_gates(tape: Tape, op: Equation, gates: list[Equation]) -> list[Equation]:
    """Of steps that are written out one after another: those up to the next step's gradient."""
    later = [gate for gate in gates if gate.time > op.time]
    if len(gates) == 1 or not (op.where.differentiated and later):
        return gates
    passes = (each.time for each in tape.ops if each.where.transposed)
    end = min((time for time in passes if time > later[0].time), default=NEVER)
    return [gate for gate in later if gate.time < end]


def _is_shut(gate: Equation, way: Sequence[Element]) -> bool:
    """Under `vmap`, for that member of the ensemble whose figure it is."""
    is_open = gate.outputs[0].numbers
    for each in way:
        op = each.value.op
        if op and op.where.maps == gate.where.maps and each.value.shape == is_open.shape:
            return not is_open[each.index]
    return not is_open.all()


def _summed_with(element: Element, reader: Equation | None) -> np.ndarray:
    """The bad elements of its array that go into the same number; with no reader, all of them."""
    mask = ~np.isfinite(element.value.numbers)
    if reader is not None:
        axes = reader.params["axes"]
        line = tuple(slice(None) if axis in axes else i for axis, i in enumerate(element.index))
        mask, whole = np.zeros(element.value.shape, bool), mask
        mask[line] = whole[line]
    return mask


def is_figure(way: Sequence[Element], made_by: Container[str] | None = None) -> bool:
    """Whether the way ends in one number, or in a collection of such, as of several steps."""
    found = False
    for each in way:
        op = each.value.op
        if op is None or op.moves:
            found |= made_by is None and not each.value.shape
            continue
        if len(each.value.shape) <= op.where.maps:
            found |= made_by is None or op.name in made_by
        elif op.name not in _COLLECTING:
            found = False
    return found


def passed_a_guard(way: Sequence[Element]) -> bool:
    return any(each.value.op and _is_under_guard(each.value.op) for each in way)


def _is_under_guard(op: Equation) -> bool:
    return any(libraries.is_in_guard(place.mark) for place in callers(op.place))


def _is_finiteness_test(op: Equation) -> bool:
    is_test = op.name == "is_finite" or (op.name == "ne" and op.inputs[0] is op.inputs[1])
    return is_test and op.inputs[0].has_bad


def _tests_of_gradients(tape: Tape) -> Iterator[Equation]:
    """The last few tests for being finite that a gradient has failed."""
    tests = (op for op in tape.ops[::-1] if _is_finiteness_test(op) and not op.where.transposed)
    for op in islice(tests, _MOST_TESTS):
        element = first(op.inputs[0], op.inputs[0].bad)
        if element and any(each.is_cotangent for each in trace(element)):
            yield op


def is_born_under(modules: Sequence[str], way: Sequence[Element]) -> bool:
    """Whether code of one of these modules was on the stack of the first op that had the value."""
    modules = [name for name in modules if name not in _ALSO_ELSEWHERE]
    files = filter(None, (getattr(sys.modules.get(name), "__file__", None) for name in modules))
    prefixes = tuple(file.removesuffix("__init__.py") for file in map(os.fspath, files))
    op = next((each.value.op for each in way if each.value.op and not each.value.op.moves), None)
    places = callers(op.place) if op and prefixes else []
    return any(shot.code.co_filename.startswith(prefixes) for p in places for shot in p.mark.shots)
