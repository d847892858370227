"""Remember where an array became non-finite, for when it is passed to a later call that fails."""

import math
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from ... import frames
from ...model import Stack, describe
from ...model.findings.finding import LoopIndex
from ...model.findings.values import OutOfRange
from . import private
from .arrays import floats
from .calls import badness

_MOST_ARRAYS = 4096
#: Common ops that make nothing non-finite short of an overflow. Reading a result means waiting.
_TAME = frozenset(
    """abs absolute add astype broadcast_in_dim clip concatenate convert_element_type copy cos
    dynamic_slice gather max maximum min minimum neg negative reduce_max reduce_min
    reduce_sum relu reshape select_n sin slice squeeze stage sub subtract sum tanh transpose
    where""".split()  # noqa: SIM905
)
_POINTWISE = frozenset({"div", "log", "sqrt", "rsqrt", "exp", "pow", "mul", "sub", "cos", "sin"})


class EarlierBirth(NamedTuple):
    """The op and the stack that made a bad array before the call that failed."""

    stack: Stack
    op: str
    position: tuple[LoopIndex, ...] = ()
    #: For an eager op whose operands line up with its result: their first bad element.
    at: tuple[int, ...] = ()
    operands: tuple[float, ...] = ()
    result: float | None = None
    out_of_range: OutOfRange | None = None


class Origin(NamedTuple):
    """What is remembered of a bad array."""

    #: By an op; on purpose, as a literal; or outside JAX, and first seen here.
    how: Literal["made", "written", "given"]
    #: Finding the place may take a second run, so it waits until a failure needs it.
    birth: Callable[[], EarlierBirth | None]
    #: For an array of booleans or integers: the bad value that it was computed from.
    value: float = math.nan


_origins: dict[int, tuple["weakref.ref[Any]", Origin]] = {}


def forget() -> None:
    _origins.clear()


def origin_of(array: Any) -> Origin | None:
    reference, origin = _origins.get(id(array), (None, None))
    return origin if reference and reference() is array else None


def may_concern(op: str, args: Sequence[Any], output: Any) -> bool:
    """Whether an eager op's result is worth reading."""
    if getattr(output, "dtype", None) == np.float16:  # there, any op overflows easily
        return True
    return op.lstrip("_") not in _TAME or any(
        id(arg) in _origins or (isinstance(arg, float) and not math.isfinite(arg)) for arg in args
    )


def remember(array: Any, origin: Origin) -> None:
    if type(array) is private.ArrayImpl:
        if len(_origins) >= _MOST_ARRAYS:
            del _origins[next(iter(_origins))]
        _origins[id(array)] = weakref.ref(array, partial(_drop, _origins, id(array))), origin


def _drop(origins: dict[int, Any], key: int, _: object) -> None:
    origins.pop(key, None)


def here(how: Any, op: str, *element: Any) -> Origin:
    snapshot = frames.store.capture(sys._getframe(1))
    return Origin(how, lambda: EarlierBirth(frames.thaw(snapshot), op, (), *element))


def made_by(op: str, inputs: Sequence[Any], result: Any, outside: OutOfRange | None) -> Origin:
    host = floats(result)
    if host is None or host.dtype.kind == "c" or op.removeprefix("arc") not in _POINTWISE:
        return here("made", op, (), (), None, outside)
    at = tuple(map(int, np.unravel_index(np.argmin(np.isfinite(host)), host.shape)))
    operands = tuple(float(np.broadcast_to(each, host.shape)[at]) for each in inputs)
    return here("made", op, at, operands, float(host[at]))


def derived(inputs: Sequence[Any]) -> Origin | None:
    """For a result that cannot hold NaN: the origin of an input that is bad, and not on purpose."""
    for each in inputs:
        if (origin := origin_of(each)) is not None and origin.how != "written":
            nan, inf = badness(each)
            return origin._replace(value=math.inf) if inf and not nan else origin
    return None


def inherited(array: Any, inputs: Sequence[Any], op: str) -> Origin | None:
    """The origin of the input that explains this result. None if the op itself does."""
    nan = badness(array)[0]
    explaining = []
    for each in inputs:
        has_nan, has_inf = badness(each)
        if has_nan or has_inf:
            known = origin_of(each)
            is_literal = not isinstance(each, private.ArrayImpl) and not getattr(each, "ndim", 0)
            how = known.how if known else "written" if is_literal else "given"
            if has_nan == nan or how == "made":
                explaining.append((has_nan != nan, how != "made", how, known))
    if not explaining:
        return None
    *_, how, known = min(explaining, key=lambda each: each[:2])
    return known or here(how, op)


class _HeldArray(frames.Held):
    """A JAX array in a snapshot. A large one stays only within the budget."""

    __slots__ = ("kept", "label", "small")

    def __init__(self, array: Any) -> None:
        self.label = describe(str(array.dtype), array.shape)
        large = array.nbytes > frames.SMALL
        self.kept = frames.store.budget.keep(array, array.nbytes) if large else None
        # A copy has no origin: the array itself would chain each step's snapshot to the last.
        self.small = None if large else array if origin_of(array) is None else array.__copy__()

    def thaw(self) -> Any:
        array = self.kept.get() if self.kept else self.small
        return frames.freed(self.label) if array is None or array.is_deleted() else array


def hold_array(array: Any, previous: Any, depth: int) -> Any:
    if type(previous) is _HeldArray and previous.thaw() is array:
        return previous
    return frames.freed("array") if array.is_deleted() else _HeldArray(array)
