"""Watch forward ops through a dispatch mode: what they write, cut, and make non-finite.

The mode is off during backward passes, where it would change which formulas torch uses.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import frames, session
from ...faults import report_fault
from . import births, checks, history, ops, private, storages, tokens
from .births import Event
from .history import ATTACHED, PARAMETER
from .holding import HeldTensor
from .tensors import (
    FLOATS,
    PLAIN_TYPES,
    extremes,
    floats,
    kinds_between,
    kinds_of,
    kinds_of_number,
    quiet,
)

_Parameter = torch.nn.Parameter
_store = frames.store
_tape = history.tape
_NO_KEYWORDS: dict[str, Any] = {}


class Recorder(private.DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.active = False
        #: After the last op: the number of nodes made, and where its caller stood.
        self.serial = 0
        self.place = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise dynamo gives up compiling, silently and for good

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `hide_from_dynamo` does that without importing dynamo

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        op = ops.table.get(id(func)) or ops.describe(func)
        kwargs = kwargs or _NO_KEYWORDS
        if not op.known:
            return func(*args, **kwargs)
        for cls in types:
            if cls.__torch_dispatch__ is not private.NO_DISPATCH:
                return NotImplemented  # the subclass goes first, and its own ops come here
        # Any mode below this one is torch's own, tracing with tensors that have no values.
        if not self.active or session.pauses or private.mode_count():
            return run(op, args, kwargs)
        event = None
        if op.writes:
            try:
                event = self._before_write(op, args, kwargs)
            except Exception as error:
                report_fault("recording a write", error)
        result = run(op, args, kwargs)
        try:
            self.observe(op, args, kwargs, result, event)
        except Exception as error:
            report_fault("recording an op", error)
        return result

    def _before_write(self, op: ops.Op, args: Any, kwargs: dict[str, Any]) -> Event | None:
        with quiet():
            written = [t for t in births.written_by(op, args, kwargs) if private.is_dense(t)]
            if not written or op.is_entry:
                return None
            event = None
            if op.is_checked and checks.is_deferred(written[0]):
                event = Event(op, args, kwargs, deferred=True)
            elif op.updates and any(t.nbytes <= frames.SMALL or _is_bad(t) for t in written):
                # The old values are gone afterwards. Small ones explain a birth; bad ones, that
                # it was none.
                event = Event(op, args, kwargs, deferred=False)
                event.keep_old_values(written)
            log_write(op.label, written, tokens.capture(2))
            return event

    def observe(
        self, op: ops.Op, args: Any, kwargs: dict[str, Any], result: Any, event: Event | None
    ) -> None:
        inputs: list[Any] = []
        attached = _describe(args, inputs) if op.reads_values else False
        serial, place = tokens.serial, self.place
        frame = sys._getframe(1).f_back
        self.place = 0 if frame is None else id(frame.f_code) * 65536 + frame.f_lasti
        if op.is_detach and place == self.place and _tape and id(args[0]) in _tape[-1][2]:
            return  # autograd is saving the result of the last op
        serials = range(self.serial + 1, serial + 1)
        self.serial = serial
        if type(result) is Tensor and not op.writes and op.plain_result:
            results = [result]
            outputs = [id(result)]
        else:
            results = births.results_of(op, args, kwargs, result)
            results = [each for each in results if isinstance(each, Tensor)]
            outputs = [id(each) for each in results]
            if op.writes:
                with quiet():  # writing through a view changes its base
                    bases = [private.base_of(each) for each in results]
                    _describe(bases, inputs)
                outputs += map(id, bases)
        how = _how_cut(op, results) if attached else "entry" if op.is_entry else None
        entry = (op.label, inputs, outputs, serial, _store.passes, not torch.is_grad_enabled())
        if how is not None or op.is_item:
            value = result if op.is_item else _entered(op, result)
            entry += (how, how and tokens.capture(2), value)  # type: ignore[assignment]
        _tape.append(entry)
        if attached and op.has_indices and how is None and torch.is_grad_enabled():
            _tape.append((*entry[:2], outputs[1:], *entry[3:6], "integer", tokens.capture(2)))
        if op.is_item and kinds_of_number(result):
            checks.flush()  # the program has just waited for the device itself
            with quiet():
                births.note_escape(args[0])
        if op.is_checked:
            self._check(op, args, kwargs, results, event, serials)

    def note_whole(self, op: ops.Op, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """For an op that ran with the mode off, above autograd."""
        with quiet():
            self.observe(op, args, kwargs, result, None)

    def _check(
        self,
        op: ops.Op,
        args: Any,
        kwargs: dict[str, Any],
        results: list[Tensor],
        event: Event | None,
        serials: range,
    ) -> None:
        for result in results:
            if type(result) is not Tensor or op.writes or not private.is_dense(result):
                break
            if result.dtype in FLOATS:
                if checks.forced or not result.is_cpu:
                    break
                total = result.sum().item()
                if total - total:  # NaN, unless the sum is finite
                    break
        else:
            return
        with quiet():
            tensors = [tensor for tensor in map(floats, results) if tensor is not None]
            if not tensors:
                return
            deferred = checks.is_deferred(tensors[0])
            kinds = [] if deferred else [_is_bad(each) and kinds_of(each) for each in tensors]
            if not deferred and not any(kinds) and not any(map(storages.taint_of, tensors)):
                return
            if event is None:
                event = Event(op, args, kwargs, deferred)
                if op.writes and not deferred:
                    event.forget_old_values(tensors)
            event.snapshot, event.serials = tokens.capture(3), serials
            for tensor in tensors:
                event.add_result(tensor)
            if deferred:
                numbers = [number for tensor in tensors for number in extremes(tensor)]
                checks.later(numbers, partial(_settle, event))
                return
            if checks.waiting:  # its operands may have come from an accelerator
                checks.flush()
            event.settle(kinds)
            storages.sweep(when_grown=True)


def run(op: ops.Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the kernel as the dispatcher would have, had there been no mode."""
    if not op.is_simple:
        # The handler's own guard puts these back.
        for key in private.LAZY_KEYS:
            private.set_key_excluded(key, False)
        if op.is_foreach:  # versions are counted by the ops that these call in turn
            private.set_key_excluded(private.VERSION_KEY, False)
    return op.call(*args, **kwargs)


def log_write(label: str, written: list[Tensor], snapshot: frames.Snapshot | None) -> None:
    """Call this before the write, under `quiet`."""
    targets = {}
    for tensor in written:
        storage = tensor.untyped_storage()
        checks.before_write(storages.note_write(storage))
        targets[id(storage)] = private.version(tensor)
    history.writes.append(history.Write(label, tokens.serial, _store.passes, snapshot, targets))


def _describe(values: Any, into: list[Any]) -> bool:
    """Put the ids of tensors, and floats, on a list. True if any tensor is part of a graph."""
    attached = False
    for value in values:
        cls = type(value)
        if cls in PLAIN_TYPES:
            if value.requires_grad:
                attached = True
                into.append(id(value) | (ATTACHED | PARAMETER if cls is _Parameter else ATTACHED))
            else:
                into.append(id(value))
        elif cls is float:
            into.append(value)
        elif cls is list or cls is tuple:
            if value and type(value[-1]) is not int:
                attached |= _describe(value, into)
        elif cls is not int and issubclass(cls, Tensor):
            with private.no_torch_function():
                attached |= value.requires_grad
                into.append(id(value) | (ATTACHED if value.requires_grad else 0))
    return attached


def _how_cut(op: ops.Op, results: list[Tensor]) -> str | None:
    """How an op on a tensor of a graph gave a result outside it, if it did."""
    if not torch.is_grad_enabled():
        # A custom Function's forward runs without grad too, but its result joins the graph.
        if not (private.forward_grad_enabled() or torch.is_inference_mode_enabled()):
            return None
        if op.writes and (not results or _describe(results, [])):
            return None  # a parameter's update
        return "item" if op.is_item else "no-grad"
    if op.is_detach:
        return "detach"
    if op.is_item:
        return "item"
    if op.writes or not results or type(results[0]) is not Tensor or results[0].dtype in FLOATS:
        return None
    return "integer"


def _entered(op: ops.Op, result: Any) -> HeldTensor | None:
    """Small data that entered is kept: it may be a number that `.item()` took out."""
    if op.is_entry and type(result) is Tensor and private.is_dense(result):
        return HeldTensor(result) if result.untyped_storage().nbytes() <= frames.SMALL else None
    return None


def _is_bad(tensor: Tensor) -> bool:
    if floats(tensor) is None:
        return False
    total = tensor.sum().item()
    return bool(total - total and kinds_of(tensor))


def _settle(event: Event, numbers: list[float]) -> None:
    event.settle(list(map(kinds_between, numbers[::2], numbers[1::2])))


private.hide_from_dynamo(Recorder.__torch_dispatch__)
recorder = Recorder()
