"""Checks that are only drafted: each just holds its tensors, and one number stands for them all.

If that number is finite, the drafts are dropped. Otherwise, or when holding on would cost too much
memory or lose a value, they are completed, in order, into the checks that they stand for.
"""

import math
import threading
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor, UntypedStorage

from .... import frames
from ..compat import devices, memory
from ..tensors import are_backed, quiet
from .gauges import most_waiting_bytes
from .storages import Storages

#: A device's allocator hands out no smaller block.
SMALLEST_BLOCK = 512
_dtype, _data = attrgetter("dtype"), attrgetter("data")


class Drafts:
    """Those that are open. They are all of one stream. Hold `lock` to add to them."""

    def __init__(self, storages: Storages, lock: threading.RLock) -> None:
        self.lock = lock
        self._storages = storages
        #: For each draft, the function that completes it.
        self.open: list[Callable[[], None]] = []
        #: The tensors that must all be finite, by the id of the storage or of the tensor.
        self.screened: dict[int, Tensor] = {}
        #: The memory of their results; and that of drafts which were found finite.
        self.written: list[UntypedStorage] = []
        self._cleared: list[UntypedStorage] = []
        #: By the id of each storage that is held: the draft that wrote it, or None.
        self.writers: dict[int, Any] = {}
        self.stream: devices.Stream = None
        #: The bytes that they hold, and may hold.
        self.size = self.most = 0
        self.has_result_outside_graph = self._is_too_large = False
        self._bad_at = -2

    def begin(self, stream: devices.Stream) -> bool:
        """Complete those of another stream. False if drafts are likely to be in vain."""
        self.complete()
        is_wary = self._bad_at >= frames.store.passes - 1 or self._storages.any_tainted()
        self.stream, self.most = stream, most_waiting_bytes()
        return not (self._is_too_large or is_wary)

    def hold(self, tensors: list[Tensor], complete: Callable[[], None]) -> list[Tensor] | None:
        """Draft a check that only needs these tensors at hand. None if there is no room."""
        with self.lock:
            if not (self.open or self.begin(devices.stream_of(tensors[0]))):
                return None
            storages = list(map(Tensor.untyped_storage, tensors))
            size = sum(map(UntypedStorage.nbytes, storages))
            if 2 * (self.size + size) > self.most:  # the ops to come need room too
                return None
            if any(map(self.writers.get, map(id, storages))):  # a drafted op may write to that
                return None
            self.size += size
            self.writers.update(dict.fromkeys(map(id, storages)))
            self.open.append(complete)
            return list(map(_data, tensors))

    def give_up(self) -> None:
        """Complete them, and draft nothing more until the checks have been read."""
        self._is_too_large = True
        self.complete()

    def note_bad_value(self) -> None:
        """A step that has one on purpose, as in a mask, will have it again."""
        self._bad_at = frames.store.passes

    def complete(self) -> None:
        if not self.open:
            return
        with self.lock, quiet():
            drafts = self.open[:]
            self._drop()
            for complete in drafts:
                complete()

    def screen(self) -> list[Tensor]:
        """Numbers on the device that are all finite only if every result is. Call it under `quiet`.

        They may overflow by themselves.
        """
        tensors = list(self.screened.values())
        if not are_backed(tensors):
            self.complete()
        if not self.screened:
            return []
        dtypes, groups = set(map(_dtype, tensors)), [tensors]
        if len(dtypes) > 1:  # a fused kernel takes one
            groups = [[each for each in tensors if each.dtype is dtype] for dtype in dtypes]
        order = 2 if tensors[0].is_cpu else math.inf  # the CPU has only the first vectorised
        with devices.running_on(self.stream):
            return [norm for group in groups for norm in memory.foreach_norm(group, order)]

    def settle(self, screened: list[float]) -> bool:
        """With the values of `screen`. False if the drafts had to be completed."""
        are_finite = math.isfinite(sum(screened))
        if not are_finite:
            self.note_bad_value()
            self.complete()
        self._cleared += self.written
        self._drop()
        self._is_too_large = False
        return are_finite

    def mark_cleared(self) -> None:
        """Of the results that `settle` found finite, those that are still in use need a record."""
        cleared, self._cleared = self._cleared, []
        for storage in filter(memory.has_tensors, cleared):
            self._storages.record_of(storage).checked = True

    def _drop(self) -> None:
        for part in (self.open, self.screened, self.written, self.writers):
            part.clear()
        self.size, self.has_result_outside_graph = 0, False

    def clear(self) -> None:
        self._drop()
        self._cleared.clear()
        self.stream, self._is_too_large, self._bad_at = None, False, -2
