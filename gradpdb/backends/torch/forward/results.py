"""Look at what a forward op gave: at once on the CPU, later on an accelerator."""

from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from ..provenance import births, drafted_ops, late_ops
from ..provenance.op_call import OpCall
from ..provenance.reading import is_surely_finite
from ..record import node_stacks, ops
from ..record.history import TapeEntry
from ..record.recording import recording
from ..tensors import are_plain_floats, floats, kinds_of, kinds_of_number, quiet
from . import writes
from .taping import is_in_custom_function

_nodes, _checks, _sizes = recording.nodes, recording.checks, recording.sizes


def check_later(
    op: ops.Op,
    args: Any,
    kwargs: dict[str, Any],
    results: list[Tensor],
    before: writes.Before | None,
    serials: range,
    in_graph: bool,
) -> None:
    """For results on an accelerator."""
    if before is not None and before.stays_finite:
        return
    are_plain = are_plain_floats(results)
    draft = None if before is None else before.late
    if before is None and are_plain:
        draft = drafted_ops.start(op, args, kwargs, results)
    snapshot = before.snapshot if before else node_stacks.capture(3, in_graph and bool(serials))
    if isinstance(draft, drafted_ops.DraftedOp):
        draft.finish(results, snapshot, serials, in_graph)
        return
    part = before.part[0] if before and before.part else None
    with quiet():
        if not are_plain:
            results = [each for each in map(floats, results) if each is not None]
        if results and (late := draft or late_ops.start(op, args, kwargs, results[0])):
            late.finish(results, snapshot, serials, in_graph, part)


def look_into(
    op: ops.Op,
    args: Any,
    kwargs: dict[str, Any],
    results: list[Tensor],
    before: writes.Before | None,
    serials: range,
) -> None:
    """A result on the CPU may not be finite, or has replaced a bad value."""
    with quiet():
        tensors = [each for each in map(floats, results) if each is not None and each.is_cpu]
        if not tensors:
            return
        recording.history.note_unusual()
        kinds = [0 if is_surely_finite(each) else kinds_of(each) for each in tensors]
        if not (any(kinds) or any(map(recording.storages.taint_of, tensors))):
            return
        _checks.flush()  # its operands may have come from an accelerator
        event = OpCall(op, args, kwargs)
        if before is not None:
            event.restore_old_values(before.old)
        event.snapshot, event.serials = node_stacks.capture(3), serials
        for tensor in tensors:
            event.add_result(tensor)
        births.settle(event, kinds)
        recording.storages.sweep(when_grown=True)


def note_size(
    op: ops.Op,
    entry: TapeEntry,
    args: Any,
    result: Tensor,
    before: writes.Before | None,
    has_made_node: bool,
) -> object:
    """For the spike check. A view needs no size, unless it picks a part out of some data."""
    snapshot = None
    is_measured = op.is_checked or (op.selects and not has_made_node)
    if is_measured and not op.is_uninitialised and not (before and before.part):
        snapshot = before.snapshot if before else _nodes.shared_snapshots.get(get_ident())
        snapshot = snapshot or node_stacks.capture(3, has_made_node)
    return _sizes.note(op, entry, args, result, snapshot)


def is_filled_unseen(op: ops.Op, inputs: list[Any], blank: Tensor) -> bool:
    """Whether a check of this new tensor would likely see what a custom kernel puts there."""
    is_read_later = _checks.is_deferred(blank) and not any(map(kinds_of_number, inputs))
    return (op.is_uninitialised or is_read_later) and is_in_custom_function()


def is_download(op: ops.Op, args: Any, kwargs: dict[str, Any]) -> bool:
    """For a cast or a copy whose result is on the CPU: whether the device is still writing it."""
    is_non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
    return bool(is_non_blocking) and not args[op.writes_self].is_cpu


def is_lone_float32(results: list[Tensor]) -> bool:
    return len(results) == 1 and results[0].dtype is torch.float32
