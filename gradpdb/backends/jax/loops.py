"""Run a long loop compiled, and interpret only those iterations that a bad element's way needs.

The carry is kept at some iterations. To follow an element, bisection between two of those finds the
iteration in which it became what it is. Compiled code so only proposes where to look: what happened
there is always seen op by op.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from ...model.findings.doubts import CannotRerunError, Obstacle
from . import private
from .arrays import floats, is_inexact, is_key, to_host
from .compiled import is_tagged, tagged
from .jaxprs import bytes_of
from .primitives import moved
from .progress import status
from .tape import Index, Tape, TapeValue, Where
from .walk import find_made, given

Values = Sequence[TapeValue]
#: Interprets the iteration of this number from this carry. Gives the new carry, then its rows.
Interpret = Callable[[int, Values], Values]

#: How many carries are kept of a first pass: fewer if they would take more than these bytes.
_MOST_KEPT, _FEWEST_KEPT, _BYTES_KEPT = 32, 8, 2**30
_FINITE, _INF, _NAN, _GIVEN_NAN = range(4)


class NotCompiledError(Exception):
    """The loop cannot be compiled apart from its program, and has to be interpreted."""


def stretches_for(carry: Values) -> int:
    size = sum(map(bytes_of, carry)) or 1
    return max(_FEWEST_KEPT, min(_MOST_KEPT, _BYTES_KEPT // size))


class _After(NamedTuple):
    """The `tape.Skipped` of a loop's values after so many iterations."""

    loop: "CompiledLoop"
    done: int

    def cause(self, slot: int, index: Index) -> tuple[TapeValue, Index]:
        return self.loop.cause(self.done, slot, index)

    def earliest(self, slot: int, among: np.ndarray) -> np.ndarray:
        return self.loop.earliest(self.done, slot, among)

    def relapses(self, slot: int, index: Index) -> Iterator[TapeValue]:
        return self.loop.relapses(self.done, slot, index)

    def last(self, slot: int, among: Any) -> TapeValue | None:
        return self.loop.last(self.done, slot, among)


class CompiledLoop:
    """What scans and whiles share. Iterations are counted in the order in which they ran."""

    name: str

    def __init__(
        self, tape: Tape, where: Where, inputs: Values, carry: Values, interpret: Interpret
    ) -> None:
        self.tape, self.where, self.initial = tape, where, carry
        self.length = self._completed = 0
        self._inputs, self._interpret = inputs, interpret
        self._time = tape.now()
        self._carries: dict[int, Values] = {0: carry}
        self._results: dict[int, Values] = {}
        if any(each.has_bad for each in inputs):
            find_made(tape)
        self._since = min((each.since for each in inputs if each.has_made), default=self._time)

    def number_of(self, count: int) -> int:
        """What the user calls the iteration before which so many had run."""
        raise NotImplementedError

    def count_of(self, number: int) -> int:
        raise NotImplementedError

    def _advance(self, carry: Sequence[Any], start: int, stop: int) -> Sequence[Any]:
        """The carry before iteration `stop`. No kept carry lies between the two."""
        raise NotImplementedError

    def _arrays_at(self, done: int) -> list[Any]:
        return [_marked(each) if not done else each.data for each in self._carries[done]]

    def _keep(self, done: int, arrays: Sequence[Any]) -> Values:
        """Put on the tape the carry after so many iterations, and any rows that follow it."""
        after = _After(self, done)
        values = self.tape.add_skipped(
            self.name, self._inputs, self.where, self._time, after, arrays
        )
        for slot, value in enumerate(values):
            if value.has_bad:
                # From the array at hand: a large value is in the file by now.
                value.set_made(self._guess_made(slot, floats(arrays[slot])), self._since)
        self._carries[done] = values[: len(self.initial)]
        return values

    def _guess_made(self, slot: int, numbers: Any) -> Any:
        """Too much rather than too little: following an element shows what it really is."""
        made = ~is_tagged(numbers)
        if slot < len(self.initial) and (was_given := given(self.initial[slot])) is not None:
            made = made & ~(was_given & (self.initial[slot].numbers == numbers))
        return made

    def results_of(self, count: int) -> Values:
        """Interpret one iteration, once."""
        if count not in self._results:
            start = max(each for each in self._carries if each <= count)
            if start < count:
                self._keep(count, self._advance(self._arrays_at(start), start, count))
            with self.tape.at((*self._time, count)):
                self._results[count] = self._interpret(self.number_of(count), self._carries[count])
            find_made(self.tape)
        return self._results[count]

    def reach(self, number: int) -> None:
        if 0 <= (count := self.count_of(number)) < self._completed:
            self.results_of(count)

    def cause(self, done: int, slot: int, index: Index) -> tuple[TapeValue, Index]:
        if slot >= len(self.initial):
            count, index = self.count_of(index[0]), index[1:]
        elif (turned := self._turning_point(done, slot, partial(_sort, index))) is None:
            return self.initial[slot], index
        else:
            count = turned
        value = self.results_of(count)[slot]
        if np.isfinite(value.numbers[index]):
            raise CannotRerunError(Obstacle.ITERATION_DIFFERS, f"{self.number_of(count):,}")
        return value, index

    def relapses(self, done: int, slot: int, index: Index) -> Iterator[TapeValue]:
        def healed(carry: Sequence[Any]) -> list[Any]:
            array = np.array(to_host(carry[slot]))
            array[index] = 0
            return [*carry[:slot], array, *carry[slot + 1 :]]

        # A carry that was kept on the way has only iterations before the element went bad.
        kept = sorted(self._carries) if slot < len(self.initial) and done == self.length else []
        for start, stop in pairwise(kept):
            carry: Sequence[Any] = self._arrays_at(start)
            if _sort(index, self._advance(healed(carry), start, stop)[slot]) != _FINITE:
                for count in range(start, stop):
                    carry = self._advance(healed(carry), count, count + 1)
                    if _sort(index, carry[slot]) != _FINITE:
                        yield self.results_of(count)[slot]

    def last(self, done: int, slot: int, among: Any) -> TapeValue | None:
        if slot >= len(self.initial):
            return None
        value, count = self._carries[done][slot], done - 1
        if len(value.shape) <= self.where.maps and is_inexact(value.dtype):
            turned = self._turning_point(done, slot, lambda array: to_host(array)[among].tobytes())
            if turned is None:
                return self.initial[slot]
            count = turned
        return self.results_of(count)[slot]

    def earliest(self, done: int, slot: int, among: np.ndarray) -> np.ndarray:
        if slot >= len(self.initial):
            rows = np.flatnonzero(among.reshape(len(among), -1).any(1)).tolist()
            return among & _by_rows(np.arange(len(among)) == min(rows, key=self.count_of), among)
        at_first = _marked(self.initial[slot])
        was_fine = among & (np.isfinite(at_first) | is_tagged(at_first))

        def bad_in(array: Any) -> np.ndarray:
            return was_fine & ~np.isfinite(host := to_host(array)) & ~is_tagged(host)

        count = self._turning_point(done, slot, lambda array: bool(bad_in(array).any()))
        if count is None or not (first := bad_in(self.results_of(count)[slot].data)).any():
            return among
        return first

    def _turning_point(self, done: int, slot: int, sort: Callable[[Any], object]) -> int | None:
        """The iteration that gave a part of the carry the sort that it has. None if it began so."""

        def kept_sort(count: int) -> object:
            value = self._carries[count][slot]
            return sort(value.data if count else _marked(value))

        final, high = kept_sort(done), done
        for low in sorted((each for each in self._carries if each < done), reverse=True):
            if kept_sort(low) != final:
                break
            high = low
        else:
            return None
        carry: Sequence[Any] = self._arrays_at(low)
        while high - low > 1:
            middle = (low + high) // 2
            arrays = self._advance(carry, low, middle)
            if sort(arrays[slot]) == final:
                high = middle
            else:
                low, carry = middle, arrays
                if sum(map(bytes_of, carry)) * _MOST_KEPT**2 < _BYTES_KEPT:
                    self._keep(low, carry)  # the next element is likely to have turned just before
        if low not in self._carries:
            self._keep(low, carry)
        return low

    @contextmanager
    def _first_pass(self, start: int, stop: int, total: int | None) -> Iterator[None]:
        """Around a stretch. If a callback raises, so will the interpreter, which knows where."""
        status.loop = self.number_of(start) if total is None else start, total
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not private.is_callback_error(error):
                raise NotCompiledError from error
            self._completed = self._raising_point(start, stop)
            self.tape.loops.append(self)
            self.results_of(self._completed)
            raise
        except CannotRerunError:
            raise
        except Exception as error:
            raise NotCompiledError from error
        finally:
            status.loop = None

    def _raising_point(self, low: int, high: int) -> int:
        carry: Sequence[Any] = self._arrays_at(low)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                low, carry = middle, self._advance(carry, low, middle)
            except (jax.errors.JaxRuntimeError, ValueError):
                high = middle
        if low not in self._carries:
            self._keep(low, carry)
        return low

    def _finish(self, arrays: Sequence[Any]) -> Values:
        self.tape.loops.append(self)
        self.tape.iterations += self.length
        self._completed = self.length
        return self._keep(self.length, arrays)


class CompiledScan(CompiledLoop):
    """Its rows go to the compiled code `size` at a time, and a carry is kept after each lot."""

    name = "scan"

    def run(self, params: dict[str, Any], stretch: Callable[..., Any], size: int) -> Values:
        fixed, carried = private.scan_sizes(params)
        self.length, self._reverse = params["length"], params["reverse"]
        self._stretch, self._size = stretch, size
        self._consts, self._rows = self._inputs[:fixed], self._inputs[fixed + carried :]
        self._lot: tuple[int, list[Any]] | None = None
        consts, carry = _on_device(self._consts), self._arrays_at(0)
        whole_rows = [_marked(each) for each in self._rows]
        columns = [_Column(self.length) for _ in params["jaxpr"].out_avals[carried:]]
        for start in range(0, self.length, size):
            stop = min(start + size, self.length)
            if start:
                self._keep(start, carry)
            with self._first_pass(start, stop, self.length):
                rows = self._lot_of(whole_rows, start)
                carry, lots = jax.block_until_ready(stretch(consts, carry, rows, 0, stop - start))
            for column, lot in zip(columns, lots, strict=True):
                column.fill(self.number_of(np.arange(start, stop)), lot)  # type: ignore[arg-type]
        del whole_rows
        return self._finish([*carry, *(column.whole() for column in columns)])

    def number_of(self, count: int) -> int:
        return self.length - 1 - count if self._reverse else count

    def count_of(self, number: int) -> int:
        return self.number_of(number)

    def _guess_made(self, slot: int, numbers: Any) -> Any:
        """Some ops drop the tag. If only some rows were given a NaN, the others are suspect."""
        made = super()._guess_made(slot, numbers)
        for row in self._rows if slot >= len(self.initial) else ():
            if (gaps := given(row)) is not None:
                if gaps.shape != numbers.shape:
                    gaps = _by_rows(gaps.reshape(len(gaps), -1).any(1), numbers)
                if np.any(made & ~gaps & np.isnan(numbers)):
                    made = made & ~gaps
        return made

    def _lot_of(self, whole_rows: Any, start: int) -> list[Any]:
        counts = np.minimum(np.arange(start, start + self._size), self.length - 1)
        numbers = self.number_of(counts)  # type: ignore[arg-type]
        return [moved(lambda whole: [whole[numbers]], each)[0] for each in whole_rows]

    def _advance(self, carry: Sequence[Any], start: int, stop: int) -> Sequence[Any]:
        first = start - start % self._size
        if self._lot is None or self._lot[0] != first:
            self._lot = first, self._lot_of(map(_marked, self._rows), first)
        consts = [_marked(each) for each in self._consts]
        arrays = self._stretch(consts, list(carry), self._lot[1], start - first, stop - first)[0]
        return jax.block_until_ready(arrays)  # type: ignore[no-any-return]


class _Column:
    """One of a scan's stacked results, on the host."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._key_kind: Any = None
        self._array: Any = None

    def fill(self, numbers: np.ndarray, lot: Any) -> None:
        if is_key(lot):
            self._key_kind, lot = jax.random.key_impl(lot), jax.random.key_data(lot)
        if self._array is None:
            self._array = np.empty((self._length, *lot.shape[1:]), lot.dtype)
        self._array[numbers] = np.asarray(lot)[: len(numbers)]

    def whole(self) -> Any:
        if self._key_kind is None:
            return self._array
        return jax.random.wrap_key_data(self._array, impl=self._key_kind)


class CompiledWhile(CompiledLoop):
    """What is left of a while after `first` iterations. Its stretches grow as it goes on."""

    name = "while"

    def run(self, stretch: Callable[..., Any], first: int) -> Values:
        self._stretch, self._first = stretch, first
        self._consts = self._inputs[: len(self._inputs) - len(self.initial)]
        consts, carry = _on_device(self._consts), self._arrays_at(0)
        while True:
            most = max(8, self.length * 4 // stretches_for(self.initial))
            with self._first_pass(self.length, self.length + most, None):
                count, carry = jax.block_until_ready(stretch(consts, carry, np.int32(most)))
            self.length += int(count)
            if count < most:
                return self._finish(carry) if self.length else self.initial
            self._keep(self.length, carry)

    def number_of(self, count: int) -> int:
        return self._first + count

    def count_of(self, number: int) -> int:
        return number - self._first

    def _advance(self, carry: Sequence[Any], start: int, stop: int) -> Sequence[Any]:
        consts = [_marked(each) for each in self._consts]
        arrays = self._stretch(consts, list(carry), np.int32(stop - start))[1]
        return jax.block_until_ready(arrays)  # type: ignore[no-any-return]


def _marked(value: TapeValue) -> Any:
    """Its array, of no weak type, with each NaN that no op made tagged."""
    data = value.data if is_key(value.data) else to_host(value.data)
    was_given = given(value)
    return data if was_given is None else tagged(data, was_given & np.isnan(value.numbers))


def _by_rows(mask: Any, array: np.ndarray) -> np.ndarray:
    return mask.reshape((-1,) + (1,) * (array.ndim - 1))


def _on_device(values: Values) -> list[Any]:
    return [jax.device_put(_marked(each)) for each in values]


def _sort(index: Index, array: Any) -> int:
    element = np.array(to_host(array)[index])
    if np.isnan(element):
        return _GIVEN_NAN if is_tagged(element) else _NAN
    return _FINITE if np.isfinite(element) else _INF
