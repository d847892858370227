"""Follow one bad element back through a tape, to where it began.

Whole arrays mislead: a `log` whose NaNs are sliced away is innocent. Which elements an op reads is
found by running it again with some of its bad inputs healed, so every primitive is covered.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import source
from ...frames.code import info_of
from .arrays import floats
from .tape import Equation, Index, Tape, TapeValue

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    complex conj convert_element_type copy cos cosh digamma div erf erf_inv erfc exp exp2 expm1
    floor igamma igammac imag integer_pow lgamma log log1p logistic max min mul neg nextafter
    polygamma pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n sign
    sin sinh sqrt square stop_gradient sub tan tanh zeta""".split()  # noqa: SIM905
)
#: Healing an element may leave these with a matrix that they cannot take, which proves nothing.
_FACTORINGS = frozenset(
    """cholesky cholesky_update eig eigh geqrf hessenberg householder_product lu qr schur svd
    triangular_solve tridiagonal tridiagonal_solve pure_callback""".split()  # noqa: SIM905
)

Masks = Sequence[np.ndarray | None]


class Element(NamedTuple):
    """One element of an array on the tape."""

    value: TapeValue
    index: Index  # type: ignore[assignment]

    @property
    def number(self) -> Any:
        return self.value.numbers[self.index].item()

    @property
    def is_nan(self) -> bool:
        return bool(np.isnan(self.value.numbers[self.index]))

    @property
    def is_bad(self) -> bool:
        return self.value.has_bad and not np.isfinite(self.value.numbers[self.index])

    @property
    def is_made(self) -> bool:
        if self.value.is_all_made:
            return self.is_bad
        return (made := self.value.made) is not None and bool(made[self.index])

    @property
    def is_cotangent(self) -> bool:
        return self.value.op is not None and self.value.op.where.transposed

    @property
    def is_in_backward_pass(self) -> bool:
        """Also what `checkpoint` repeats there, which in a higher derivative has cotangents."""
        return self.is_cotangent or (self.value.op is not None and self.value.op.where.depth > 0)


def first(value: TapeValue, mask: Any) -> Element | None:
    if not np.any(mask):
        return None
    return Element(value, tuple(map(int, np.unravel_index(np.argmax(mask), value.shape))))


def operands(op: Equation, index: Index) -> list[Element]:
    """What an elementwise op read for one element of its result."""
    found = []
    for value in op.inputs:
        at = (0 if size == 1 else i for size, i in zip(value.shape, index, strict=False))
        found.append(Element(value, tuple(at)))
    return [found[1 + int(found[0].number)]] if op.name == "select_n" else found


def _probe(op: Equation, healed: Masks, planted: Masks | None = None) -> list[Any]:
    """The op's outputs with the `healed` elements of its inputs 1 and the `planted` ones NaN."""
    inputs = []
    for position, value in enumerate(op.inputs):
        data, spoiled = value.data, planted[position] if planted else None
        for mask, number in ((healed[position], 1), (spoiled, np.nan)):
            if mask is not None:
                data = np.array(data, value.dtype)
                data[mask] = number
        inputs.append(data)
    return [floats(result) for result in op.evaluate(*inputs)]


def find_made(tape: Tape) -> None:
    """Set `Value.made`: tell what an op made from what was written on purpose or passed in."""
    ops, tape.sorted_out = tape.ops[tape.sorted_out :], len(tape.ops)
    for op in ops:
        if op.skipped or not any(output.has_bad for output in op.outputs):
            continue
        since = min((v.since for v in op.inputs if v.has_made), default=op.time)
        for output, made in zip(op.outputs, _made(op), strict=True):
            if output.has_bad:
                output.set_made(made, since)


def _made(op: Equation) -> Sequence[Any]:
    masks = [given(value) for value in op.inputs]
    if all(mask is None for mask in masks):
        echoed = op.where.echoing
        made = (echoed is None or echoed.has_made) and not _asks_for_filling(op)
        return [made] * len(op.outputs)
    if op.moves:
        return op.evaluate(*(v.made if v.has_made else np.zeros(v.shape, bool) for v in op.inputs))
    nans = [
        m if m is None else m & np.isnan(v.numbers) for v, m in zip(op.inputs, masks, strict=True)
    ]
    if op.name in _FACTORINGS:
        return [not any(np.any(mask) for mask in nans)] * len(op.outputs)
    results = []
    for output, but_nans, but_all in zip(
        op.outputs, _probe(op, nans), _probe(op, masks), strict=True
    ):
        numbers = output.numbers if output.has_bad else None
        results.append(
            numbers is not None
            and np.where(np.isnan(numbers), np.isnan(but_nans), np.isinf(but_all))
        )
    return results


def _asks_for_filling(op: Equation) -> bool:
    """An index out of range gives NaN by default too: only the source tells that it was wanted."""
    if op.name != "gather" or (place := op.place) is None:
        return False
    shot = place.mark.shots[-1]
    call = info_of(shot.code, shot.globals).frame(shot.lasti)
    return not source.keywords(call).isdisjoint({"mode", "fill_value"})


def given(value: TapeValue) -> np.ndarray | None:
    """The bad elements that no op made."""
    if not value.has_bad or value.verdict or value.is_all_made:
        return None
    bad, made = value.bad, value.made
    return bad if made is None else np.asarray(bad & ~made)


def trace(element: Element) -> list[Element]:
    """The way of a bad element, from its beginning. That has no op if it came from outside."""
    way = [element]
    while (before := _cause(way[-1])) is not None:
        way.append(before)
    return way[::-1]


def is_made(way: Sequence[Element]) -> bool:
    """Whether an op made the last element. After a compiled loop, only its way tells."""
    last = way[-1]
    if not any(each.value.op and each.value.op.skipped for each in way):
        return last.is_made
    is_nan = last.is_nan
    return next(each for each in way if each.is_nan == is_nan).is_made


def _cause(element: Element) -> Element | None:
    op = element.value.op
    if op is None:
        return None
    if op.skipped:
        return Element(*op.skipped.cause(op.outputs.index(element.value), element.index))
    if op.moves:
        return _moved_from(op, element)
    if op.name in ELEMENTWISE:
        bad = [each for each in operands(op, element.index) if each.is_bad]
        cause = min(bad, key=lambda each: _rank(element, each), default=None)
    else:
        cause = _search(op, element)
    if cause is not None and not cause.value.verdict:
        return cause
    if (echoed := op.where.echoing) is None:
        return None
    nan, rank = np.isnan(echoed.numbers), len(echoed.shape)
    if op.where.maps == rank and element.value.shape[:rank] == echoed.shape:
        own = Element(echoed, element.index[:rank])  # one number for each batch element
        return own if own.is_nan else None
    return first(echoed, nan)


def _rank(effect: Element, cause: Element) -> tuple[Any, ...]:
    """A gradient that was bad already comes before the value that it is multiplied by."""
    excused = effect.is_made and cause.is_nan and not cause.is_made
    later = cause.value.since
    return excused, not cause.is_cotangent, not cause.is_nan, not cause.is_made, later


def _moved_from(op: Equation, element: Element) -> Element | None:
    starts = np.cumsum([0, *(math.prod(value.shape) for value in op.inputs)])
    numbered = [
        np.arange(start, stop, dtype=np.min_scalar_type(starts[-1])).reshape(value.shape)
        for value, start, stop in zip(op.inputs, starts, starts[1:], strict=False)
    ]
    number = int(np.asarray(op.evaluate(*numbered)[0])[element.index])
    position = int(np.searchsorted(starts, number, "right")) - 1
    value = op.inputs[position]
    return Element(value, tuple(map(int, np.unravel_index(number - starts[position], value.shape))))


def _suspects(op: Equation, effect: Element) -> list[tuple[int, np.ndarray]]:
    """The op's bad input elements in groups of like ones, the likeliest cause first."""
    groups = []
    for position, value in enumerate(op.inputs):
        if (bad := value.bad) is not None:
            nan = np.isnan(value.numbers)
            made: Any = value.made if value.has_made else np.False_
            for kind in (nan & made, nan & ~made, ~nan & made, ~nan & ~made):
                if example := first(value, mask := bad & kind):
                    groups.append((_rank(effect, example), position, np.flatnonzero(mask)))
    groups.sort(key=lambda group: group[0])
    return [group[1:] for group in groups]


def _search(op: Equation, element: Element) -> Element | None:
    groups = _suspects(op, element)
    if not groups:
        return None
    slot = op.outputs.index(element.value)

    bad = [value.bad for value in op.inputs]

    def spoils(position: int, kept: np.ndarray) -> bool:
        healed = list(bad)
        healed[position] = mask = np.array(healed[position])
        mask.flat[kept] = False
        return not np.isfinite(_probe(op, healed)[slot][element.index])

    if op.name in _FACTORINGS:
        return _in_same_matrix(op, element, groups)
    if spoils(groups[0][0], np.arange(0)):
        return None  # it is bad whatever those elements are
    position, kept = next((group for group in groups if spoils(*group)), groups[0])
    return _narrow(op.inputs[position], kept, lambda half: spoils(position, half))


def _narrow(value: TapeValue, kept: np.ndarray, matters: Any) -> Element:
    while len(kept) > 1:
        half = len(kept) // 2
        kept = kept[:half] if matters(kept[:half]) else kept[half:]
    return Element(value, tuple(map(int, np.unravel_index(kept[0], value.shape))))


def _in_same_matrix(op: Equation, element: Element, groups: list[Any]) -> Element | None:
    for position, kept in groups:
        value = op.inputs[position]
        batch = element.index[: max(len(value.shape) - 2, 0)] if op.name != "pure_callback" else ()
        for flat in kept:
            index = tuple(map(int, np.unravel_index(flat, value.shape)))
            if index[: len(batch)] == batch:
                return Element(value, index)
    return None


def readings(element: Element) -> Iterator[Element]:
    """One element of each floating-point input that this element was computed from."""
    op = element.value.op
    if op is None or op.skipped:
        return
    if op.moves:
        yield from filter(None, [_moved_from(op, element)])
    elif op.name in ELEMENTWISE:
        yield from operands(op, element.index)
    elif op.name in _FACTORINGS:
        for value in op.inputs:
            batch = element.index[: max(len(value.shape) - 2, 0)]
            yield Element(value, batch + (0,) * (len(value.shape) - len(batch)))
    else:
        for position, value in enumerate(op.inputs):
            if floats(value.data) is not None and (found := _read(op, position, element)):
                yield found


def _read(op: Equation, position: int, element: Element) -> Element | None:
    value, slot = op.inputs[position], op.outputs.index(element.value)

    def reaches(chosen: np.ndarray) -> bool:
        planted: list[Any] = [None] * len(op.inputs)
        planted[position] = np.zeros(value.shape, bool)
        planted[position].flat[chosen] = True
        result = _probe(op, [each.bad for each in op.inputs], planted)[slot]
        return result is not None and bool(np.isnan(result[element.index]))

    everything = np.arange(math.prod(value.shape))
    if not reaches(everything) or reaches(everything[:0]):
        return None
    return _narrow(value, everything, reaches)
