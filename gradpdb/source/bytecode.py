"""What the statements that a live frame has just run read and wrote, from its bytecode."""

import dis
import math
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .literals import spells_nonfinite

_ENDS = ("STORE_", "POP_TOP", "POP_JUMP", "RETURN_", "YIELD_VALUE")
_VARIABLES = ("FAST", "NAME", "GLOBAL", "DEREF")
#: numpy's functions that hide or test for bad values, besides those whose names start with `nan`.
_MASKING = frozenset({"where", "select", "fmax", "fmin", "isnan", "isinf", "isfinite"})


class BytecodeStatement(NamedTuple):
    """What one statement's bytecode reads and writes."""

    loads: set[str]
    stores: set[str]
    last: str
    #: Whether it is an augmented assignment, whose operand numpy has already overwritten.
    in_place: bool
    #: Whether it masks bad values, or writes some: after that, nobody can say whose they are.
    doubtful: bool


def statements_since(
    frame: FrameType, lasti: int, variables: dict[str, Any]
) -> Iterator[BytecodeStatement]:
    """The statement at `lasti`, and those after it that may have run."""
    instructions = list(_instructions(frame.f_code))
    variables = {**frame.f_builtins, **variables}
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
) -> BytecodeStatement:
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
    return BytecodeStatement(loads, stores, instructions[-1].opname, in_place, doubtful)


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
            if loaded is float and type(given) is str and spells_nonfinite(given):
                return True
            loaded = None
        elif name.startswith("LOAD_"):
            loaded = variables.get(given[-1] if type(given) is tuple else given)
        if _is_masking(loaded):
            return True
    return False


def _is_masking(value: object) -> bool:
    np = sys.modules["numpy"]  # it has just warned
    kinds = (np.ufunc, type(np.where), FunctionType)
    name = getattr(value, "__name__", "") if type(value) in kinds else ""
    return (name in _MASKING or name.startswith("nan")) and name in vars(np)
