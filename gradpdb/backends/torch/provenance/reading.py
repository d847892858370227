"""Ask whether tensors are finite: at once on the CPU, in one batch on an accelerator."""

import cmath
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .... import frames
from ....model import Absent, describe
from ..compat import devices, memory
from ..record.gauges import norms_of, read
from ..record.history import HUGE
from ..record.holding import evidence
from ..record.pending import is_captured
from ..record.recording import recording
from ..record.sightings import Sighting
from ..record.taints import Geometry
from ..tensors import FLOAT8, FLOATS, PLAIN_TYPES, dtype_name, kinds_of, widened

_is_cpu = attrgetter("is_cpu")
_NARROW = FLOAT8 | {torch.float16}
_history, _checks = recording.history, recording.checks


def is_surely_finite(tensor: Tensor) -> bool:
    """The quick test, for a plain tensor inside the dispatch mode or under `quiet`."""
    if type(tensor) not in PLAIN_TYPES:
        return False
    dtype = tensor.dtype
    if dtype is not torch.float32:
        if dtype not in FLOATS:
            return True
        _history.saw_half |= dtype in _NARROW
        tensor = widened(tensor)
    if _checks.forced or not (tensor.is_cpu and memory.is_surely_dense(tensor)):
        return False
    total = tensor.sum().item()
    if abs(total) < HUGE or abs(total) < HUGE * tensor.numel():
        return True
    _history.note_unusual()
    return cmath.isfinite(total)


def when_read(
    tensors: list[Tensor], then: Callable[[list[float]], None], signed: bool = False
) -> None:
    """Call `then` with the tensors' norms: at once on the CPU, else at the next flush.

    With `signed`, a tensor of one real element gives that element.
    """
    is_late = _checks.waiting or _checks.forced or not all(map(_is_cpu, tensors))
    if is_late and tensors and is_captured(devices.stream_of(tensors[0])):
        return
    if signed and all(each.numel() == 1 and not each.is_complex() for each in tensors):
        norms = [widened(each).sum() for each in tensors]
    else:
        norms = norms_of(tensors)
    if is_late:
        _checks.later(norms, then)
    else:
        then(read(norms))


class Operand:
    """A tensor that is being looked into: one that is at hand, or one that was seen earlier."""

    __slots__ = ("attached", "finite", "geometry", "name", "record", "seen", "size", "value")

    def __init__(self, name: str, given: Tensor | Sighting) -> None:
        self.name = name
        #: Known to have been finite, though its values are gone.
        self.finite = False
        self.seen = given if isinstance(given, Sighting) else None
        if isinstance(given, Sighting):
            self.attached, self.geometry = given.attached, Geometry(*given[1:5])
            self.size, self.record = given.content.size, given.content.record
            self.value: Tensor | None = None
        else:
            storage = given.untyped_storage()
            self.attached, self.geometry = given.requires_grad, Geometry.of(given)
            self.size, self.record = storage.nbytes(), recording.storages.record_of(storage)
            self.value = given

    def get(self) -> Tensor | None:
        """None if its values are gone. Call it under `quiet`."""
        if self.value is None and self.seen is not None:
            self.value = self.seen.tensor()
        return self.value

    def get_bad(self) -> Tensor | None:
        """`get` for one that was not finite; None too if an unseen write has cleaned it since."""
        tensor = self.get()
        if tensor is not None and self.seen is not None and not kinds_of(tensor):
            self.value = self.seen = tensor = None
        return tensor

    def kept(self) -> Any:
        tensor = self.get()
        if self.seen is not None and self.seen.content.is_rectified:
            return Absent("overwritten")
        return self.absent() if tensor is None else evidence(tensor)

    def absent(self) -> Absent:
        if self.seen is None or self.seen.is_overwritten():
            return Absent("overwritten")
        return frames.freed(describe(dtype_name(self.geometry.dtype), self.geometry.shape))
