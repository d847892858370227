"""Ask whether tensors are finite: at once on the CPU, in one batch on an accelerator.

Reading a number from an accelerator waits for all its queued work. So there each check leaves its
numbers on the device, with a function to call when they have been read, and `flush` reads them all.
"""

import cmath
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import frames
from ...model import Absent
from ...runtime.faults import contained
from . import history, private, storages
from .holding import HeldTensor, evidence
from .taint import Geometry
from .tensors import FLOATS, PLAIN_TYPES, kinds_of, quiet

#: With no backward call to do it, read after this many checks.
_MOST_WAITING = 20_000

#: Set by GRADPDB_DEFER=1: treat the CPU as an accelerator.
forced = False
waiting: list[tuple[Sequence[Tensor], Callable[[list[float]], None]]] = []
_marked: list[storages.Record] = []
_lock = threading.RLock()


def configure() -> None:
    global forced
    forced = os.environ.get("GRADPDB_DEFER") == "1"


def is_deferred(tensor: Tensor) -> bool:
    return forced or not tensor.is_cpu


def is_surely_finite(tensor: Tensor) -> bool:
    """The quick test, for a plain tensor inside the dispatch mode or under `quiet`."""
    if type(tensor) not in PLAIN_TYPES:
        return False
    dtype = tensor.dtype
    if dtype not in FLOATS:
        return True
    if dtype is torch.float16:
        history.saw_half = True
    if forced or not private.is_dense_on_cpu(tensor):
        return False
    total = tensor.sum().item()
    if abs(total) < history.HUGE or abs(total) < history.HUGE * tensor.numel():
        return True
    history.note_unusual()
    return cmath.isfinite(total)


def later(numbers: Sequence[Tensor], then: Callable[[list[float]], None]) -> None:
    """Call `then` with the values of these one-element tensors, at the next `flush`."""
    waiting.append((numbers, then))
    if len(waiting) > _MOST_WAITING and private.current_task() == -1:
        flush()


def when_read(
    tensors: list[Tensor], then: Callable[[list[float]], None], signed: bool = False
) -> None:
    """Call `then` with the tensors' norms: at once on the CPU, else at the next flush.

    With `signed`, a tensor of one real element gives that element.
    """
    if signed and all(each.numel() == 1 and not each.is_complex() for each in tensors):
        norms = [each.sum() for each in tensors]
    else:
        norms = list(private.foreach_norm(tensors)) if tensors else []
    if waiting or forced or not all(tensor.is_cpu for tensor in tensors):
        later(norms, then)
    else:
        then([norm.item() for norm in norms])


def flush() -> None:
    """Read what is waiting, once per device, and act on it in the order it happened."""
    with _lock, quiet():
        batch = waiting[:]
        del waiting[: len(batch)]
        values = iter(read([number for numbers, _ in batch for number in numbers]))
        for numbers, then in batch:
            own = [next(values) for _ in numbers]
            with contained("following a non-finite value"):
                then(own)
        while _marked:
            _marked.pop().waiting = None


def read(numbers: Sequence[Tensor]) -> list[float]:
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


def clear() -> None:
    waiting.clear()
    _marked.clear()


class Operand:
    """A tensor as an op saw it. Under a deferred check it is held only within the budget."""

    __slots__ = ("attached", "finite", "geometry", "name", "record", "size", "value")

    def __init__(self, name: str, tensor: Tensor, deferred: bool) -> None:
        storage = tensor.untyped_storage()
        self.name = name
        #: Known to have been finite, though its values are gone.
        self.finite = False
        self.attached = tensor.requires_grad
        self.geometry = Geometry.of(tensor)
        self.size = storage.nbytes()
        self.record = storages.record_of(storage)
        self.value: Any = HeldTensor(tensor) if deferred else tensor
        if deferred:
            self.record.waiting = self.record.waiting or []
            self.record.waiting.append(self)
            _marked.append(self.record)

    def get(self) -> Tensor | None:
        return self.value.tensor() if type(self.value) is HeldTensor else self.value  # type: ignore[no-any-return]

    def get_bad(self) -> Tensor | None:
        """`get` for one that was not finite; None too if an unseen write has cleaned it since."""
        tensor = self.get()
        if tensor is not None and type(self.value) is HeldTensor and not kinds_of(tensor):
            self.value = tensor = None
        return tensor

    def kept(self) -> Any:
        tensor = self.get()
        if tensor is None:
            return self.value or Absent("overwritten")
        return evidence(tensor)


def before_write(record: storages.Record) -> None:
    """Copy what waiting checks still need of this memory, or give it up."""
    limit = max(frames.SMALL, frames.store.budget.limit)
    while record.waiting:
        operand = record.waiting.pop()
        tensor = operand.get()
        small = tensor is not None and tensor.nbytes <= limit
        operand.value = HeldTensor(tensor.clone()) if small else None
