"""Find the bad value, if there is one, that made compiled code decide to raise.

A NaN that merely lies about is no cause. The flag is followed back through the ops that decided it,
to the tests that read floats.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from . import libraries
from .arrays import is_inexact, is_key
from .marks import is_users
from .tape import Equation, Path, Tape, TapeValue
from .walk import ELEMENTWISE, Element, first, is_made, operands, trace

_POINTWISE = ELEMENTWISE | {"eq", "ne", "lt", "le", "gt", "ge", "is_finite", "not", "xor"}
#: A finite float is followed only while it is passed on as it is: to whatever chose it.
_PASSING = frozenset(
    {"select_n", "convert_element_type", "stop_gradient", "broadcast_in_dim", "copy"}
)
#: The result by which each of these shows that some operands were enough to decide it.
_DECISIVE = {"or": True, "reduce_or": True, "and": False, "reduce_and": False}
#: A solver that gave up is explained by its last steps, not by one that it rejected long before.
_LAST_ITERATIONS = 4
_MOST_VALUES = 20_000

#: A value, and a mask of those of its elements that count.
_Part = tuple[TapeValue, Any]


def bad_value_behind(tape: Tape, flags: Sequence[TapeValue]) -> list[Element] | None:
    """The way of the bad element that a deciding test read; the latest, if there are several."""
    waiting: list[tuple[Any, int, TapeValue, Any, bool]] = []
    order, seen = itertools.count(), set()
    recent, around = _Recent(), max((_solvers_around(flag.op) for flag in flags), default=0)

    def follow(value: TapeValue, mask: Any, is_direct: bool) -> None:
        """`is_direct` while no arithmetic lies between this value and the flag."""
        op = value.op
        if value not in seen and np.any(mask) and (op is None or recent.has(op.where.path)):
            seen.add(value)
            latest_first = tuple(-each for each in op.time) if op else ()
            heapq.heappush(waiting, (latest_first, next(order), value, mask, is_direct))

    for flag in flags:
        follow(flag, np.True_, True)
    while waiting and len(seen) < _MOST_VALUES:
        *_, value, mask, is_direct = heapq.heappop(waiting)
        for element in _bad_among(value, mask):
            way = trace(element)
            if _is_a_cause(way):
                return [_first_try(tape, way[0]), *way[1:]]
            for each in way:  # a library may put an inf of its own in place of a NaN
                if (op := each.value.op) and op.name == "select_n":
                    follow(op.inputs[0], np.True_, False)
        for operand, its_mask in _deciding(value, mask):
            is_same = _is_same_number(operand, value, mask)
            if is_direct and is_same and operand.op:
                # A solver whose time stands still is explained where it got stuck.
                recent.add(operand.op.where.path)
            is_computed = is_inexact(value.dtype) and is_inexact(operand.dtype) and not is_same
            # A solver's every step has tests, and each would lead to the step before.
            is_a_steps_test = not is_inexact(value.dtype) and _solvers_around(value.op) > around
            follow(operand, its_mask, is_direct and not is_computed and not is_a_steps_test)
    return None


def _first_try(tape: Tape, birth: Element) -> Element:
    """A solver that is stuck computes the same bad value at step after step: the first of those."""
    op = birth.value.op
    if op is None or op.name not in ELEMENTWISE or not _solvers_around(op):
        return birth

    def computation(op: Equation) -> object:
        outside = itertools.takewhile(
            lambda turn: not libraries.is_loop_machinery(turn.mark), op.where.path
        )
        return [*outside], [each.number for each in operands(op, birth.index)]

    like = (each for each in tape.ops if each.where.mark is op.where.mark and each.name == op.name)
    like = (each for each in like if each.outputs[0].shape == birth.value.shape)
    tries = [op, *(each for each in like if computation(each) == computation(op))]
    return Element(min(tries, key=lambda each: each.time).outputs[0], birth.index)


def _is_a_cause(way: list[Element]) -> bool:
    """A literal is none, and nor is what a solver's own control makes as a matter of course."""
    birth = way[0]
    if not is_made(way):
        return birth.is_nan and not birth.value.literal
    return birth.value.op is None or not _controls_a_solver(birth.value.op)


class _Recent:
    """The iterations that count. Going backwards, the first of a loop to be met is its last."""

    def __init__(self) -> None:
        self._marks: dict[Any, set[int]] = {}

    def _loops(self, path: Path) -> Iterator[tuple[set[int], int]]:
        for at, turn in enumerate(path):
            if turn.kind == "loop":
                yield self._marks.setdefault((path[:at], turn.mark), {turn.number}), turn.number

    def add(self, path: Path) -> None:
        for numbers, number in self._loops(path):
            numbers.add(number)

    def has(self, path: Path) -> bool:
        return all(
            any(abs(each - number) < _LAST_ITERATIONS for each in numbers)
            for numbers, number in self._loops(path)
        )


def _is_scalar(value: TapeValue, op: Equation) -> bool:
    """As the op's line sees it, which may be under `vmap`."""
    return len(value.shape) <= op.where.maps


def _is_same_number(operand: TapeValue, result: TapeValue, mask: Any) -> bool:
    if result.op is None or not _is_scalar(result, result.op) or operand.shape != result.shape:
        return False
    are_floats = is_inexact(operand.dtype) and is_inexact(result.dtype)
    return are_floats and bool(np.any(mask & (operand.numbers == result.numbers)))


def _bad_among(value: TapeValue, mask: Any) -> Iterator[Element]:
    if (bad := value.bad) is not None:
        made: Any = value.made if value.has_made else np.False_
        nan = np.isnan(value.numbers)
        for sort in (made, nan & ~made, ~nan & ~made):
            yield from filter(None, [first(value, bad & mask & sort)])


def _deciding(value: TapeValue, mask: Any) -> Iterator[_Part]:
    if (op := value.op) is None or is_key(value.data):
        return
    if op.skipped:
        if (last := op.skipped.last(op.outputs.index(value), mask)) is not None:
            yield last, mask
        return
    is_float = is_inexact(value.dtype)
    if is_float and not (op.moves or op.name in _PASSING or _controls_a_solver(op)):
        return
    if op.where.chosen_by is not None:
        yield op.where.chosen_by, np.True_
    for operand, its_mask in _read_by(op, value, mask):
        if np.shape(its_mask) == operand.shape != ():
            yield operand, its_mask
        elif op.where.maps and np.ndim(mask) and np.shape(mask)[:1] == operand.shape[:1]:
            # A batch element is decided by its own values. Batching rules put its axis first.
            rows = mask.reshape(len(mask), -1).any(1).reshape(-1, *[1] * (len(operand.shape) - 1))
            yield operand, np.broadcast_to(rows & np.any(its_mask), operand.shape)
        else:
            yield operand, np.any(its_mask)


def _controls_a_solver(op: Equation) -> bool:
    """Whether it is scalar arithmetic of a library's in a solver's loop, as on the step size."""
    if not all(_is_scalar(each, op) for each in op.inputs) or (place := op.place) is None:
        return False
    return _solvers_around(op) > 0 and not is_users(place.mark.shots[-1])


def _solvers_around(op: Equation | None) -> int:
    """How many of the loops and branches of solvers it lies in."""
    return sum(libraries.is_loop_machinery(turn.mark) for turn in op.where.path) if op else 0


def _read_by(op: Equation, result: TapeValue, mask: Any) -> Iterator[_Part]:
    if op.name == "select_n":
        yield op.inputs[0], mask
        for number, case in enumerate(op.inputs[1:]):
            yield case, mask & (op.inputs[0].numbers == number)
    elif op.name in _DECISIVE and result.dtype == bool:
        decisive = _DECISIVE[op.name]
        was_decided = result.numbers == decisive
        if op.name.startswith("reduce"):
            mask, was_decided = np.True_, np.any(was_decided & mask)
        for operand in op.inputs:
            yield operand, mask & (~was_decided | (operand.numbers == decisive))
    else:
        yield from ((each, mask if op.name in _POINTWISE else np.True_) for each in op.inputs)
