"""Hold a tensor in a snapshot: its memory and its layout, never its graph."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .... import frames
from ....model import Absent, brief, describe
from ..compat import dispatch, memory
from ..tensors import PLAIN_TYPES, dtype_name, over_memory, quiet
from .recording import recording

_budget, _storages = frames.store.budget, recording.storages
#: These are neither complex, which may be conjugated lazily, nor quantized.
_USUAL = frozenset(
    (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool)
)


class HeldTensor(frames.Held):
    """A dense tensor as it was at one time. A large one's memory stays only within the budget."""

    __slots__ = (
        "attached",
        "clock",
        "dtype",
        "identity",
        "kept",
        "offset",
        "original",
        "shape",
        "storage",
        "stride",
        "version",
    )

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.storage: UntypedStorage | None = storage
        self.kept = None
        if (size := storage.nbytes()) > frames.SMALL:
            self.storage, self.kept = None, _budget.keep(storage, size)
        self.original: Callable[[], Tensor | None] = weakref.ref(tensor)
        self.identity = id(tensor)
        self.attached = tensor.requires_grad
        self.dtype = tensor.dtype
        self.shape = tensor.shape
        self.stride = tensor.stride()
        self.offset = int(tensor.storage_offset())
        self.version = memory.version(tensor)
        self.clock = _storages.clock

    def memory(self) -> UntypedStorage | None:
        return memory.revived(self.kept.get()) if self.kept else self.storage

    def tensor(self) -> Tensor | None:
        """A tensor over the held memory, outside any graph. Call it under `quiet`."""
        storage = self.memory()
        if storage is None:
            return None
        return over_memory(storage, self.shape, self.stride, self.offset, self.dtype)

    def thaw(self) -> Any:
        with quiet():
            copy = self.tensor()
            if copy is None:
                return frames.freed(describe(dtype_name(self.dtype), self.shape))
            original = memory.revived(self.original())
            return original if original is not None and original.is_set_to(copy) else copy

    def is_as(self, original: Tensor) -> bool:
        """Whether the tensor that it was taken from is unchanged."""
        storage = original.untyped_storage()  # assigning to `.data` changes it
        if storage is not (self.storage if self.kept is None else self.kept.get()):
            return False
        if self.clock != _storages.clock and _storages.written_after(storage, self.clock):
            return False
        return self.version < 0 or self.version == memory.counted_version(original)

    def is_stale(self) -> bool:
        storage, original = self.memory(), self.original()
        if storage is not None and _storages.written_after(storage, self.clock):
            return True
        return original is not None and memory.version(original) != self.version

    def note(self) -> str | None:
        with quiet():
            return "written to since" if self.is_stale() else None

    def large(self) -> list[Any]:
        return [self.memory()] if self.kept else []


class _Odd(frames.Held):
    """A sparse, nested, meta or wrapper tensor, which is held only weakly."""

    __slots__ = ("label", "original")

    def __init__(self, tensor: Tensor) -> None:
        self.original: Callable[[], Tensor | None] = weakref.ref(tensor)
        self.label = type(tensor).__name__ if type(tensor) not in PLAIN_TYPES else brief(tensor)

    def thaw(self) -> Any:
        original = memory.revived(self.original())
        return Absent.of_unkept(self.label) if original is None else original


def hold_tensor(tensor: Tensor, previous: Any = None, depth: int = 0) -> frames.Held:
    if type(tensor) not in PLAIN_TYPES:
        with dispatch.no_torch_function():
            is_same = type(previous) is HeldTensor and previous.original() is tensor
            return previous if is_same and previous.is_as(tensor) else _hold_odd(tensor, previous)  # type: ignore[no-any-return]
    if type(previous) is HeldTensor and previous.original() is tensor and previous.is_as(tensor):
        return previous
    if tensor.dtype in _USUAL and memory.is_surely_dense(tensor) and not tensor.is_neg():
        return HeldTensor(tensor)
    return _hold_odd(tensor, previous)


def _hold_odd(tensor: Tensor, previous: Any) -> frames.Held:
    while memory.is_wrapped(tensor):  # a wrapper is unusable once its transform has ended
        tensor = memory.unwrap_once(tensor)
    if memory.is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg()):
        return HeldTensor(tensor)
    return previous if type(previous) is _Odd and previous.original() is tensor else _Odd(tensor)


def evidence(value: object) -> Any:
    """A private copy, which later writes cannot spoil; within the budget if it is large."""
    if not isinstance(value, Tensor):
        return frames.hold(value)
    if not memory.is_dense(value) or value.nbytes > max(frames.SMALL, _budget.limit):
        return hold_tensor(value)
    return HeldTensor(value.detach().clone())


def let_go_of(tensor: object) -> None:
    """Give up every weak reference of gradpdb's to it."""
    recording.checks.flush()
    references = weakref.getweakrefs(tensor)
    for holder in gc.get_referrers(*references) if references else ():
        if type(holder) in (HeldTensor, _Odd):
            holder.original = type(None)
