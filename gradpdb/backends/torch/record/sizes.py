"""For the spike check: the largest magnitude that each op of the last two forward passes gave."""

import math
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....frames import Snapshot
from ..compat import devices, memory
from ..tensors import FLOAT8, FLOATS, PLAIN_TYPES, first_index, widened
from .gauges import Extent
from .history import TapeEntry
from .ops import Op
from .pending import PendingChecks, is_captured
from .sightings import Sighting

#: The "ops" of a tensor that no recorded op made, and of a `DataLoader`'s batch.
GIVEN, LOADED = "given", "DataLoader"
#: What is this many times its usual size has grown.
FAR = 10
_MOST_OPS = 32_768
_REAL = frozenset(dtype for dtype in FLOATS - FLOAT8 if not dtype.is_complex)
_new_tuple = tuple.__new__


class Standout(NamedTuple):
    """The largest element of a tensor."""

    at: tuple[int, ...]
    value: Any
    shape: torch.Size
    #: The few rows, if there are such, that are far larger than all the others.
    rows: tuple[int, ...]


class Sized(NamedTuple):
    """One op. A view has no size of its own."""

    entry: TapeEntry
    size: float | Extent | None
    snapshot: Snapshot | None
    #: On a device, the result itself; on the CPU, taken at once if the size is out of the usual.
    result: Standout | Sighting | None

    def peak(self) -> float | None:
        """None for one that was not measured, or that holds a mask of infinities."""
        size = self.size
        if isinstance(size, Extent):
            size = max(-size.low, size.high) if hasattr(size, "high") else None
        return size if size is not None and math.isfinite(size) else None


def standout_in(tensor: Tensor) -> Standout:
    """Call it under `quiet`."""
    sizes = widened(tensor).abs().nan_to_num(0, 0, 0)
    index = first_index(sizes == sizes.max())
    rows: list[int] = []
    if sizes.ndim:
        by_row = sizes.reshape(len(sizes), -1).amax(1)
        rows = (by_row * FAR > by_row.max()).nonzero()[:, 0].tolist()
    are_few = 0 < 4 * len(rows) <= len(sizes) if rows else False
    return Standout(index, tensor[index].item(), tensor.shape, tuple(rows) if are_few else ())


class Sizes:
    """A GAN's generator runs before another network's backward call, hence two passes."""

    def __init__(self, checks: PendingChecks) -> None:
        self.is_on = False
        self._checks = checks
        self.ops: deque[Sized] = deque(maxlen=_MOST_OPS)
        self.earlier: deque[Sized] = deque()
        #: The ids of the tensors that those ops gave, or were given.
        self._known: set[int] = set()
        self._known_earlier: set[int] = set()
        #: By the name of an op: the size beyond which its result is looked into.
        self.notable: dict[str, float] = {}

    def note(
        self, op: Op, entry: TapeEntry, args: Any, result: Tensor, snapshot: Snapshot | None
    ) -> float | Extent | None:
        """Measures `result` if there is a `snapshot` to show for it. Every op comes here."""
        known = self._known
        if op.reads_values and not op.selects:  # a few rows of a table must not cost the table
            for each in args:
                if type(each) is Tensor and id(each) not in known:
                    self._note_given(each, entry)
        known.update(entry.outputs)
        size, seen = (None, None) if snapshot is None else self._measure(entry.op, result)
        self.ops.append(_new_tuple(Sized, (entry, size, snapshot, seen)))
        return size

    def _note_given(self, tensor: Tensor, user: TapeEntry) -> None:
        self._known.add(id(tensor))
        is_older = id(tensor) in self._known_earlier and tensor.grad_fn is not None
        if not is_older and id(tensor) not in user.outputs:  # or it has been written over
            size, seen = self._measure(GIVEN, tensor)
            entry = TapeEntry(GIVEN, (), (id(tensor),), user.serial - 1, user.passes)
            self.ops.append(Sized(entry, size, None, seen))

    def note_batch(self, tensors: list[Tensor], indices: tuple[int, ...]) -> None:
        identities = tuple(map(id, tensors))
        self._known.difference_update(identities)
        entry = TapeEntry(LOADED, (), identities, -1, 0, value=indices)
        self.ops.append(Sized(entry, None, None, None))

    def _measure(self, name: str, tensor: Tensor) -> tuple[Any, Any]:
        if type(tensor) not in PLAIN_TYPES or tensor.dtype not in _REAL:
            return None, None
        if not (memory.is_surely_dense(tensor) and tensor.numel()):
            return None, None
        checks = self._checks
        if checks.forced or not tensor.is_cpu:
            if is_captured(stream := devices.stream_of(tensor)):
                return None, None
            return checks.gauges.measure(tensor, stream), checks.sightings.of(tensor)
        low, high = torch.aminmax(tensor)
        size = max(high.item(), -low.item())
        is_notable = self.notable.get(name, math.inf) < size < math.inf
        return size, standout_in(tensor) if is_notable else None

    def end_of_pass(self) -> None:
        self.earlier, self.ops = self.ops, deque(maxlen=_MOST_OPS)
        self._known_earlier, self._known = self._known, set()

    def clear(self) -> None:
        self.is_on, self.notable = False, {}
        self.end_of_pass()
        self.end_of_pass()
