"""Read from compiled code which variables it may use."""

import dis
import functools
from collections.abc import Iterator
from itertools import pairwise
from types import (
    CodeType,
)

from .... import frames


@functools.lru_cache(maxsize=256)
def globals_named(code: CodeType) -> tuple[str, ...] | None:
    """None for code that is not the user's."""
    if frames.owner_of(code.co_filename) != "user":
        return None
    return tuple(dict.fromkeys(_names_in(code)))


@functools.lru_cache(maxsize=1024)
def resized_by(code: CodeType) -> frozenset[str]:
    """`a`, `b` and `c`, for code that has `a.resize(...)`, `x.b.resize(...)` or `x["c"].resize`."""
    if "resize" not in _names_in(code):
        return frozenset()
    named = (each.argval for each in dis.get_instructions(code) if type(each.argval) is str)
    found = {first for first, second in pairwise(named) if second == "resize"}
    return frozenset(found).union(*(resized_by(c) for c in code.co_consts if type(c) is CodeType))


def _names_in(code: CodeType) -> Iterator[str]:
    """The names that some code, or code nested in it, may look up outside a function's frame."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
