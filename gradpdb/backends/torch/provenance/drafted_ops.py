"""On an accelerator: the least that can be noted of an op, and still make a `LateOp` if need be."""

import math
import weakref
from collections.abc import Iterable
from itertools import compress, repeat, takewhile
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ....frames import Snapshot
from ..compat import devices
from ..record import ops
from ..record.drafts import SMALLEST_BLOCK
from ..record.gauges import FUSED_TYPES
from ..record.pending import is_captured
from ..record.recording import recording
from . import late_ops
from .late_ops import Alias, LateOp
from .op_call import maker_of

_Parameter = torch.nn.Parameter
_ALL, _INFINITY, _new_tuple, _weakly = repeat(True), math.inf, tuple.__new__, weakref.ref
_checks, _sightings, _storages = recording.checks, recording.checks.sightings, recording.storages
_drafts, _sizes, _waiting = _checks.drafts, recording.sizes, _checks.waiting
_writers, _screened = _drafts.writers, _drafts.screened


class _NoDraftError(Exception):
    """An argument needs a full check."""


class DraftedOp:
    """One call of an op. Its tensors are aliases, which keep their memory and never a graph."""

    __slots__ = (
        *("args", "clock", "in_graph", "is_rectified", "kwargs", "late", "old", "op", "others"),
        *("result", "serials", "snapshot", "storage", "values"),
    )

    def __init__(self, op: ops.Op, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        self.op, self.clock = op, _storages.clock
        self.args = _held(args, op.may_be_sighted)
        self.kwargs = kwargs and dict(zip(kwargs, _held(kwargs.values(), _ALL), strict=True))
        #: `values` becomes a copy when a later op writes over the result.
        self.result = self.values = result.data
        self.storage = result.untyped_storage()
        #: For a write: a copy of its target, made just before.
        self.old: Tensor | None = None
        #: The further results. A normalisation's statistics are held weakly, as `LateOp` does.
        self.others: Iterable[Any] = ()
        self.is_rectified = False
        self.late: LateOp | None = None

    def finish(
        self, results: list[Tensor], snapshot: Snapshot | None, serials: range, in_graph: bool
    ) -> None:
        """As `LateOp.finish`."""
        self.snapshot, self.serials, self.in_graph = snapshot, serials, in_graph
        key = id(self.storage)
        with _drafts.lock:
            _writers[key], _screened[key] = self, self.result
            if len(results) > 1:
                self._hold_others(results[1:])
            if not in_graph:
                _drafts.has_result_outside_graph = True
            _drafts.open.append(self._complete)
            _drafts.written.append(self.storage)
            _waiting.append(((), self._settle))
            _drafts.size += self.storage.nbytes() + SMALLEST_BLOCK
            if _drafts.size > _drafts.most:
                _drafts.give_up()

    def _hold_others(self, others: list[Tensor]) -> None:
        if not self.op.checks_first_only:
            self.others = [each.data for each in others]
            for alias in self.others:
                _drafts.written.append(storage := alias.untyped_storage())
                _writers[id(storage)], _screened[id(storage)] = self, alias
                _drafts.size += storage.nbytes()
            return
        self.others = list(map(_weakly, others))
        if not self.op.plain_result and self.args[self.op.statistics_at[2]]:
            # Batch norm in training. Its running variance can overflow all by itself.
            _screened[id(others[-1])] = others[-1]
            # Any bad element of the input gives NaN in the result, so one screen serves for both.
            given = self.args[0]
            if type(given) is Alias and given.tensor.is_contiguous():
                storage = given.tensor.untyped_storage()
                if given.tensor.nbytes == storage.nbytes():
                    _screened.pop(id(storage), None)

    def _complete(self) -> None:
        late = LateOp(self.op, self.args, self.kwargs, _drafts.stream, self.clock)
        if self.old is not None:
            _sightings.note_copy(self.result, self.old)
        others = (each() if type(each) is weakref.ref else each for each in self.others)
        results: list[Any] = [self.result, *takewhile(lambda each: each is not None, others)]
        late.note_results(results, self.snapshot, self.serials, self.in_graph, self.values)
        if self.is_rectified:
            late_ops.note_rectified(self.result)
        self.late = late
        del self.args, self.kwargs, self.result, self.values, self.storage, self.old, self.others

    def _settle(self, numbers: list[float]) -> None:
        if self.late is not None:
            self.late.settle(numbers)


def _held(values: Any, may_be_value: Iterable[bool]) -> list[Any]:
    """The arguments, with an `Alias` for each tensor. Every op comes through here."""
    held = list(values)
    for position, value in compress(enumerate(values), may_be_value):
        cls = type(value)
        if cls is _Parameter:
            held[position] = _weakly(value)
        elif cls is Tensor:
            storage, attached, maker = value.untyped_storage(), value.requires_grad, None
            writer = _writers.get(id(storage))
            if writer is None and id(storage) not in _writers:
                if (content := _sightings.known(storage)) is not None and content.may_hold_mask:
                    raise _NoDraftError
                _writers[id(storage)] = None
                _drafts.size += storage.nbytes()
            if attached and (writer is None or not writer.in_graph):
                maker = maker_of(value)
            held[position] = _new_tuple(Alias, (value.data, attached, maker))
        elif cls is float:
            if not -_INFINITY < value < _INFINITY:
                raise _NoDraftError
        elif cls is list or cls is tuple:
            if value and type(value[-1]) is not int:
                held[position] = _held(value, _ALL)
        elif value is not None and isinstance(value, (Tensor, UntypedStorage)):
            raise _NoDraftError
    return held


def start(op: ops.Op, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> DraftedOp | None:
    """For an op that has given these plain tensors. None if it needs a full check."""
    result = results[0]
    stream = None if result.is_cpu else devices.stream_of(result)
    if not op.may_be_drafted or _sizes.is_on or (stream is not None and is_captured(stream)):
        return None
    for each in results:
        if each.dtype not in FUSED_TYPES:
            return None
    if not ((_drafts.open and stream == _drafts.stream) or _drafts.begin(stream)):
        return None
    try:
        draft = DraftedOp(op, args, kwargs, result)
    except (_NoDraftError, RuntimeError):  # the second, for an operand with no storage
        return None
    return None if id(draft.storage) in _writers else draft  # it has handed back an operand


def start_write(op: ops.Op, args: Any, kwargs: dict[str, Any]) -> DraftedOp | None:
    """Before an op writes to its first argument, if that is the whole result of a drafted op."""
    target = args[0]
    if (writer := _writer_of(target)) is None or type(target) is not Tensor:
        return None
    whole = writer.result
    is_whole = target.nbytes == whole.nbytes == writer.storage.nbytes()
    if not is_whole or target.dtype is not whole.dtype:
        return None
    if (stream := devices.stream_of(target)) != _drafts.stream or is_captured(stream):
        return None
    try:
        draft = DraftedOp(op, args, kwargs, target)
    except (_NoDraftError, RuntimeError):
        return None
    draft.old = writer.values = whole.clone()
    if op.name not in ("add", "sub"):  # after those, a bad element is still bad
        _screened[id(draft.old)] = draft.old
    return draft


def rectify(tensor: Tensor) -> bool:
    """Before `relu_` on what the last op gave. True if it needs no check and no copy of its own.

    It leaves NaN and +inf where they were, so the result's own check still finds those.
    """
    if (writer := _writer_of(tensor)) is None:
        return late_ops.note_rectified(tensor)
    writer.is_rectified = True
    return True


def _writer_of(tensor: Tensor) -> DraftedOp | None:
    """The draft whose first result is in that tensor's memory."""
    writer: DraftedOp | None = _writers.get(id(storage := tensor.untyped_storage()))
    return writer if writer is not None and writer.storage is storage else None
