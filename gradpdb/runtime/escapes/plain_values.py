"""Look for NaN and inf in the program's variables, without running any of its code."""

import cmath
import inspect
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from ... import frames, source
from ...model import Frame, is_array, summarize
from ...model.findings.values import Number
from ...model.value import reader_of

MISSING = object()
_DEEPEST = 6
_MOST_VISITED = 200_000
_MOST_ATTRIBUTES = 200
_SMALL_OBJECT = 8


def resolve(frame: Frame, path: source.Path, or_owner: bool = False) -> object:
    """The value that a path names. If its end cannot be read, the array or container on the way.

    With `or_owner`, a small object such as a meter stands for what its methods and properties
    give: the result is then its attributes.
    """
    name = str(path[0])
    builtins = vars(sys.modules["builtins"])
    value = next((t[name] for t in (frame.locals, frame.globals, builtins) if name in t), MISSING)
    for step in path[1:]:
        if is_array(value) or value is MISSING:
            break
        if isinstance(step, tuple):
            value = _item(value, step[0])
        elif issubclass(type(value), ModuleType):
            value = vars(value).get(str(step), MISSING)
        else:
            is_computed = (
                or_owner and type(inspect.getattr_static(value, str(step), None)) is property
            )
            if is_computed:
                break
            value = frames.attributes_of(value, _MOST_ATTRIBUTES).get(str(step), MISSING)
    if or_owner and path != ("self",) and _is_instance(value):
        attributes = frames.attributes_of(value, _SMALL_OBJECT + 1)
        return attributes if 0 < len(attributes) <= _SMALL_OBJECT else value
    return value


def _is_instance(value: object) -> bool:
    others = (dict, list, tuple, deque, ModuleType)
    return not (
        is_array(value) or is_numpy(value) or callable(value) or issubclass(type(value), others)
    )


def _item(container: Any, key: Any) -> object:
    if issubclass(type(container), dict):
        return dict.get(container, key, MISSING)
    if type(container) in (list, tuple) and type(key) is int and key < len(container):
        return container[key]
    return container


def is_flag(value: object) -> bool:
    """Whether it can only be the outcome of a test or a count, and never a bad value itself."""
    if (reader := reader_of(value)) is not None:
        return reader.layout(value)[0].startswith(("bool", "int", "uint"))
    numpy = sys.modules.get("numpy")
    return issubclass(type(value), (int, numpy.bool_, numpy.integer) if numpy else int)


def is_numpy(value: object) -> bool:
    """Or a plain number: anything numeric that belongs to no framework."""
    numpy = sys.modules.get("numpy")
    return issubclass(type(value), (float, numpy.ndarray, numpy.inexact) if numpy else float)


def bad_number(value: Any) -> Number | None:
    """A NaN or inf that this number or array holds, a NaN if there is one."""
    if issubclass(type(value), (float, complex)):
        return None if cmath.isfinite(value) else value
    summary = summarize(value) if is_array(value) or is_numpy(value) else None
    if summary is None or summary.data is None or not summary.first_bad:
        return None
    return cmath.nan if summary.nans else summary.data[summary.first_bad[0]].item()


def numeric_in(value: object, objects: bool = False) -> Iterator[object]:
    """The floats and arrays inside containers and, with `objects`, inside their attributes too."""
    return (each for each in _walk(value, objects) if is_numpy(each) or is_array(each))


def sequences_in(scopes: list[list[object]]) -> list[Any]:
    """The lists and deques that some frames' variables hold, in attributes too."""
    own = {id(scopes), *map(id, scopes)}
    return [v for v in _walk(scopes, True) if type(v) in (list, deque) and id(v) not in own]


def _walk(value: object, objects: bool) -> Iterator[object]:
    waiting, seen = deque([(value, 0)]), set[int]()
    while waiting and len(seen) < _MOST_VISITED:
        each, depth = waiting.popleft()
        if id(each) in seen or type(each) in (int, str, bool, type(None), FunctionType):
            continue
        seen.add(id(each))
        yield each
        if depth < _DEEPEST and not (is_numpy(each) or is_array(each)):
            members = islice(_members(each, objects), _MOST_VISITED)
            waiting += [(member, depth + 1) for member in members]


def bad_in(value: object, objects: bool = False) -> list[object]:
    return [each for each in numeric_in(value, objects) if bad_number(each) is not None]


def _members(value: Any, objects: bool) -> Iterator[object]:
    cls = type(value)
    if issubclass(cls, dict):
        return iter(list(dict.values(value)))
    for base in (list, tuple, deque):
        if issubclass(cls, base):
            return iter(list(base.__iter__(value)))  # type: ignore[attr-defined]
    if objects and not issubclass(cls, (type, ModuleType)):
        return iter(frames.attributes_of(value, _MOST_ATTRIBUTES).values())
    return iter(())
