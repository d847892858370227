"""Remember a tensor until its check has been read: cheaply, and within the budget."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .... import frames
from ..compat import memory
from ..tensors import over_memory, quiet
from .drafts import Drafts
from .storages import StorageRecord, Storages
from .tokens import Token

_budget = frames.store.budget
_Parameter = torch.nn.Parameter
_new_tuple, _SMALL = tuple.__new__, frames.SMALL


class Maker(NamedTuple):
    """The node that made a tensor which no op was seen to write."""

    name: str
    token: Token | None
    #: The serial numbers of the nodes that made its inputs.
    inputs: list[int]


class Content:
    """What one block of memory holds from one write to the next."""

    record: StorageRecord
    size: int
    #: Gives the memory or a copy of it; or None, once that is freed or written over.
    memory: Callable[[], UntypedStorage | None]
    #: Keeps the memory, for as long as the budget allows.
    pin: object = None
    #: Whether an op of the graph was seen to write it.
    is_result = False
    #: Whether a gauge has been asked to measure it.
    is_measured = False
    #: Whether `relu_` has changed its negative elements since.
    is_rectified = False
    maker: Maker | None = None
    #: Whether an infinity is to be expected in it, and the sign of one would then matter.
    may_hold_mask = False


class Sighting(NamedTuple):
    """A tensor as an op or a node saw it."""

    content: Content
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    attached: bool

    def tensor(self) -> Tensor | None:
        """With the values of that moment, if they are still there. Call it under `quiet`."""
        storage = memory.revived(self.content.memory())
        if storage is None or not memory.is_readable(storage, self.dtype):
            return None
        return over_memory(storage, *self[1:5])

    def is_whole(self) -> bool:
        return self.shape.numel() * self.dtype.itemsize >= self.content.size

    def overwritten(self) -> "Sighting":
        content = Content()
        content.record, content.size = self.content.record, self.content.size
        content.memory = _overwritten
        return self._replace(content=content)

    def is_overwritten(self) -> bool:
        return self.content.memory is _overwritten


class Sightings:
    """The contents that have been seen since checks were last read, by the id of each storage."""

    def __init__(self, storages: Storages, drafts: Drafts) -> None:
        self._record_of, self._drafts = storages.record_of, drafts
        self.contents: dict[int, Content] = {}

    def of(self, tensor: Tensor, keep: bool = True) -> Sighting:
        """Without `keep`, a large one lasts only while someone else has it.

        It raises `RuntimeError` for a tensor that has no storage or no strides.
        """
        storage = tensor.untyped_storage()
        content = self.contents.get(id(storage))
        if content is None or content.record() is not storage:  # that id has been used again
            if self._drafts.writers.get(id(storage)):  # its earlier contents come first
                self._drafts.complete()
                return self.of(tensor, keep)
            content = self.contents[id(storage)] = Content()
            content.record = content.memory = record = self._record_of(storage)
            content.size = size = storage.nbytes()
            if size <= _SMALL:
                content.pin = storage
            elif keep and type(tensor) is not _Parameter:
                content.pin = _budget.keep(storage, size)
            if record.taint is not None:
                content.may_hold_mask = True
        shape, stride, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
        # `Sighting(...)` would run a Python function for each operand of each op.
        return _new_tuple(
            Sighting, (content, shape, stride, offset, tensor.dtype, tensor.requires_grad)
        )

    def known(self, storage: UntypedStorage) -> Content | None:
        content = self.contents.get(id(storage))
        return content if content is not None and content.record() is storage else None

    def before_write(self, targets: list[Tensor], copy: bool) -> list[Content]:
        """End their contents, and give those. With `copy`, keep a lone target's if it is cheap."""
        ended = []
        for target in targets:
            storage = target.untyped_storage()
            content = self.contents.pop(id(storage), None)
            if content is None or content.record() is not storage:
                continue
            ended.append(content)
            content.pin, content.memory = None, _overwritten
            affordable = max(frames.SMALL, min(2 * target.nbytes, _budget.limit))
            if copy and len(targets) == 1 and storage.nbytes() <= affordable:
                with quiet():
                    _keep_copy(content, memory.copy_of_storage(target))
        return ended

    def note_copy(self, target: Tensor, copy: Tensor) -> None:
        """`before_write` for a write that is over: all the target's memory was copied before it."""
        for content in self.before_write([target], copy=False):
            _keep_copy(content, copy.untyped_storage())

    def clear(self) -> None:
        self.contents.clear()


def _keep_copy(content: Content, copy: UntypedStorage) -> None:
    content.pin = copy if content.size <= _SMALL else _budget.keep(copy, content.size)
    content.memory = weakref.ref(copy)


def _overwritten() -> None:
    return None
