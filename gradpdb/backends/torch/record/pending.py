"""Checks that wait to be read in one batch.

Reading a number from an accelerator waits for all its queued work. So there each check leaves its
numbers on the device, with a function to call when they have been read, and `flush` reads them all.
"""

import os
import threading
from collections.abc import Callable, Sequence
from itertools import islice

from torch import Tensor, UntypedStorage

from ....runtime.faults import report_fault, say_once
from ..compat import autodiff, devices
from ..tensors import quiet
from .drafts import Drafts
from .gauges import Gauges
from .sightings import Sightings
from .storages import StorageRecord, Storages

#: With no backward call to do it, read after this many checks.
_MOST_WAITING = 20_000

Then = Callable[[list[float]], None]


class PendingChecks:
    """The checks of all threads, in the order they were made."""

    def __init__(self, storages: Storages) -> None:
        #: Whether to treat the CPU as an accelerator.
        self.forced = False
        self.waiting: list[tuple[Sequence[Tensor], Then]] = []
        self._lock = threading.RLock()
        self.drafts = Drafts(storages, self._lock)
        #: What `flush` reads besides the checks' own numbers, and the tensors that they refer to.
        self.gauges = Gauges()
        self.sightings = Sightings(storages, self.drafts)
        #: By id: the records of booleans and integers that may turn out to tell of a bad value.
        self.undecided: dict[int, StorageRecord] = {}

    def configure(self) -> None:
        self.forced = os.environ.get("GRADPDB_DEFER") == "1"

    def is_deferred(self, tensor: Tensor) -> bool:
        return self.forced or not tensor.is_cpu

    def later(self, numbers: Sequence[Tensor], then: Then) -> None:
        """Call `then` with the values of these one-element tensors, at the next `flush`."""
        if numbers:
            for each in dict(zip(map(Tensor.get_device, numbers), numbers, strict=True)).values():
                self.gauges.wait_for(devices.stream_of(each))
        self.waiting.append((numbers, then))
        if len(self.waiting) > _MOST_WAITING and autodiff.current_task() == -1:
            self.flush()

    def before_write(self, targets: list[Tensor], copy: bool = True) -> None:
        """What waiting checks need of these tensors must be taken now."""
        held = self.drafts.writers
        is_needed = self.sightings.contents or held
        if not is_needed or devices.is_capturing(devices.stream_of(targets[0])):
            return
        if not held.keys().isdisjoint(map(id, map(Tensor.untyped_storage, targets))):
            self.drafts.complete()
        if any(each.is_measured for each in self.sightings.before_write(targets, copy)):
            self.gauges.launch()

    def has_seen_buffers(self) -> bool:
        """Whether a waiting check may be of a tensor outside any graph, such as a buffer."""
        return bool(self.sightings.contents) or self.drafts.has_result_outside_graph

    def before_undeclared_write(self, storage: UntypedStorage) -> None:
        """If an op has written there and its check is waiting, measure that now."""
        is_seen = self.drafts.writers.get(id(storage)) or id(storage) in self.sightings.contents
        if is_seen and not self._is_capturing():
            self.drafts.complete()
            self.gauges.launch()

    def _is_capturing(self) -> bool:
        if self.drafts.open:  # this also makes the next read wait for their stream
            self.gauges.wait_for(self.drafts.stream)
        return self.gauges.is_capturing()

    def flush(self) -> None:
        """Read what is waiting, once per device, and act on it in the order it happened."""
        self.flush_at_end_of_pass()
        self.drafts.mark_cleared()

    def flush_at_end_of_pass(self) -> None:
        """Call `drafts.mark_cleared` later, once the pass has let go of its tensors."""
        with self._lock, quiet():
            if not self.waiting or self._is_capturing():
                return
            batch = self.waiting[:]
            del self.waiting[: len(batch)]
            screen = self.drafts.screen()
            asked = [each for numbers, _ in batch if numbers for each in numbers]
            values = iter(self.gauges.read([*screen, *asked]))
            if not self.drafts.settle(list(islice(values, len(screen)))):
                self.gauges.read()
            for numbers, then in batch:
                try:
                    then(list(islice(values, len(numbers))) if numbers else [])
                except Exception as error:
                    report_fault("following a non-finite value", error)
            if not self.waiting:  # or else another thread has made checks meanwhile
                self.sightings.clear()
                self.undecided.clear()

    def clear(self) -> None:
        self.waiting.clear()
        self.undecided.clear()
        self.drafts.clear()
        self.gauges.clear()
        self.sightings.clear()


def is_captured(stream: devices.Stream) -> bool:
    """Whether work on this stream goes into a device graph, and so must get no check."""
    if stream is None or not devices.is_capturing(stream):
        return False
    say_once("steps that are captured as a device graph, and their replays, are unchecked.")
    return True
