"""Checks that wait to be read in one batch.

Reading a number from an accelerator waits for all its queued work. So there each check leaves its
numbers on the device, with a function to call when they have been read, and `flush` reads them all.
"""

import os
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ....runtime.faults import contained, say_once
from ..compat import autodiff, devices
from ..tensors import quiet
from .storages import LateReader, StorageRecord

#: With no backward call to do it, read after this many checks.
_MOST_WAITING = 20_000

Then = Callable[[list[float]], None]


class PendingChecks:
    """The checks of all threads, in the order they were made."""

    def __init__(self) -> None:
        #: Whether to treat the CPU as an accelerator.
        self.forced = False
        self.waiting: list[tuple[Sequence[Tensor], Then]] = []
        self._to_be_read: list[StorageRecord] = []
        self._lock = threading.RLock()

    def configure(self) -> None:
        self.forced = os.environ.get("GRADPDB_DEFER") == "1"

    def is_deferred(self, tensor: Tensor) -> bool:
        return self.forced or not tensor.is_cpu

    def later(self, numbers: Sequence[Tensor], then: Then) -> None:
        """Call `then` with the values of these one-element tensors, at the next `flush`."""
        self.waiting.append((numbers, then))
        if len(self.waiting) > _MOST_WAITING and autodiff.current_task() == -1:
            self.flush()

    def will_read(self, record: StorageRecord, reader: LateReader) -> None:
        """Until the next `flush`, tell the reader before that memory is written to."""
        record.waiting = record.waiting or []
        record.waiting.append(reader)
        self._to_be_read.append(record)

    def flush(self) -> None:
        """Read what is waiting, once per device, and act on it in the order it happened."""
        with self._lock, quiet():
            batch = self.waiting[:]
            del self.waiting[: len(batch)]
            wanted = [number for numbers, _ in batch for number in numbers]
            if any(map(devices.is_capturing, {number.device for number in wanted})):
                say_once(
                    "steps that are captured as a device graph, and their replays, are unchecked."
                )
                batch, wanted = [], []
            values = iter(_read(wanted))
            for numbers, then in batch:
                own = [next(values) for _ in numbers]
                with contained("following a non-finite value"):
                    then(own)
            while self._to_be_read:
                self._to_be_read.pop().waiting = None

    def clear(self) -> None:
        self.waiting.clear()
        self._to_be_read.clear()


def _read(numbers: Sequence[Tensor]) -> list[float]:
    groups: dict[torch.device, dict[torch.dtype, list[int]]] = {}
    for position, number in enumerate(numbers):
        groups.setdefault(number.device, {}).setdefault(number.dtype, []).append(position)
    values = [0.0] * len(numbers)
    for by_dtype in groups.values():
        stacks = [torch.stack([numbers[p] for p in each]) for each in by_dtype.values()]
        positions = [position for each in by_dtype.values() for position in each]
        for position, value in zip(positions, torch.cat(stacks).tolist(), strict=True):
            values[position] = value
    return values
