"""Find where plain numpy code, such as an optimizer's step, made a NaN or an inf.

autograd never sees those ops, but numpy warns of them. A warning alone proves nothing, since its
value may be masked. So the value is followed through the assignments after it, and it is blamed
only for the arrays that it demonstrably went into.
"""

import dis
import math
import re
import sys
import threading
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ... import source
from ...frames import Snapshot, store
from ...frames.code import info_of
from ...frames.snapshot import read_locals
from ...runtime import session
from ...runtime.faults import contained
from ...runtime.patching import patch
from . import internals, values

_MESSAGE = re.compile(r"(invalid value|overflow|divide by zero) encountered in (?:scalar )?(\w+)")
_ENDS = ("STORE_", "POP_TOP", "POP_JUMP", "RETURN_", "YIELD_VALUE")
_VARIABLES = ("FAST", "NAME", "GLOBAL", "DEREF")
#: numpy's functions that hide or test for bad values, besides those whose names start with `nan`.
_MASKING = frozenset({"where", "select", "fmax", "fmin", "isnan", "isinf", "isfinite"})
_MOST_ITEMS = 200


@dataclass(eq=False)
class NumpyBirth:
    """An op of plain numpy that warned of making a NaN or an inf."""

    op: str
    message: str
    snapshot: Snapshot | None
    #: Whether numpy said that it made NaN; else it made only inf.
    nan: bool
    #: The non-finite arrays that the value went into, as `values.keep` holds them.
    arrays: list[Any] = field(default_factory=list)


class _Statement(NamedTuple):
    """What one statement's bytecode reads and writes."""

    loads: set[str]
    stores: set[str]
    last: str
    #: Whether it is an augmented assignment, whose operand numpy has already overwritten.
    in_place: bool
    #: Whether it masks bad values, or writes some: after that, nobody can say whose they are.
    doubtful: bool


class _PendingWarning(threading.local):
    """The warning whose value each thread has yet to follow."""

    #: The last warning and where its frames stood, until the program next uses autograd.
    pending: tuple[NumpyBirth, list[tuple[FrameType, int]]] | None = None


thread = _PendingWarning()
births: deque[NumpyBirth] = deque(maxlen=16)


def listen(undo: ExitStack) -> None:
    show = getattr(warnings, "_showwarnmsg", None)
    if show is None:
        return

    def show_and_note(warning: warnings.WarningMessage) -> None:
        if warning.category is RuntimeWarning and not session.pauses:
            with contained("noting a numpy warning"):
                _note(str(warning.message), sys._getframe().f_back)
        show(warning)

    patch(undo, warnings, "_showwarnmsg", show_and_note)
    undo.callback(births.clear)
    undo.callback(setattr, thread, "pending", None)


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
    statement = next(_statements(frame, lasti))
    if statement.doubtful:
        return
    variables = _variables(frame)
    read = () if statement.in_place else statement.loads
    earlier = [_birth_of(array) for name in read for array in _bad_arrays(variables.get(name))]
    if None in earlier:
        return  # it had a bad operand of unknown origin
    birth = next(filter(None, earlier), None)
    if birth is None:
        snapshot = store.capture(frame)
        birth = NumpyBirth(found[2], message, snapshot and snapshot.lasting(), nan)
        births.append(birth)
    birth.nan |= nan
    thread.pending = birth, stack


def _program_frames(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    """Innermost first. None if autograd is running the op, since a node then records it."""
    stack = []
    while frame is not None and not (info := info_of(frame.f_code, frame.f_globals)).is_root:
        if internals.is_tracing_op(frame) or frame.f_globals.get("__package__") == __package__:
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
    for position, statement in enumerate(_statements(frame, lasti)):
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
    birth.arrays += [values.keep(array) for array in arrays if _birth_of(array) is None]
    del birth.arrays[:-_MOST_ITEMS]
    return returned


def _statements(frame: FrameType, lasti: int) -> Iterator[_Statement]:
    """From the bytecode: the statement at `lasti`, and those after it that may have run."""
    instructions = list(_instructions(frame.f_code))
    variables = {**frame.f_builtins, **_variables(frame)}
    start = 0
    for end, (each, following) in enumerate(pairwise([*instructions, None]), 1):
        assert each is not None
        name = each.opname
        goes_on = following and name.startswith("STORE_") and following.opname.startswith("STORE_")
        if following is None or (name.startswith(_ENDS) and not goes_on):
            part, start = instructions[start:end], end
            if part[0].offset > lasti and lasti < frame.f_lasti < each.offset:
                return
            if each.offset >= lasti or following is None:
                yield _statement(part, lasti, variables)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Without the bookkeeping of inlined comprehensions, which would pass for statements."""
    stores_to_skip: Counter[str] = Counter()
    previous = ""
    for each in dis.get_instructions(code):
        name, given = each.opname, each.argval
        first = given[0] if name.startswith("STORE_FAST_") else given
        if name == "LOAD_FAST_AND_CLEAR":
            stores_to_skip[given] = 2  # one in the loop, one that puts the old value back
        elif name.startswith("STORE_FAST") and stores_to_skip[first] > 0:
            stores_to_skip.subtract(given if name == "STORE_FAST_STORE_FAST" else [first])
            if name == "STORE_FAST_LOAD_FAST":
                yield each._replace(opname="LOAD_FAST", argval=given[1])
        elif (previous, name) != ("END_FOR", "POP_TOP"):
            yield each
        previous = name


def _statement(
    instructions: list[dis.Instruction], lasti: int, variables: dict[str, Any]
) -> _Statement:
    loads: set[str] = set()
    stores: set[str] = set()
    in_place = False
    for each in instructions:
        name, given = each.opname, each.argval
        in_place |= name == "BINARY_OP" and each.argrepr.endswith("=") and each.offset == lasti
        if name.startswith(("LOAD_", "STORE_")) and any(sort in name for sort in _VARIABLES):
            names = given if type(given) is tuple else (given,)
            (loads if name.startswith("LOAD_") else stores).update(names)
    doubtful = _masks_or_writes_bad_values(instructions, variables)
    return _Statement(loads, stores, instructions[-1].opname, in_place, doubtful)


def _masks_or_writes_bad_values(
    instructions: list[dis.Instruction], variables: dict[str, Any]
) -> bool:
    """Judged by the objects that the statement uses, whatever the program calls them."""
    loaded: object = None
    for each in instructions:
        name, given = each.opname, each.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            loaded = vars(loaded).get(given) if type(loaded) is ModuleType else None
            if type(loaded) is float and not math.isfinite(loaded):  # such as `np.inf`
                return True
        elif name == "LOAD_CONST":
            if loaded is float and type(given) is str and source.spells_nonfinite(given):
                return True
            loaded = None
        elif name.startswith("LOAD_"):
            loaded = variables.get(given[-1] if type(given) is tuple else given)
        if _is_masking(loaded):
            return True
    return False


def _is_masking(value: object) -> bool:
    kinds = (np.ufunc, type(np.where), FunctionType)
    name = getattr(value, "__name__", "") if type(value) in kinds else ""
    return (name in _MASKING or name.startswith("nan")) and name in vars(np)


def _variables(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_globals, **read_locals(frame, info_of(frame.f_code, frame.f_globals))}


def _bad_arrays(value: Any, depth: int = 3) -> list[Any]:
    if type(value) is np.ndarray or issubclass(type(value), (np.inexact, float)):
        return [] if values.finite(value) else [value]
    if depth and type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
        items = list(value.values() if type(value) is dict else value)
        return [array for item in items for array in _bad_arrays(item, depth - 1)]
    return []


def _birth_of(array: Any) -> NumpyBirth | None:
    base = getattr(array, "base", None)
    for birth in list(births):
        if any(each is array or each is base for each in map(values.recall, birth.arrays)):
            return birth
    return None


def copied(array: np.ndarray) -> np.ndarray:
    """A copy that has the same origin."""
    copy = array.copy()
    if births and (birth := _birth_of(array)) is not None:
        birth.arrays.append(copy)
        del birth.arrays[_MOST_ITEMS:]
    return copy


def origin_of(array: Any, number: Any) -> NumpyBirth | None:
    """What made an array non-finite. It may be a copy, or a batch, of one that was followed."""
    found = _birth_of(array) or next((b for b in list(births) if _is_part(array, b)), None)
    return found if found and (found.nan or not np.isnan(number)) else None


def _is_part(array: Any, birth: NumpyBirth) -> bool:
    elements = values.flat(array)
    distinct = np.unique(elements[np.isfinite(elements)])
    wholes = [whole for whole in map(values.recall, birth.arrays) if type(whole) is np.ndarray]
    # A few round numbers could be anybody's.
    telling = np.count_nonzero(distinct != np.round(distinct, 2)) >= 2
    return any(
        np.array_equal(array, whole, equal_nan=True) or (telling and np.isin(distinct, whole).all())
        for whole in wholes
        if distinct.size
    )
