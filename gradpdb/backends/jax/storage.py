"""Bound the memory of a second run: the arrays that were used least lately wait in a file."""

import shutil
import tempfile
import weakref
from collections import OrderedDict
from typing import IO, Any, NamedTuple

import numpy as np

from ...model.findings.doubts import CannotRerunError, Obstacle
from .arrays import to_host

#: How much of one run's arrays stays in memory, beside the last few, which always do.
MOST_HELD = 32 * 2**20
MOST_WRITTEN = 32 * 2**30
_ALWAYS_HELD = 2
#: Below this, an array is not worth a place in the queue.
SMALL = 2048


class _Written(NamedTuple):
    """Where an array lies in the file. A broadcast one is there without its repetitions."""

    offset: int
    dtype: Any
    shape: tuple[int, ...]


class Stored:
    """An array that may have to be read back."""

    __slots__ = ("_array", "_storage", "_written", "shape")

    def __init__(self, array: Any, storage: "Storage") -> None:
        self._array, self._storage = array, storage
        self._written: _Written | None = None
        self.shape = tuple(array.shape)
        storage.used(self, array.nbytes)

    def get(self) -> Any:
        if self._array is None:
            assert self._written is not None
            self._storage.shrink(_ALWAYS_HELD - 1)
            self._array = self._storage.read(self._written)
            if self._array.shape != self.shape:
                self._array = np.broadcast_to(self._array, self.shape)
        array = self._array
        self._storage.used(self, array.nbytes)
        return array

    def put_away(self) -> None:
        if self._written is None:
            host = to_host(self._array)
            once = tuple(slice(None) if stride else slice(1) for stride in host.strides)
            self._written = self._storage.write(np.ascontiguousarray(host[once]))
        self._array = None


class Storage:
    """The large arrays of one run. Its file has no name, and goes when the run is forgotten."""

    def __init__(self) -> None:
        self._held: OrderedDict[Stored, int] = OrderedDict()
        self._held_bytes = self._end = self._room = 0
        self._file: IO[bytes] | None = None

    def used(self, stored: Stored, size: int) -> None:
        self._held_bytes += size - self._held.pop(stored, 0)
        self._held[stored] = size
        self.shrink(_ALWAYS_HELD)

    def shrink(self, spared: int = 0) -> None:
        """Get within the limit, short of putting away the last so many arrays."""
        while self._held_bytes > MOST_HELD and len(self._held) > spared:
            oldest, size = self._held.popitem(last=False)
            self._held_bytes -= size
            oldest.put_away()

    def write(self, array: np.ndarray) -> _Written:
        try:
            if self._file is None:
                self._room = min(MOST_WRITTEN, shutil.disk_usage(tempfile.gettempdir()).free // 2)
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            if self._end + array.nbytes > self._room:
                raise CannotRerunError(Obstacle.TOO_MANY_GIGABYTES, f"{self._room / 2**30:.3g}")
            self._file.seek(self._end)
            self._file.write(array.reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise CannotRerunError(Obstacle.NO_TEMPORARY_FILE, str(error)) from None
        self._end += array.nbytes
        return _Written(self._end - array.nbytes, array.dtype, array.shape)

    def read(self, written: _Written) -> np.ndarray:
        assert self._file is not None
        array = np.empty(written.shape, written.dtype)
        self._file.seek(written.offset)
        self._file.readinto(array.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
        return array
