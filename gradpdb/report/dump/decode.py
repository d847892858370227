"""Rebuild values from a dump, as plain data. No name in it is imported, called or evaluated."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from ...model import Absent, register_array
from .arrays import checksum
from .checks import Record, count, printable, typed
from .container import Damaged
from .encode import CONTAINERS, DEEPEST

#: So that `p np.isnan(x)` works. A dump's arrays are numpy's, whichever framework made them.
_MODULES = {"numpy": np, "autograd.numpy": np, "jax.numpy": np, "math": math}


class Widened(np.ndarray):
    """An array of a type that numpy lacks, such as bfloat16, held exactly in a wider one."""

    original: str | None = None

    def __array_finalize__(self, source: Any) -> None:
        same = type(source) is Widened and source.dtype == self.dtype
        self.original = source.original if same else None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = np.asarray(array)  # what is computed from it never had the narrow type
        return plain[()] if plain.ndim == 0 else plain

    def __repr__(self) -> str:
        plain = repr(np.asarray(self))
        return f"{plain} ({self.original} in the program)" if self.original else plain


class _WidenedReader:
    """The `ArrayType` of an array that was stored in a wider dtype than its own."""

    def layout(self, array: Widened) -> tuple[str, tuple[int, ...]]:
        return array.original or array.dtype.name, array.shape

    def to_numpy(self, array: Widened) -> np.ndarray:
        return np.asarray(array)


register_array(Widened, _WidenedReader())


class _StandIn:
    """Stands in for an object of the program: it has the attributes, and no methods."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with {', '.join(vars(self))}>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the dump has no attribute {name!r} of this {type(self).__name__}")

    def __getitem__(self, key: object) -> Any:
        """A torch `Sequential` or `ModuleList` keeps its layers under "0", "1" and so on."""
        if str(key) not in vars(self):
            raise IndexError(f"the dump has no item {key!r} of this {type(self).__name__}")
        return vars(self)[str(key)]


class _Tuple(tuple[Any, ...]):
    """Stands in for a named tuple of the program."""

    _fields: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(name)
        return self[self._fields.index(name)]


class _Dict(dict[Any, Any]):
    """The outputs of many models are dicts whose items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@lru_cache(maxsize=1024)
def _named(base: type, name: str, fields: tuple[str, ...] = ()) -> Any:
    return type(name, (base,), {"_fields": fields} if fields else {})


def array_of(entry: Record, tensors: dict[str, np.ndarray], sums: dict[str, int]) -> Any:
    if not entry.has("tensor"):
        summary = Absent(entry.text("summary"))
        shape = tuple(typed(each, int, "a shape") for each in entry.get("shape", list))
        vars(summary).update(shape=shape, dtype=entry.text("dtype"))  # so that `p x.shape` works
        return summary
    name = entry.get("tensor", str)
    if name not in tensors:
        raise Damaged("an array has no data")
    data = tensors[name]
    if name not in sums:
        sums[name] = checksum(data)
    if sums[name] != entry.get("crc32", int):
        raise Damaged("an array's data does not match its checksum")
    if entry.get("complex", bool):
        if data.shape[-1:] != (2,) or data.dtype not in (np.float32, np.float64):
            raise Damaged("a complex array is not made of pairs")
        data = data.view(f"c{2 * data.dtype.itemsize}")[..., 0]
    if list(data.shape) != entry.get("shape", list):
        raise Damaged("an array's data does not match its shape")
    if entry.text("dtype") == data.dtype.name:
        return data
    widened = data.view(Widened)
    widened.original = entry.text("dtype")
    return widened


def decode(value: Any, arrays: list[Any], depth: int = DEEPEST) -> Any:
    if type(value) in (type(None), bool, int, float, str):
        return value
    if depth < 0:
        raise Damaged("a value is nested too deeply")
    record = Record(value, "a value")
    tag = next(iter(record.content), "")
    try:
        return _decode(record, tag, arrays, depth)
    except (ValueError, TypeError, OverflowError):
        raise Damaged(f"a value of the sort {tag[:20]!r} is malformed") from None


def _decode(record: Record, tag: str, arrays: list[Any], depth: int) -> Any:
    def items(key: str) -> list[Any]:
        return [decode(item, arrays, depth - 1) for item in record.get(key, list)]

    match tag:
        case "absent":
            return Absent(record.text(tag), record.maybe_text("freed"))
        case "array":
            return record.pick(tag, arrays)
        case "scalar":
            array = record.pick(tag, arrays)
            return array if type(array) is Absent else array.reshape(())[()]
        case "float":
            return float(record.get(tag, str))
        case "int":
            return int(record.get(tag, str), 16)
        case "complex":
            real, imaginary = (float(typed(part, str, "a number")) for part in items(tag))
            return complex(real, imaginary)
        case "bytes":
            return record.get(tag, str).encode("latin-1")
        case "range" | "slice":
            return (range if tag == "range" else slice)(*items(tag))
        case "module":
            return _MODULES.get(record.text(tag)) or Absent(f"module {record.text(tag)}")
        case "object":
            stand_in = _named(_StandIn, record.text("class"))()
            for name, item in record.get(tag, dict).items():
                if not name.startswith("__"):
                    vars(stand_in)[printable(name, "a name")] = decode(item, arrays, depth - 1)
            return stand_in
        case "dict":
            pairs = zip(_hashable(items("keys")), items(tag), strict=True)
            return (_named(_Dict, record.text("class")) if record.has("class") else dict)(pairs)
        case "tuple" if record.has("class"):
            content = items(tag)
            names = items("fields") if record.has("fields") else []
            count(len(names), "the number of fields", len(content))
            fields = tuple(printable(name, "a field") for name in names)
            return _named(_Tuple, record.text("class"), fields)(content)
        case "set" | "frozenset":
            return CONTAINERS[tag](_hashable(items(tag)))
        case "list" | "tuple" | "deque":
            return CONTAINERS[tag](items(tag))
    return Absent("a value of a sort that a later gradpdb added")


def _hashable(keys: list[Any]) -> list[Any]:
    """Tensors are keys in an optimizer's state, but arrays cannot be; stand-ins must differ."""
    return [key if _is_key(key) else Absent(f"key {n}") for n, key in enumerate(keys, 1)]


def _is_key(key: Any) -> bool:
    if isinstance(key, (tuple, frozenset)):
        return all(map(_is_key, key))
    return key is None or isinstance(key, (int, float, complex, str, bytes, np.generic, _StandIn))
