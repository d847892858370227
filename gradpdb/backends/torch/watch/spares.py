"""Copies of the tensors that are too large, or too far away, to find and copy at every step.

Each is copied once, and again only when it has changed. So even a first write can be undone.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from ..compat import memory
from ..replay.changes import Change
from ..replay.object_state import can_save, has_same_bits, written
from ..tensors import quiet

#: For the copies of tensors that no step has been seen to write to, in all.
_BUDGET = 2**30
#: Up to this much of them may be on an accelerator. The rest is in host memory.
_ON_DEVICE = 2**28
#: A larger one that the program writes to between steps is not copied each time: it is a data set.
_MOST_REFRESHED = 2**24
_MOST_SPARES = 4096


class _Spare:
    """One tensor or array, and what it held when the step began."""

    __slots__ = ("copy", "is_written", "name", "original", "stamp")

    def __init__(self, name: str, original: Tensor | np.ndarray) -> None:
        self.name, self.original = name, original
        self.copy: Tensor | None = None
        #: Whether to copy it before every step.
        self.is_written = False
        self.stamp = self.read_stamp()

    def tensor(self) -> Tensor:
        return (
            self.original if isinstance(self.original, Tensor) else torch.from_numpy(self.original)
        )

    def read_stamp(self) -> tuple[int, int]:
        """It shows most writes, but none through `.data` or numpy."""
        if isinstance(self.original, Tensor):
            return memory.version(self.original), self.original.data_ptr()
        return 0, 0

    def refresh(self, device: torch.device | None = None) -> None:
        tensor, copy = self.tensor(), self.copy
        if copy is None or copy.shape != tensor.shape or copy.dtype != tensor.dtype:
            self.copy = tensor.to(device or tensor.device, copy=True)
        else:
            copy.copy_(tensor)

    def is_dropped(self) -> bool:
        """Whether only this refers to it. A weak reference would make `swap_tensors` refuse."""
        return sys.getrefcount(self.original) <= 2


class Spares:
    """Those of one watched step."""

    def __init__(self) -> None:
        self._spares: dict[int, _Spare] = {}

    def __len__(self) -> int:
        return len(self._spares)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._spares

    def keep(self, found: Iterable[tuple[str, Tensor | np.ndarray]]) -> None:
        """Have a fresh copy of each of these from now on, the smallest first, and of no other."""
        known, self._spares = self._spares, {}
        total = 0
        with quiet():
            for name, each in sorted(found, key=lambda pair: pair[1].nbytes)[:_MOST_SPARES]:
                if isinstance(each, np.ndarray) and not _fits_a_tensor(each):
                    continue
                spare = self._spares[id(each)] = known.get(id(each)) or _Spare(name, each)
                total += each.nbytes
                if not spare.is_written and total > _BUDGET:
                    spare.copy = None
                elif total <= _ON_DEVICE and not spare.tensor().is_cpu:
                    spare.is_written = True  # there, copying costs less than asking if it changed
                elif each.nbytes <= _MOST_REFRESHED and self._is_outdated(spare):
                    spare.is_written = True
                elif not spare.is_written:
                    spare.refresh(torch.device("cpu"))
                spare.stamp = spare.read_stamp()

    def begin_step(self) -> None:
        if not self._spares:
            return
        with quiet():
            for key, spare in list(self._spares.items()):
                if spare.is_dropped():
                    del self._spares[key]
                    continue
                stamp, spare.stamp = spare.stamp, spare.read_stamp()
                if spare.is_written:
                    spare.refresh()
                elif stamp != spare.stamp and spare.copy is not None:
                    if spare.copy.nbytes <= _MOST_REFRESHED:
                        spare.refresh()
                    else:
                        spare.copy = None

    def end_step(self, compare: bool) -> None:
        """Learn which of them the step wrote to. With `compare`, by whatever route."""
        with quiet():
            for spare in self._spares.values():
                if not spare.is_written and (
                    spare.stamp != spare.read_stamp() or (compare and self._differs(spare))
                ):
                    spare.is_written, spare.copy = True, None

    def changes(self, certain: bool) -> Iterator[Change]:
        """One is not certain if nothing shows the write to be this step's, and no earlier one."""
        for spare in self._spares.values():
            with quiet():
                is_certain = spare.is_written or spare.stamp != spare.read_stamp()
                if is_certain != certain or spare.copy is None or not self._differs(spare):
                    continue
                change = written(spare.tensor(), spare.copy.clone())
                change.name = spare.name
            yield change

    def distrust(self, name: str) -> None:
        """Its copy has turned out to be old: make one before each step from now on."""
        for spare in self._spares.values():
            spare.is_written |= spare.name == name

    def lost(self) -> list[str]:
        """The names of those that have no copy, and have been written to."""
        with quiet():
            bare = (each for each in self._spares.values() if each.copy is None)
            return [each.name for each in bare if each.stamp != each.read_stamp()]

    def _is_outdated(self, spare: _Spare) -> bool:
        """Whether something has written to it, in a way that shows in no stamp."""
        return spare.stamp == spare.read_stamp() and self._differs(spare)

    @staticmethod
    def _differs(spare: _Spare) -> bool:
        return spare.copy is not None and not has_same_bits(spare.tensor(), spare.copy)


def _fits_a_tensor(array: np.ndarray) -> bool:
    with suppress(TypeError, ValueError):
        return can_save(array) and torch.from_numpy(array) is not None
    return False
