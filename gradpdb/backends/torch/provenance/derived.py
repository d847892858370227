"""Follow a bad value into the booleans and integers that are computed from it.

`isnan(x).any()` is what a program tests before it raises, and `x.long()` what it indexes with.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..record import ops
from ..record.links import urgency
from ..record.recording import recording
from ..record.storages import Derived, StorageRecord
from ..tensors import FLOATS, NEGATIVE, dense, quiet
from . import taint


def note(op: ops.Op, args: Sequence[Any], results: list[Tensor]) -> None:
    """After an op with a result that cannot hold NaN itself, while bad values may be about."""
    if not op.reads_values or not op.is_checked:
        return  # a view shares its mark with its base
    with quiet():
        operands = list(tensors_among(args))[op.name in ops.OVERWRITES :]
        marked = [
            (record, result.dtype is torch.bool)
            for result in results
            if result.dtype not in FLOATS and (record := _record_of(result)) is not None
        ]
        if not recording.checks.waiting:
            _mark(op, [behind(each, op.is_cast) for each in operands], marked)
            return
        # The operands' histories are not known yet. Their records wait for that; they do not.
        records = [record for record in map(_record_of, operands) if record is not None]
        is_open = any(each.dtype in FLOATS for each in operands) or any(map(may_be_marked, records))
        if is_open or any(may_be_marked(record) for record, _ in marked):
            recording.checks.undecided.update((id(record), record) for record, _ in marked)
            recording.checks.later(
                [], lambda _: _mark(op, [_behind_record(r, op.is_cast) for r in records], marked)
            )


def may_be_marked(record: StorageRecord) -> bool:
    """Now, or once the waiting checks have been read. For memory that holds no floats."""
    return bool(record.derived or record.taint) or id(record) in recording.checks.undecided


def is_unmarked(value: Tensor) -> bool:
    """Whether it is known, with no read, to tell of no bad value. Call it under `quiet`."""
    record = None if value.dtype in FLOATS else _record_of(value)
    return record is not None and not may_be_marked(record)


def _mark(
    op: ops.Op, behind: list[Derived | None], results: list[tuple[StorageRecord, bool]]
) -> None:
    found = [each for each in behind if each is not None]
    if op.ranks:  # -inf is simply the least, as the log of a probability of 0 is meant to be
        found = [each for each in found if each.link.kinds != NEGATIVE]
    chosen = min(found, key=lambda each: (not each.is_cast, urgency(each.link)), default=None)
    for record, is_boolean in results:
        mark = chosen._replace(is_cast=False) if chosen is not None and is_boolean else chosen
        recording.storages.set_derived(record, mark)


def note_share(operand: Tensor, result: Tensor) -> None:
    """After a cast to floats or a mean, as in `isnan(x).float().mean()`."""
    with quiet():
        given, made = _record_of(operand), _record_of(result)

    def pass_on(_: list[float]) -> None:
        if given and made and given.derived is not None and not given.derived.is_cast:
            recording.storages.set_derived(made, given.derived)

    if recording.checks.waiting:
        recording.checks.later([], pass_on)
    else:
        pass_on([])


def _record_of(value: Tensor) -> StorageRecord | None:
    tensor = dense(value)
    return None if tensor is None else recording.storages.record_of(tensor.untyped_storage())


def _behind_record(record: StorageRecord, is_cast: bool) -> Derived | None:
    guilty = [link for link in record.taint.links if not link.innocent] if record.taint else []
    return Derived(min(guilty, key=urgency), is_cast) if guilty else record.derived


def behind(value: Tensor, is_cast: bool = False) -> Derived | None:
    """The bad value that a tensor holds, or was computed from. Call it under `quiet`."""
    if links := taint.guilty_links_of(value):
        return Derived(min(links, key=urgency), is_cast)
    record = _record_of(value)
    return None if record is None else record.derived


def tensors_among(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from tensors_among(value)
