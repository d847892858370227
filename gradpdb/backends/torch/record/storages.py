"""What is known of each block of memory. Views share it, and it goes when the memory does."""

import weakref
from functools import partial
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from ..compat import memory
from .links import Link
from .taints import Taint

_FIRST_SWEEP = 64


class Derived(NamedTuple):
    """A tensor of booleans or integers was computed from a bad value."""

    link: Link
    #: Whether it began as a cast of that value, and not as the answer to a question about it.
    is_cast: bool


class StorageRecord(weakref.ref[UntypedStorage]):
    """One block of memory. Calling it gives the storage, or None once that is gone."""

    __slots__ = ("checked", "derived", "key", "taint", "written")

    key: int
    #: `Storages.clock` at the last write.
    written: int
    #: Where its non-finite elements came from.
    taint: Taint | None
    derived: Derived | None
    #: Whether every write to it was checked, so that no taint means no bad element.
    checked: bool


class Storages:
    """The records, by the id of each storage.

    An entry is removed by a weak reference whose callback is the table's own `pop`. A callback
    written in Python would swallow a Ctrl-C that arrived while it ran.
    """

    def __init__(self) -> None:
        #: Counts in-place writes, so that "since then" is one comparison.
        self.clock = 0
        self._records: dict[int, StorageRecord] = {}
        self._tainted: dict[int, tuple[StorageRecord, weakref.ref[UntypedStorage]]] = {}
        self._derived: dict[int, weakref.ref[UntypedStorage]] = {}
        self._sweep_at = _FIRST_SWEEP

    def record_of(self, storage: UntypedStorage) -> StorageRecord:
        key, records = id(storage), self._records
        record = records.get(key)
        if record is None:
            record = records[key] = StorageRecord(storage, partial(records.pop, key))
            record.key, record.written, record.taint = key, 0, None
            record.checked, record.derived = False, None
        return record

    def taint_of(self, tensor: Tensor) -> Taint | None:
        entry = self._tainted.get(id(tensor.untyped_storage())) if self._tainted else None
        return None if entry is None else entry[0].taint

    def any_tainted(self) -> bool:
        return bool(self._tainted)

    def set_taint(self, record: StorageRecord, taint: Taint | None) -> None:
        record.taint = taint
        if (storage := record()) is None:
            return  # its id may be another storage's by now
        if taint is None:
            self._tainted.pop(record.key, None)
        else:
            forget = weakref.ref(storage, partial(self._tainted.pop, record.key))
            self._tainted[record.key] = (record, forget)

    def any_marked(self) -> bool:
        """Whether any memory has a taint, or was derived from one."""
        return bool(self._tainted or self._derived)

    def set_derived(self, record: StorageRecord, derived: Derived | None) -> None:
        record.derived = derived
        if (storage := record()) is None:
            return
        if derived is None:
            self._derived.pop(record.key, None)
        else:
            self._derived[record.key] = weakref.ref(storage, partial(self._derived.pop, record.key))

    def note_writes(self, tensors: list[Tensor]) -> dict[int, int]:
        """Gives the id of each one's storage, with the tensor's version before the write."""
        self.clock = clock = self.clock + 1
        versions, records = {}, self._records
        for tensor in tensors:
            storage = tensor.untyped_storage()
            (records.get(id(storage)) or self.record_of(storage)).written = clock
            versions[id(storage)] = memory.version(tensor)
        return versions

    def written_after(self, storage: UntypedStorage, clock: int) -> bool:
        record = self._records.get(id(storage))
        return record is not None and record.written > clock

    def has_tensors(self, key: int) -> bool:
        """Of the storage with this id. One that only snapshots hold has none."""
        record = self._records.get(key)
        storage = None if record is None else record()
        return storage is not None and memory.has_tensors(storage)

    def sweep(self, when_grown: bool = False) -> None:
        """Drop the taints of memory that only snapshots hold, which may be the taint's own."""
        if when_grown and len(self._tainted) < self._sweep_at:
            return
        for record, _ in list(self._tainted.values()):
            if (storage := record()) is not None and not memory.has_tensors(storage):
                self.set_taint(record, None)
        for reference in list(self._derived.values()):
            if (storage := reference()) is not None and not memory.has_tensors(storage):
                self.set_derived(self.record_of(storage), None)
        self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._tainted))

    def clear(self) -> None:
        self._records.clear()
        self._tainted.clear()
        self._derived.clear()
