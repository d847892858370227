"""Watch forward ops through a dispatch mode: what they write, cut, and make non-finite.

The mode is off during backward passes, where it would change which formulas torch uses.
"""

import sys
from itertools import compress
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .... import frames
from ....runtime import session
from ....runtime.collector import pace
from ....runtime.faults import contained, hide_own_frames, own_frames_hidden, report_fault
from ..compat import autodiff, dispatch, dynamo, messages, saved, training
from ..provenance import derived, late_ops, receipts, refusals
from ..provenance.reading import is_surely_finite
from ..record import node_stacks, ops
from ..record.history import HUGE, TapeEntry
from ..record.recording import recording
from ..tensors import FLOATS, quiet
from . import writes
from .results import (
    check_later,
    is_download,
    is_filled_unseen,
    is_lone_float32,
    look_into,
    note_size,
)
from .taping import describe, log_unusual, may_bring_item_back

_store = frames.store
_tape, _nodes = recording.history.tape, recording.nodes
_checks, _waiting = recording.checks, recording.checks.waiting
_history, _sizes = recording.history, recording.sizes
_new_tuple = tuple.__new__
_ops = ops.table
_mode_count = dispatch.mode_count
_is_grad_enabled = torch.is_grad_enabled
_WRAPPED = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_NO_KEYWORDS: dict[str, Any] = {}
#: What a mode gets as `types` for plain tensors. The second is for `detach`.
_NO_SUBCLASS = ((), (Tensor,))
#: Batch norm adds 1 to an integer at each call, and a backward call starts from a gradient of 1.
_IDLE_IN = {"add_": training.BATCH_NORM_CODE, "ones_like": autodiff.MAKE_SEEDS_CODE}


class Recorder(dispatch.DispatchMode):  # type: ignore[misc]
    """Sees each op of the threads whose mode stack it is on. Its state is in `recording`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise dynamo gives up compiling, silently and for good

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `hide_from_dynamo` does that without importing dynamo

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        op = _ops.get(id(func)) or ops.describe(func)
        if not kwargs:
            kwargs = _NO_KEYWORDS
        elif (device := kwargs.get("device")) is not None and _enters_lazy_device(device, args):
            dispatch.set_key_excluded(dispatch.Key.Functionalize, False)
        if op.may_be_idle and types in _NO_SUBCLASS and _is_idle(op, args, sys._getframe().f_back):
            try:
                return op.call(*args, **kwargs)
            except BaseException as error:
                leaving_op(error)
                raise
        if op.is_entry and op.writes and torch.overrides.has_torch_function_unary(args[0]):
            with own_frames_hidden, dispatch.no_torch_function():  # `set_` asks no subclass
                return self.__torch_dispatch__(func, types, args, kwargs)
        # Under torch's fake mode, a FakeTensor would hand the op back.
        if types and op.known and not _mode_count():
            for cls in types:
                if cls.__torch_dispatch__ is not dispatch.NO_DISPATCH:
                    return NotImplemented  # the subclass goes first, and its own ops come here
        # Any mode below this one is torch's own, tracing with tensors that have no values.
        is_watched = recording.active and op.known and not (session.pauses or _mode_count())
        before = None
        if is_watched and (op.writes or op.statistics_at):
            try:
                before = writes.before(op, args, kwargs)
            except Exception as error:
                report_fault("recording a write", error)
        try:
            if op.is_simple or (
                op.is_simple_if_real and not types and not args[0].dtype.is_complex
            ):
                result = op.call(*args, **kwargs)
            else:
                result = run(op, args, kwargs)
        except BaseException as error:
            if (wrapped := _with_numbers_wrapped(op, args, error)) is not None:
                return self.__torch_dispatch__(func, types, wrapped, kwargs)
            if is_watched and isinstance(error, Exception):
                with contained("looking at an op that raised"):
                    refusals.note(op, args, kwargs, error)
            leaving_op(error)
            raise
        if not is_watched:
            return result
        try:
            self.observe(op, args, kwargs, result, before)
        except Exception as error:
            report_fault("recording an op", error)
        if op.answers or (op.is_cast and _is_integer(result)):
            with own_frames_hidden:  # this raises under `--check output`
                recording.on_departure(args[0], "number" if op.answers else "integer", result)
        return result

    def observe(
        self,
        op: ops.Op,
        args: Any,
        kwargs: dict[str, Any],
        result: Any,
        before: writes.Before | None,
    ) -> None:
        """Every op of the program comes through here: the usual case is kept short."""
        serial, first = _nodes.count, _nodes.count_at_last_op + 1
        _nodes.count_at_last_op = serial
        _nodes.ops += 1
        if not _nodes.ops & 15:
            pace.look(serial)
        inputs: list[Any] = []
        attached = op.reads_values and describe(compress(args, op.may_be_value), inputs)
        grad_off = not _is_grad_enabled()
        if op.is_usual and type(result) is Tensor:
            results: list[Tensor] = [result]
            outputs: tuple[int, ...] = (id(result),)
            if attached:
                is_usual = not grad_off and result.dtype in FLOATS
                if _history.follows_items and is_usual:
                    is_usual = not may_bring_item_back(inputs)
            else:
                is_usual = grad_off or not may_bring_item_back(inputs)
        elif op.writes_self and result is args[0] and before is not None and not before.bases:
            results, outputs = [result], (id(result),)
            is_usual = not op.is_collective and not (attached and grad_off)
            if _history.follows_items and is_usual:
                is_usual = not may_bring_item_back(inputs)
        else:
            returned = ops.results_of(op, args, kwargs, result)
            results = [each for each in returned if isinstance(each, Tensor)]
            outputs = tuple(map(id, results))
            is_usual = not op.plain_result and attached and not (grad_off or _history.follows_items)
            if before is not None and before.bases:  # writing through a view changes its base
                describe(before.bases, inputs)
                outputs += tuple(map(id, before.bases))
        # `TapeEntry(...)` would run a Python function for each op, which takes twice as long.
        entry = _new_tuple(
            TapeEntry,
            (op.label, tuple(inputs), outputs, serial, _store.passes, grad_off, None, None, None),
        )
        if is_usual:
            _tape.append(entry)
        else:
            log_unusual(op, entry, attached, args, results, result)
            if op.is_collective:
                with quiet():
                    receipts.note(op, args, result)
        if not saved.HAS_RAW_DATA and (attached or first <= serial):
            written = results if op.writes else []
            writes.note_used([*args, *results], written, range(min(first, serial), serial + 1))
        is_exact = results and results[-1].dtype not in FLOATS
        if is_exact and (_waiting or recording.storages.any_marked()):
            derived.note(op, args, results)
        elif op.takes_share and (_waiting or recording.storages.any_marked()):
            derived.note_share(args[0], results[0])
        size = None
        if _sizes.is_on and results:
            size = note_size(op, entry, args, results[0], before, attached and first <= serial)
        if not op.is_checked or not results:
            return
        serials = range(first, serial + 1)
        if op.is_blank and grad_off and is_filled_unseen(op, inputs, results[0]):
            return
        if _checks.forced or not results[0].is_cpu:
            check_later(op, args, kwargs, results, before, serials, attached and not grad_off)
        elif op.may_download and is_download(op, args, kwargs):
            late_ops.note_download(args[op.writes_self], results[0])
        elif before is not None and before.part is not None:
            if not writes.spoils_nothing_new(before, args):
                look_into(op, args, kwargs, results, before, serials)
        elif before is not None and (before.tainted or before.stays_finite):
            if before.tainted:
                look_into(op, args, kwargs, results, before, serials)
        elif not (type(size) is float and size < HUGE and is_lone_float32(results)):
            for each in ops.worth_checking(op, results) if op.checks_first_only else results:
                if not is_surely_finite(each):
                    look_into(op, args, kwargs, results, before, serials)
                    return


def leaving_op(error: BaseException) -> None:
    """For the `except` block of whatever has called an op's kernel, before a bare `raise`."""
    recording.op_error = type(error).__name__, messages.text_of(error)
    hide_own_frames(error)


def _enters_lazy_device(device: object, args: Any) -> bool:
    """Such a device has no views of its own. It wraps each new tensor to make up for that, unless
    it finds functionalization switched off, as it is inside any mode.
    """
    if type(device) is not torch.device or device.type not in ("lazy", "xla"):
        return False
    return not (args and isinstance(args[0], Tensor) and args[0].device.type == device.type)


def _is_idle(op: ops.Op, args: Any, caller: FrameType | None) -> bool:
    """Whether torch runs it for purposes of its own. Those are half of a ResNet's ops."""
    if op.is_detach:  # autograd saves a result, while the program is still where it made the node
        is_result = bool(_tape) and id(args[0]) in _tape[-1].outputs
        is_there = caller is None or _nodes.last_made_at == node_stacks.instruction_at(caller)
        return is_result and is_there
    return op.is_mark or (caller is not None and caller.f_code is _IDLE_IN[op.label])


def _with_numbers_wrapped(op: ops.Op, args: Any, error: BaseException) -> tuple[Any, ...] | None:
    """The arguments to try again with, if the op was refused before it ran.

    A mode is handed a Python number for a tensor that stood for one, as a traced constant does,
    and most ops will not take that back.
    """
    numbers = [n for n in op.tensor_positions if n < len(args) and type(args[n]) in _WRAPPED]
    is_refused = type(error) is TypeError or messages.EXPECTED_A_TENSOR in messages.text_of(error)
    if not (numbers and is_refused):
        return None
    other = next((each for each in args if isinstance(each, Tensor)), None)
    wrapped = list(args)
    for n in numbers:
        dtype = _WRAPPED[type(args[n])] if other is None else torch.result_type(other, args[n])
        wrapped[n] = torch.scalar_tensor(args[n], dtype=dtype, device="cpu")
    return tuple(wrapped)


def _is_integer(result: Tensor) -> bool:
    return type(result) is Tensor and result.dtype not in FLOATS and result.dtype is not torch.bool


def run(op: ops.Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the kernel as the dispatcher would have, had there been no mode."""
    if op.known and not op.is_simple:
        # The handler's own guard puts these back.
        for key in dispatch.LAZY_KEYS:
            dispatch.set_key_excluded(key, False)
        if op.tracks_inside or (
            op.tracks_inside_in_inference and torch.is_inference_mode_enabled()
        ):
            dispatch.set_key_excluded(dispatch.VERSION_KEY, False)
    return op.call(*args, **kwargs)


dynamo.hide(Recorder.__torch_dispatch__)
recorder = Recorder()
