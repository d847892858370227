"""Turn any value into JSON, within bounds, without its secrets, and running none of its code."""

import logging
import math
import pathlib
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...model import Absent, brief, is_array
from ...runtime.faults import contained
from ..secrets import ENVIRONMENT, Cleaner, fields_of, is_environment, is_secret_name, names_in
from .arrays import Arrays

DEEPEST = 6
#: A container or a string beyond these is a summary: a part of it would pass for the whole.
_MOST_ITEMS = 1000
_MOST_CHARS = 10_000
#: What one variable may take, in items.
_PER_VARIABLE = 5000

CONTAINERS: dict[str, Any] = {
    each.__name__: each for each in (dict, list, tuple, set, frozenset, deque)
}
_PATHS = (pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_OPAQUE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, logging.Logger)
#: A torch module files these away, and its `__getattr__` finds them.
_REGISTRIES = ("_parameters", "_buffers", "_modules")


def absent(text: str) -> dict[str, str]:
    return {"absent": text}


class Encoder:
    """Encodes the values of one dump, within a shared limit."""

    def __init__(self, cleaner: Cleaner, arrays: Arrays, items: int) -> None:
        self._cleaner, self._arrays = cleaner, arrays
        #: How much the whole dump may still take, in items; a string counts by its length.
        self._left = items
        self._room = 0
        self._open: set[int] = set()
        self.rank = 0

    def encode(self, value: Any, secret: bool, depth: int) -> Any:
        self._room = before = min(self._left, _PER_VARIABLE)
        self._open.clear()
        encoded: Any = absent("a value that could not be read")
        with contained("saving a value"):
            encoded = self._value(value, secret, depth)
        self._left -= before - self._room
        return encoded

    def _value(self, value: Any, secret: bool, depth: int) -> Any:
        cls = type(value)
        self._room -= 1
        if value is None or cls is bool:
            return value
        if cls is Absent:
            record = absent(self._cleaner.text(value.text[:_MOST_CHARS]))
            return {**record, "freed": value.freed} if value.freed else record
        if issubclass(cls, (np.number, np.bool_)) and not issubclass(cls, np.timedelta64):
            return {"scalar": self._arrays.add(np.asarray(value), 0)}
        if issubclass(cls, (int, float, complex)):
            return _number(value)
        if issubclass(cls, (str, bytes)) or any(cls is path for path in _PATHS):
            return self._string(value, secret)
        if is_array(value):
            return {"array": self._arrays.add(value, self.rank)}
        if cls is range or cls is slice:
            parts = (value.start, value.stop, value.step)
            if all(part is None or (type(part) is int and abs(part) < 2**53) for part in parts):
                return {cls.__name__: list(parts)}
            return absent(cls.__name__)
        if cls is types.ModuleType:
            name = vars(value).get("__name__")
            return {"module": name if type(name) is str else "?"}
        if is_environment(value):
            return absent(ENVIRONMENT.text)
        if id(value) in self._open:
            return absent(f"the enclosing {_class_name(value)}")
        self._open.add(id(value))
        try:
            base = next((each for each in CONTAINERS.values() if issubclass(cls, each)), None)
            if base is None:
                return self._object(value, secret, depth)
            return self._container(value, base, secret, depth)
        finally:
            self._open.discard(id(value))

    def _string(self, value: Any, secret: bool) -> Any:
        base: Any = bytes if issubclass(type(value), bytes) else str
        if not issubclass(type(value), base):
            value, secret = str(value), False  # a path
        length = base.__len__(value)
        fits = length <= _MOST_CHARS and (length <= 200 or length // 20 <= self._room)
        head = base.__getitem__(value, slice(_MOST_CHARS if fits else 1000))
        cleaned = self._cleaner.string(head, secret)
        if isinstance(cleaned, Absent):
            return absent(cleaned.text)
        if not fits:
            return absent(f"{base.__name__} of {length}, not in the dump: {cleaned[:60]!r}...")
        self._room -= length // 20
        return cleaned if isinstance(cleaned, str) else {"bytes": cleaned.decode("latin-1")}

    def _items(self, pairs: Iterable[tuple[Any, Any]], secret: bool, depth: int) -> list[Any]:
        return [self._value(item, secret or is_secret_name(name), depth) for name, item in pairs]

    def _container(self, value: Any, base: Any, secret: bool, depth: int) -> Any:
        length = base.__len__(value)
        if length and (depth == 0 or length > min(_MOST_ITEMS, self._room)):
            return absent(f"{_class_name(value)} of {length}, not in the dump")
        items = list(dict.values(value) if base is dict else base.__iter__(value))
        names = names_in(value, base, items)
        pairs = list(zip(names, items, strict=False))
        encoded: dict[str, Any] = {base.__name__: self._items(pairs, secret, depth - 1)}
        if base is dict:
            encoded["keys"] = [self._value(key, False, min(depth - 1, 2)) for key, _ in pairs]
        if base in (dict, tuple) and type(value) is not base:
            encoded["class"] = _class_name(value)
        if base is tuple and (fields := fields_of(value)):
            encoded["fields"] = list(fields)
        return encoded

    def _object(self, value: Any, secret: bool, depth: int) -> Any:
        found = {} if issubclass(type(value), _OPAQUE) or depth == 0 else _attributes(value)
        if not found or len(found) > self._room:
            return absent(brief(value).removeprefix("<").removesuffix(">")[:200])
        name = _class_name(value)
        secret = secret or is_secret_name(name)  # a `Credentials` may well call it `token`
        items = self._items(found.items(), secret, depth - 1)
        return {"object": dict(zip(found, items, strict=True)), "class": name}


def _number(value: Any) -> Any:
    """Through the base class, since a subclass's conversions are the user's code."""
    if issubclass(type(value), complex):
        number = complex.__complex__(value)
        return {"complex": [repr(number.real), repr(number.imag)]}
    if issubclass(type(value), float):
        real = float.__float__(value)
        return real if math.isfinite(real) else {"float": repr(real)}
    whole = int.__int__(value)
    if whole.bit_length() > 4 * _MOST_CHARS:
        return absent(f"int of {whole.bit_length()} bits, not in the dump")
    return whole if abs(whole) < 2**53 else {"int": hex(whole)}


def _class_name(value: Any) -> str:
    return str(type.__dict__["__name__"].__get__(type(value)))[:200]


def _attributes(value: Any) -> dict[str, Any]:
    """An object's own dict and slots. No property, `__getattr__` or metaclass is consulted."""
    found: dict[Any, Any] = {}
    for base in type.__dict__["__mro__"].__get__(type(value)):
        members = type.__dict__["__dict__"].__get__(base)
        own = members.get("__dict__")
        if type(own) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            found.update(_pairs(_read(own, value)))
        for name, member in members.items() if "__slots__" in members else ():
            is_slot = type(member) is types.MemberDescriptorType
            if is_slot and (item := _read(member, value)) is not _UNSET:
                found[name] = item
    if all(name in found for name in _REGISTRIES):
        filed = [pair for name in _REGISTRIES for pair in _pairs(found[name])]
        found = {name: item for name, item in found.items() if not name.startswith("_")}
        found.update(filed)
    return {name[:200]: item for name, item in found.items() if not name.startswith("__")}


_UNSET = object()


def _read(descriptor: Any, value: Any) -> Any:
    try:
        return descriptor.__get__(value)
    except (AttributeError, TypeError):
        return _UNSET


def _pairs(mapping: Any) -> list[tuple[str, Any]]:
    if not issubclass(type(mapping), dict) or dict.__len__(mapping) > _MOST_ITEMS:
        return []
    return [(name, item) for name, item in list(dict.items(mapping)) if type(name) is str]
