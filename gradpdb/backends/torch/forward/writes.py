"""What must be noted before an op writes in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .... import frames
from ..compat import memory
from ..provenance import derived, drafted_ops, late_ops, reading, taint
from ..record import node_stacks, ops, touched
from ..record.history import Used, Write
from ..record.recording import recording
from ..tensors import FLOATS, PLAIN_TYPES, dtype_name, quiet

#: After these, memory may be written to where no op shows it.
_UNSURE = ops.UNINITIALISED | {"detach", "backward", "grad", "lift_fresh", "set_"}


class Before:
    """What will be gone once a write has happened."""

    __slots__ = ("bases", "late", "old", "part", "snapshot", "stays_finite", "tainted")

    def __init__(self) -> None:
        #: The tensors that the targets are views of.
        self.bases: list[Tensor] = []
        #: For a deferred check: the operands, as they are before the write.
        self.late: drafted_ops.DraftedOp | late_ops.LateOp | None = None
        self.snapshot: frames.Snapshot | None = None
        #: Each target whose values matter, with a copy; None for one that is large and finite.
        self.old: list[tuple[Tensor, Tensor | None]] = []
        #: For a write to a few elements of a large tensor: which, and what they were.
        self.part: tuple[touched.Touched, Tensor] | None = None
        self.stays_finite = False
        self.tainted = False


def before(op: ops.Op, args: Any, kwargs: dict[str, Any]) -> Before | None:
    if op.statistics_at and recording.checks.has_seen_buffers():
        before_statistics(op, args)
    if op.is_entry or not op.writes:
        return None
    if op.writes_self and type(args[0]) in PLAIN_TYPES and memory.is_surely_dense(args[0]):
        return _before(op, args, kwargs, [args[0]])
    with quiet():
        written = list(filter(memory.is_dense, ops.written_by(op, args, kwargs)))
        return _before(op, args, kwargs, written) if written else None


def _before(op: ops.Op, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Before:
    if op.name == "copy" and written[0].dtype is torch.uint8 and isinstance(args[1], Tensor):
        _copy_history(written[0], args[1])
    noted = Before()
    deferred = op.is_checked and recording.checks.is_deferred(written[0])
    if op.may_write_part and written[0].dtype in FLOATS:
        noted.part = _part_of(op, args, written[0])
    last = recording.history.tape[-1] if recording.history.tape else None
    just_checked = () if last is None or last.op in _UNSURE else last.outputs
    if deferred and op.name == "relu" and id(written[0]) in just_checked:
        noted.stays_finite = drafted_ops.rectify(written[0])
    if deferred and not noted.stays_finite:
        noted.late = _start_late(op, args, kwargs, written, noted.part and noted.part[1])
    if noted.late is None and not noted.stays_finite and recording.checks.waiting:
        recording.checks.before_write(written)
    for tensor in written:
        if (base := memory.base_of(tensor)) is not tensor:
            noted.bases.append(base)
        tainted = op.is_checked and recording.storages.taint_of(tensor) is not None
        noted.tainted |= tainted
        if deferred or noted.part or not op.updates or tensor.dtype not in FLOATS:
            continue
        # The old values are gone afterwards. Bad ones show that the op made nothing, and small
        # ones explain what it made. What the last op gave has just been checked.
        fresh = not tainted and base is tensor and id(tensor) in just_checked
        noted.stays_finite = fresh and op.keeps_finite
        if not noted.stays_finite:
            telling = tensor.nbytes <= frames.SMALL and op.name not in ("add", "sub")
            copied = telling or not (fresh or reading.is_surely_finite(tensor))
            noted.old.append((tensor, tensor.clone() if copied else None))
    nodes = recording.nodes
    has_made_node = nodes.count > nodes.count_at_last_op and torch.is_grad_enabled()
    noted.snapshot = node_stacks.capture(3, has_made_node and written[0].requires_grad)
    log(op.label, written, noted.snapshot)
    return noted


def before_statistics(op: ops.Op, args: Any) -> None:
    """Before batch norm, which writes to its running statistics without declaring it."""
    for position in op.statistics_at[:2]:
        if type(statistic := args[position]) in PLAIN_TYPES and memory.is_surely_dense(statistic):
            recording.checks.before_undeclared_write(statistic.untyped_storage())


def _start_late(
    op: ops.Op, args: Any, kwargs: dict[str, Any], written: list[Tensor], old_part: Tensor | None
) -> drafted_ops.DraftedOp | late_ops.LateOp | None:
    is_simple = op.writes_self and written[0] is args[0] and old_part is None
    if is_simple and (draft := drafted_ops.start_write(op, args, kwargs)) is not None:
        return draft
    if not any(each.dtype in FLOATS for each in written):
        return None
    if (late := late_ops.start(op, args, kwargs, written[0])) is not None:
        late.before_write(written, old_part)
    return late


def _part_of(op: ops.Op, args: Any, target: Tensor) -> tuple[touched.Touched, Tensor] | None:
    if op.name in ("add", "sub") and not getattr(args[1], "is_sparse", False):
        return None
    with quiet():
        try:
            part = touched.by_write(op, args)
            return None if part is None else (part, part.read(target))
        except (IndexError, RuntimeError):  # the op itself is about to refuse those indices
            return None


def spoils_nothing_new(noted: Before, args: Any) -> bool:
    """After a write to a few elements on the CPU. If it may have, `old` is made ready."""
    assert noted.part is not None
    (part, old), target = noted.part, args[0]
    with quiet():
        new = part.read(target)
        if not new.numel() or reading.is_surely_finite(new):
            return True
        known = recording.storages.taint_of(target)
        given = [link for each in derived.tensors_among(args[1:]) for link in taint.links_of(each)]
        if known is not None and len(known.links) == 1 and set(given) == set(known.links):
            return True
        whole = target.clone()
        part.write(whole, old)
    noted.old = [(target, whole)]
    return False


def note_used(values: Sequence[Any], written: list[Tensor], serials: range) -> None:
    """An op's operands and results. The versions of those that it wrote are about to go up."""
    with quiet():
        for tensor in filter(memory.is_dense, derived.tensors_among(values)):
            version = memory.version(tensor) + any(tensor is each for each in written)
            key, layout = id(tensor.untyped_storage()), (tensor.shape, dtype_name(tensor.dtype))
            recording.history.used.append(Used(serials, frames.store.passes, key, *layout, version))


def _copy_history(target: Tensor, source: Tensor) -> None:
    """`deepcopy` copies a whole storage, as bytes."""
    if not memory.is_dense(source) or not target.nbytes == source.untyped_storage().nbytes() > 0:
        return
    new, old = (recording.storages.record_of(each.untyped_storage()) for each in (target, source))
    reading.when_read([], lambda _: recording.storages.set_taint(new, old.taint))


def log(label: str, written: list[Tensor], snapshot: frames.Snapshot | None) -> None:
    targets = recording.storages.note_writes(written)
    write = label, recording.nodes.count, frames.store.passes, snapshot, targets
    recording.history.writes.append(tuple.__new__(Write, write))
