"""Ask whether tensors are finite: at once on the CPU, in one batch on an accelerator."""

import cmath
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .... import frames
from ....model import Absent
from ..compat import memory
from ..record.history import HUGE
from ..record.holding import HeldTensor, evidence
from ..record.recording import recording
from ..record.taints import Geometry
from ..tensors import FLOAT8, FLOATS, PLAIN_TYPES, kinds_of, widened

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
    if _checks.forced or not memory.is_dense_on_cpu(tensor):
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
    tensors = list(map(widened, tensors))
    if signed and all(each.numel() == 1 and not each.is_complex() for each in tensors):
        norms = [each.sum() for each in tensors]
    else:
        norms = list(memory.foreach_norm(tensors)) if tensors else []
    if _checks.waiting or _checks.forced or not all(tensor.is_cpu for tensor in tensors):
        _checks.later(norms, then)
    else:
        then([norm.item() for norm in norms])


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
        self.record = recording.storages.record_of(storage)
        self.value: HeldTensor | Tensor | None = HeldTensor(tensor) if deferred else tensor
        if deferred:
            _checks.will_read(self.record, self)

    def get(self) -> Tensor | None:
        return self.value.tensor() if isinstance(self.value, HeldTensor) else self.value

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

    def before_write(self) -> None:
        tensor, limit = self.get(), max(frames.SMALL, frames.store.budget.limit)
        fits = tensor is not None and tensor.nbytes <= limit
        self.value = HeldTensor(tensor.clone()) if tensor is not None and fits else None
