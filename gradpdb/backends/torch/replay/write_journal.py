"""Undo every write that ops make to tensors, whether or not a walk could find them."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, UntypedStorage

from ....model.findings.doubts import CannotRerunError, Obstacle
from ..compat import dispatch, memory
from ..forward import op_mode
from ..record import ops
from ..record.recording import recording
from ..tensors import quiet


class WriteJournal(dispatch.DispatchMode):  # type: ignore[misc]
    """Copies older memory before it is first written to, and lets no collective start.

    The memory is put back when `undo` closes. With `together`, all ranks run the same code, and
    collectives may start.
    """

    supports_higher_order_operators = True

    def __init__(self, undo: ExitStack, together: bool = False) -> None:
        super().__init__()
        self._undo, self._together = undo, together
        self._made_inside: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._copied: set[UntypedStorage] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type[Tensor]],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        op, kwargs = ops.table.get(id(func)) or ops.describe(func), kwargs or {}
        if not op.known:
            return func(*args, **kwargs)
        if any(cls.__torch_dispatch__ is not dispatch.NO_DISPATCH for cls in types):
            return NotImplemented
        if op.is_collective and not self._together:
            raise CannotRerunError(Obstacle.COMMUNICATES)
        with quiet():
            for tensor in ops.results_of(op, args, kwargs, ()):
                if isinstance(tensor, Tensor) and memory.is_dense(tensor):
                    self._before_write(tensor)
        result = op_mode.run(op, args, kwargs)
        fresh = op.is_checked and not op.is_entry and not op.writes
        if fresh and type(result) is Tensor and memory.is_dense(result):
            self._made_inside.add(result.untyped_storage())
        return result

    def _before_write(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._copied:
            if storage in self._made_inside:
                return
            self._copied.add(storage)
            _keep_record(self._undo, storage)
            self._undo.callback(_restore_storage, storage, storage.clone())
        if (version := memory.version(tensor)) >= 0:
            self._undo.callback(memory.set_version, tensor, version)


def _restore_storage(storage: UntypedStorage, copy: UntypedStorage) -> None:
    with quiet():
        if storage.nbytes() != copy.nbytes():
            storage.resize_(copy.nbytes())
        storage.copy_(copy)


def _keep_record(undo: ExitStack, storage: UntypedStorage) -> None:
    """What the recorder knows of the memory must go back with its contents."""
    record = recording.storages.record_of(storage)
    undo.callback(recording.storages.set_taint, record, record.taint)
    for field in ("written", "checked"):
        undo.callback(setattr, record, field, getattr(record, field))
