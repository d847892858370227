"""Choose the arrays that fit into a dump, and summarise the others."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...explain.words import elements
from ...model import describe, summarize
from ...model.value import reader_of
from ...runtime.faults import contained

#: Arrays of at most this many elements are compared by content as soon as they are met.
_SMALL = 1024
#: No array of more elements is read, even to summarise it: it may be a view that takes no memory.
_MOST_ELEMENTS = 2**26
#: Nor are more than this many read in all.
_MOST_READ = 2**28


@dataclass(eq=False)
class _Wanted:
    """An array that asks for room in the dump."""

    array: Any
    dtype: str
    shape: tuple[int, ...]
    #: Lower ranks get room first.
    rank: int
    data: np.ndarray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Arrays:
    """The arrays of one dump, each numbered once."""

    def __init__(self) -> None:
        self._wanted: list[_Wanted] = []
        self._numbers: dict[object, int] = {}

    def add(self, array: Any, rank: int) -> int:
        """The array's number in the document's table. Ranks must come in rising order."""
        reader = reader_of(array)
        assert reader is not None
        dtype, shape = reader.layout(array)
        wanted = _Wanted(array, str(dtype), tuple(map(int, shape)), rank)
        key: object = id(array)
        if wanted.size <= _SMALL and (data := _read(wanted)) is not None:
            # Each stack comes with fresh copies of the same small arrays.
            wanted.data, key = data, (wanted.dtype, data.shape, data.tobytes())
        if key not in self._numbers:
            self._numbers[key] = len(self._wanted)
            self._wanted.append(wanted)
        return self._numbers[key]

    def settle(self, room: int) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
        """The table of arrays, and the tensors that it names."""
        entries: dict[_Wanted, dict[str, Any]] = {}
        tensors: dict[str, np.ndarray] = {}
        by_memory: dict[object, tuple[np.ndarray, dict[str, Any]]] = {}
        unread = _MOST_READ
        for wanted in sorted(self._wanted, key=lambda each: (each.rank, each.size)):
            entry = entries[wanted] = {"dtype": wanted.dtype, "shape": list(wanted.shape)}
            data = wanted.data
            if data is None and wanted.size <= min(unread, _MOST_ELEMENTS):
                data = _read(wanted)
            if data is None:
                entry["summary"] = f"{describe(wanted.dtype, wanted.shape)}, not in the dump"
                continue
            memory = (data.ctypes.data, data.shape, data.strides, data.dtype)
            if memory not in by_memory:
                unread -= data.size
                if data.nbytes <= room:
                    room -= data.nbytes
                    tensor = tensors[name := str(len(tensors))] = _storable(data)
                    kept = {"tensor": name, "crc32": checksum(tensor)}
                    by_memory[memory] = data, kept | {"complex": data.dtype.kind == "c"}
                else:
                    by_memory[memory] = data, {"summary": _summary(wanted, data)}
            entry.update(by_memory[memory][1])
        return [entries[wanted] for wanted in self._wanted], tensors


def checksum(tensor: np.ndarray) -> int:
    return zlib.crc32(tensor.reshape(-1).view(np.uint8).data)


def _read(wanted: _Wanted) -> np.ndarray | None:
    with contained("reading an array for the dump"):
        reader = reader_of(wanted.array)
        data = reader.to_numpy(wanted.array) if reader else None
        if data is not None and data.dtype.kind in "biufc" and data.shape == wanted.shape:
            return data
    return None


def _storable(data: np.ndarray) -> np.ndarray:
    """Contiguous and little-endian, with a complex number as two real ones along a last axis."""
    if data.dtype.kind == "c":
        data = np.stack([data.real, data.imag], axis=-1)
    size = min(data.dtype.itemsize, 8)  # safetensors has no long double
    return np.asarray(data, dtype=f"<{data.dtype.kind}{size}", order="C")


def _summary(wanted: _Wanted, data: np.ndarray) -> str:
    parts = []
    if (value := summarize(data)) is not None:
        parts = [f"{value.nans} NaN", f"{value.infs} inf"]
        if value.first_bad:
            parts.append(f"the first at {list(value.first_bad[0])}")
        if value.low is not None:
            parts.append(f"finite values from {' to '.join(elements((value.low, value.high)))}")
    label = describe(wanted.dtype, wanted.shape)
    return f"{label}, over the dump's size limit: {', '.join(parts)}"
