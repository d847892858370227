"""Find where plain numpy code, such as an optimizer's step or a simulator, made a NaN or an inf.

No framework sees those ops, but numpy warns of them. A warning alone proves nothing, since its
value may be masked. So the value is followed through the assignments after it, and it is blamed
only for the arrays that it demonstrably went into.
"""

import cmath
import re
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any

from ... import frames, source
from ...frames import Snapshot, store
from ...frames.code import info_of
from ...frames.snapshot import read_locals
from ...model import Finding, Site, Stack, blamed_frame
from ...model.findings import values as v
from ...model.findings.doubts import Line
from .. import backends
from ..faults import contained
from ..patching import patch
from . import plain_values

_MESSAGE = re.compile(r"(invalid value|overflow|divide by zero) encountered in (?:scalar )?(\w+)")
_MOST_ITEMS = 200
_LOOK_AHEAD = 5
#: A list or a deque this long is a store of many samples.
_LONG = 8


@dataclass(eq=False)
class NumpyBirth:
    """An op of plain numpy that warned of making a NaN or an inf. It is a `ValueHistory`."""

    op: str
    message: str
    snapshot: Snapshot | None
    #: Whether numpy said that it made NaN; else it made only inf.
    nan: bool
    #: The non-finite arrays that the value went into: each itself, or held within the budget.
    arrays: list[Any] = field(default_factory=list)
    #: Whether none of the next few statements masks it.
    survived: bool = False
    #: The arrays within reach that were finite then. It may yet be stored into one of them.
    buffers: list["weakref.ref[Any]"] = field(default_factory=list)
    is_deliberate, is_made = False, True

    def line(self) -> Line:
        return None if self.snapshot is None else self.snapshot.origin()

    def event(self, value: v.Number, dtype: str = "") -> v.Made:
        site = Site(frames.thaw(self.snapshot))
        return v.Made(op=self.op, site=site, value=value, dtype=dtype, numpy_said=self.message)

    def finding(self, arrival: v.Arrival) -> Finding:
        made = self.event(arrival.value)
        return Finding(
            framework=backends.any_framework(),
            kind="forward-nonfinite",
            symptom=arrival,
            events=(made,),
            culprit=made,
        )


class _PendingWarning(threading.local):
    """The warning whose value each thread has yet to follow."""

    #: With where its frames stood, until the program next uses a framework.
    pending: tuple[NumpyBirth, list[tuple[FrameType, int]]] | None = None


thread = _PendingWarning()
births: deque[NumpyBirth] = deque(maxlen=16)
_tracers: list[Callable[[FrameType], bool]] = []


def listen(undo: ExitStack, is_paused: Callable[[], object]) -> None:
    show = getattr(warnings, "_showwarnmsg", None)
    if show is None:
        return

    def show_and_note(warning: warnings.WarningMessage) -> None:
        if warning.category is RuntimeWarning and not is_paused() and backends.installed():
            with contained("noting a numpy warning"):
                _note(str(warning.message), sys._getframe().f_back)
        show(warning)

    patch(undo, warnings, "_showwarnmsg", show_and_note)
    undo.callback(births.clear)
    undo.callback(setattr, thread, "pending", None)


def leave_to(undo: ExitStack, is_traced: Callable[[FrameType], bool]) -> None:
    """For a framework that computes with numpy: under such a frame, a warning is its business."""
    _tracers.append(is_traced)
    undo.callback(_tracers.remove, is_traced)


def _note(message: str, frame: FrameType | None) -> None:
    found = _MESSAGE.fullmatch(message)
    stack = _program_frames(frame) if found else []
    if not found or not stack:
        return
    nan = found[1] == "invalid value"
    frame, lasti = stack[0]
    if (pending := thread.pending) and pending[1][0][0] is frame:
        info = info_of(frame.f_code, frame.f_globals)
        if info.line(pending[1][0][1]) == info.line(lasti):
            pending[0].nan |= nan
            return
    settle()
    variables = _variables(frame)
    statement, *following = islice(source.statements_since(frame, lasti, variables), _LOOK_AHEAD)
    if statement.doubtful:
        return
    read = () if statement.in_place else statement.loads
    earlier = [_birth_of(array) for name in read for array in _bad_arrays(variables.get(name))]
    if None in earlier:
        return  # it had a bad operand of unknown origin
    birth = next(filter(None, earlier), None)
    if birth is None:
        snapshot = store.capture(frame)
        birth = NumpyBirth(found[2], message, snapshot and snapshot.lasting(), nan)
        birth.survived = not any(s.doubtful and s.loads & statement.stores for s in following)
        birth.buffers = _buffers_in(stack) if birth.survived else []
        births.append(birth)
    birth.nan |= nan
    thread.pending = birth, stack


def _program_frames(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    """Innermost first. None if a framework is running the op, and so records it itself."""
    stack = []
    while frame is not None and not (info := info_of(frame.f_code, frame.f_globals)).is_root:
        if any(is_traced(frame) for is_traced in _tracers):
            return []
        if not info.hidden:
            stack.append((frame, frame.f_lasti))
        frame = frame.f_back
    return stack


def settle() -> None:
    """Note the arrays that the last warning's value has gone into since."""
    pending, thread.pending = thread.pending, None
    if pending is not None:
        birth, stack = pending
        for frame, lasti in stack:
            if not _follow(birth, frame, lasti):
                break


def _follow(birth: NumpyBirth, frame: FrameType, lasti: int) -> bool:
    """Go through what a frame has run since. Returns whether the value may have been returned."""
    variables = _variables(frame)
    holders: set[str] = set()
    returned = False
    for position, statement in enumerate(source.statements_since(frame, lasti, variables)):
        if position and not holders:
            break
        loads, targets = statement.loads, statement.stores
        carries = not position or not holders.isdisjoint(loads)
        others = {
            name
            for name in (loads - targets - holders if carries else ())
            if any(_birth_of(each) is not birth for each in _bad_arrays(variables.get(name)))
        }
        if statement.last == "STORE_SUBSCR":
            # The container that was written to is a newly bad one, or else it may be any holder.
            if len(others) != 1:
                holders -= loads
                continue
            targets, others = others, set()
        holders -= targets
        if carries and not others and not statement.doubtful:
            returned |= statement.last.startswith(("RETURN_", "YIELD_"))
            holders |= {name for name in targets if _bad_arrays(variables.get(name))}
    arrays = [array for name in holders for array in _bad_arrays(variables[name])]
    birth.arrays += [_keep(array) for array in arrays if _birth_of(array) is None]
    del birth.arrays[:-_MOST_ITEMS]
    return returned


def _variables(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_globals, **read_locals(frame, info_of(frame.f_code, frame.f_globals))}


def _bad_arrays(value: object) -> list[Any]:
    """In a variable, or in a small container."""
    if type(value) in (list, tuple, dict, deque) and len(value) > _MOST_ITEMS:  # type: ignore[arg-type]
        return []
    numeric = filter(plain_values.is_numpy, plain_values.numeric_in(value))
    return [each for each in numeric if plain_values.bad_number(each) is not None]


def _arrays_in(variables: object) -> Iterator[Any]:
    found = plain_values.numeric_in(variables, objects=True)
    return (each for each in found if type(each) is sys.modules["numpy"].ndarray)


def _buffers_in(stack: list[tuple[FrameType, int]]) -> list["weakref.ref[Any]"]:
    arrays = _arrays_in([list(_variables(frame).values()) for frame, _ in stack])
    floats = (each for each in arrays if each.dtype.kind == "f" and each.size > 1)
    finite = (each for each in floats if sys.modules["numpy"].isfinite(each).all())
    return [weakref.ref(each) for each in islice(finite, _MOST_ITEMS)]


def _keep(value: Any) -> Any:
    nbytes = getattr(value, "nbytes", 0)
    return store.budget.keep(value, nbytes) if nbytes > frames.SMALL else value


def _values_of(birth: NumpyBirth) -> list[Any]:
    return [each.get() if type(each) is frames.Kept else each for each in birth.arrays]


def _birth_of(array: Any) -> NumpyBirth | None:
    base = getattr(array, "base", None)
    for birth in list(births):
        if any(each is not None and (each is array or each is base) for each in _values_of(birth)):
            return birth
    return None


def copied(array: Any) -> Any:
    """A copy that has the same origin."""
    copy = array.copy()
    if births and (birth := _birth_of(array)) is not None:
        birth.arrays.append(copy)
        del birth.arrays[_MOST_ITEMS:]
    return copy


def lines() -> list[Line]:
    """Of the values that may be in any plain number by now."""
    return [birth.line() for birth in births if birth.survived]


def history_of(value: Any, stack: Stack = ()) -> NumpyBirth | None:
    """What made a number or an array non-finite. It may be a copy, or a batch, of one that was
    followed. `stack` is where it turned up, for one that was put together there.
    """
    settle()
    number = plain_values.bad_number(value) if births and plain_values.is_numpy(value) else None
    if number is None:
        return None
    candidates = [birth for birth in births if birth.nan or not cmath.isnan(number)]
    if (found := _birth_of(value)) is not None:
        return found if found in candidates else None
    tests = (
        _is_part,
        _is_drawn_from_buffer,
        partial(_is_computed_at, stack),
        partial(_is_sampled_in, stack),
    )
    for test in tests:
        if len(matches := [birth for birth in candidates if test(value, birth)]) == 1:
            return matches[0]
    return None


def _finite_elements(value: Any) -> Any:
    np = sys.modules["numpy"]
    elements = np.ravel(value)
    return np.unique(elements[np.isfinite(elements)])


def _holds(whole: Any, part: Any) -> bool:
    """Whether all of a part's finite elements are in the whole, which may have a wider dtype."""
    np = sys.modules["numpy"]
    with np.errstate(all="ignore"):
        return bool(np.isin(_finite_elements(part), whole.astype(np.asarray(part).dtype)).all())


def _is_equal(value: Any, whole: Any) -> bool:
    """A framework may have narrowed the dtype on the way in."""
    np = sys.modules["numpy"]
    with np.errstate(all="ignore"):
        return bool(np.array_equal(value, whole.astype(np.asarray(value).dtype), equal_nan=True))


def _is_part(value: Any, birth: NumpyBirth) -> bool:
    np, distinct = sys.modules["numpy"], _finite_elements(value)
    wholes = [whole for whole in _values_of(birth) if type(whole) is np.ndarray]
    # A few round numbers could be anybody's.
    telling = np.count_nonzero(distinct != np.round(distinct, 2)) >= 2
    # And so could a lone NaN, unless it is known to have gone unmasked.
    can_tell = bool(distinct.size) or (birth.survived and np.size(value) > 1)
    return can_tell and any(
        _is_equal(value, whole) or (telling and _holds(whole, value)) for whole in wholes
    )


def _spoiled_buffers(birth: NumpyBirth) -> list[Any]:
    alive = (each() for each in birth.buffers)
    return [each for each in alive if plain_values.bad_number(each) is not None]


def _is_drawn_from_buffer(value: Any, birth: NumpyBirth) -> bool:
    """A buffer was finite before the warning, is not now, and has the value's other elements."""
    return any(_holds(buffer, value) for buffer in _spoiled_buffers(birth))


def _is_computed_at(stack: Stack, value: Any, birth: NumpyBirth) -> bool:
    """The running call's arguments are computed from bad arrays, all of which are that birth's."""
    frame = blamed_frame(stack)
    if frame is None or source.writes_out_nonfinite(frame):
        return False
    operands = (plain_values.resolve(frame, path) for path in source.operands_read(frame))
    known, bad = [*_values_of(birth), *_spoiled_buffers(birth)], _bad_arrays(list(operands))
    return bool(bad) and all(any(_is_alike(each, other) for other in known) for each in bad)


def _is_sampled_in(stack: Stack, value: Any, birth: NumpyBirth) -> bool:
    """The bad value lies in a long list, and the only other one in reach is the batch itself."""
    variables = [list({**f.globals, **f.locals}.values()) for f in stack if f.owner == "user"]
    stores = [each for each in plain_values.sequences_in(variables) if len(each) >= _LONG]

    def is_known(each: object) -> bool:
        return any(_is_alike(each, other) for other in _values_of(birth))

    if not (birth.survived and any(map(is_known, plain_values.bad_in(stores, objects=True)))):
        return False
    others = filter(plain_values.is_numpy, plain_values.bad_in(variables, objects=True))
    return all(is_known(each) or _is_alike(each, value) for each in others)


def _is_alike(one: Any, other: Any) -> bool:
    """A snapshot holds a copy of a small array, so identity is too much to ask."""
    np = sys.modules["numpy"]
    if one is other or type(one) is not np.ndarray or type(other) is not np.ndarray:
        return one is other
    return one.size == other.size and _holds(one, other)
