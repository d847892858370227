"""Summaries of values. Making one never runs the user's code."""

from __future__ import annotations

import sys
import types
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:  # numpy loads late: a script may have to set environment variables first
    import numpy as np

FIRST_BAD = 5
_BRIEF_CHARS = 200
_BRIEF_ITEMS = 6


class ArrayType(Protocol):
    """How to read one framework's arrays."""

    def layout(self, array: Any) -> tuple[str, tuple[int, ...]]:
        """The dtype's plain name, such as `bfloat16`, and the shape."""

    def to_numpy(self, array: Any) -> np.ndarray | None:
        """The elements, widened where numpy lacks the dtype; None when they cannot be read."""


class _Numpy:
    """The `ArrayType` of numpy's arrays."""

    def layout(self, array: np.ndarray) -> tuple[str, tuple[int, ...]]:
        plain = sys.modules["numpy"].asarray(array)
        return plain.dtype.name, plain.shape

    def to_numpy(self, array: np.ndarray) -> np.ndarray | None:
        plain = sys.modules["numpy"].asarray(array)
        return plain if plain.dtype.kind in "biufc" else None


_array_types: dict[type, ArrayType] = {}


def register_array(cls: type, reader: ArrayType) -> None:
    """Teach the model to read instances of `cls` and of its subclasses."""
    _array_types[cls] = reader


def _is_numpy(cls: type, *names: str) -> bool:
    numpy = sys.modules.get("numpy")
    return issubclass(cls, tuple(getattr(numpy, name, ()) for name in names))


def _reader(value: object) -> ArrayType | None:
    # Not isinstance: it consults `__class__`, which a proxy may compute.
    found = next((_array_types[c] for c in type(value).__mro__ if c in _array_types), None)
    return _Numpy() if found is None and _is_numpy(type(value), "ndarray") else found


def reader_of(value: object) -> ArrayType | None:
    """For those who need an array's shape before they decide to read it."""
    return _reader(value)


def is_array(value: object) -> bool:
    return _reader(value) is not None


@dataclass(frozen=True)
class Absent:
    """Stands in for a value that is not there, and says what it was."""

    text: str
    #: For a value that is gone: its type and size, such as `float32[8, 3]`.
    freed: str | None = None

    @classmethod
    def of_freed(cls, label: str, advice: str = "") -> Absent:
        return cls(f"freed {label}; {advice}" if advice else f"freed {label}", label)

    @classmethod
    def of_unkept(cls, label: str) -> Absent:
        """For a sort of array that no snapshot holds, whatever the budget."""
        return cls(f"{label}, not kept", label)

    @property
    def short(self) -> str:
        """Without the advice."""
        return f"<{self.text.partition(';')[0]}>"

    def __repr__(self) -> str:
        return f"<{self.text}>"


@dataclass(frozen=True, eq=False)
class Value:
    """What one wants to know of an array. The range covers its finite elements."""

    dtype: str
    shape: tuple[int, ...]
    nans: int = 0
    infs: int = 0
    low: float | None = None
    high: float | None = None
    first_bad: tuple[tuple[int, ...], ...] = ()
    #: None when the elements cannot be read; the counts then mean nothing.
    data: np.ndarray | None = None

    @property
    def label(self) -> str:
        return describe(self.dtype, self.shape)


def describe(dtype: str, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def summarize(value: object) -> Value | None:
    """Count and locate the bad elements of an array or a float. None for anything else."""
    import numpy as np

    if type(value) in (float, complex) or issubclass(type(value), np.number):
        value = np.asarray(value)
    reader = _reader(value)
    if reader is None:
        return None
    dtype, shape = reader.layout(value)
    data = reader.to_numpy(value)
    if data is None:
        return Value(dtype, shape)
    with np.errstate(all="ignore"):
        finite = np.isfinite(data)
        nans = int(np.isnan(data).sum())
        bad = np.flatnonzero(~finite)
        good = data[finite]
        if good.dtype.kind == "c":
            good = np.abs(good)
        exact = float if good.dtype.kind == "f" else int  # a float holds 53 bits of an int64
        low, high = (exact(good.min()), exact(good.max())) if good.size else (None, None)
    first = tuple(tuple(map(int, np.unravel_index(i, data.shape))) for i in bad[:FIRST_BAD])
    return Value(dtype, shape, nans, bad.size - nans, low, high, first, data)


def brief(value: Any, depth: int = 2) -> str:
    """`repr` for numbers, strings, booleans and None; a short summary for the rest."""
    cls = type(value)
    if value is None or cls in (bool, float, complex, range, Absent):
        return repr(value)
    if cls is int:
        return repr(value) if value.bit_length() < 600 else f"<int of {value.bit_length()} bits>"
    if cls in (str, bytes):
        return repr(value[:_BRIEF_CHARS]) + ("..." if len(value) > _BRIEF_CHARS else "")
    if _is_numpy(cls, "number", "bool_", "str_"):
        item = sys.modules["numpy"].generic.item(value)
        return str(item) if type(item) is cls else brief(item)  # a long double stays one
    if (reader := _reader(value)) is not None:
        return describe(*reader.layout(value))
    if cls in (list, tuple, set, frozenset, dict):
        return _brief_container(value, depth)
    if cls is types.FunctionType:
        return f"<function {value.__qualname__}>"
    if cls is types.ModuleType:
        return f"<module {value.__dict__.get('__name__', '?')}>"
    if issubclass(cls, type):
        return f"<class {_class_name(value)}>"
    for plain in (int, float, str):  # enums and other subclasses: the value, not their repr
        if issubclass(cls, plain):
            return f"{_class_name(cls)}({plain.__repr__(value)[:_BRIEF_CHARS]})"
    if issubclass(cls, tuple) and tuple.__len__(value) <= _BRIEF_ITEMS:
        items = tuple(tuple.__iter__(value))
        fields = next((vars(c)["_fields"] for c in cls.__mro__ if "_fields" in vars(c)), None)
        if depth and type(fields) is tuple and len(fields) == len(items):
            pairs = (f"{f}={brief(i, depth - 1)}" for f, i in zip(fields, items, strict=True))
            return f"{_class_name(cls)}({', '.join(pairs)})"  # the names tell a secret from data
        return _class_name(cls) + _brief_container(items, depth)
    return f"<{_class_name(cls)}>"


def is_legible(value: object, depth: int = 2) -> bool:
    """Whether `brief` shows the value, and not only what sort of object it is."""
    return not brief(value, depth).startswith("<")


def _class_name(cls: type) -> str:
    return str(type.__dict__["__name__"].__get__(cls))


def _brief_container(value: Any, depth: int) -> str:
    cls = type(value)
    if not value:
        return repr(value)
    if len(value) > _BRIEF_ITEMS or depth == 0:
        return f"<{cls.__name__} of {len(value)}>"
    if cls is dict:
        pairs = islice(value.items(), _BRIEF_ITEMS)
        inner = ", ".join(f"{brief(k, 0)}: {brief(v, depth - 1)}" for k, v in pairs)
    else:
        inner = ", ".join(brief(item, depth - 1) for item in value)
    if cls is tuple:
        return f"({inner},)" if len(value) == 1 else f"({inner})"
    return f"[{inner}]" if cls is list else f"{{{inner}}}"
