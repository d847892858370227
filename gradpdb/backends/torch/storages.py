"""What is known of each block of memory. Views share it, and it goes when the memory does."""

import weakref
from typing import Any

from torch import Tensor, UntypedStorage

from . import private

#: Counts in-place writes, so that "since then" is one comparison.
clock = 0


class Record(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("checked", "key", "taint", "waiting", "written")

    key: int
    #: The clock at the last write.
    written: int
    #: Where its non-finite elements came from: a `taint.Taint`.
    taint: Any
    #: Whether every write to it was checked, so that no taint means no bad element.
    checked: bool
    #: Operands of deferred checks, which must be copied before the next write.
    waiting: list[Any] | None


records: dict[int, Record] = {}
_tainted: dict[int, Record] = {}
_sweep_at = 64


def _forget(record: Record) -> None:
    if records is not None and records.get(record.key) is record:  # None at interpreter exit
        del records[record.key]
        _tainted.pop(record.key, None)


def record_of(storage: UntypedStorage) -> Record:
    record = records.get(id(storage))
    if record is None:
        record = records[id(storage)] = Record(storage, _forget)
        record.key, record.written, record.taint = id(storage), 0, None
        record.checked, record.waiting = False, None
    return record


def taint_of(tensor: Tensor) -> Any:
    record = _tainted.get(id(tensor.untyped_storage())) if _tainted else None
    return record and record.taint


def any_tainted() -> bool:
    return bool(_tainted)


def set_taint(record: Record, taint: Any) -> None:
    record.taint = taint
    if taint is None:
        _tainted.pop(record.key, None)
    elif record() is not None:
        _tainted[record.key] = record


def note_write(storage: UntypedStorage) -> Record:
    global clock
    record = record_of(storage)
    record.written = clock = clock + 1
    return record


def written_after(storage: UntypedStorage, moment: int) -> bool:
    record = records.get(id(storage))
    return record is not None and record.written > moment


def sweep(when_grown: bool = False) -> None:
    """Drop the taints of memory that only snapshots hold: those snapshots may be the taint's."""
    global _sweep_at
    if when_grown and len(_tainted) < _sweep_at:
        return
    for record in list(_tainted.values()):
        storage = record()
        if storage is None or not private.has_tensors(storage):
            set_taint(record, None)
    _sweep_at = max(64, 2 * len(_tainted))


def clear() -> None:
    records.clear()
    _tainted.clear()
