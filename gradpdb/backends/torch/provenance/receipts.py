"""Know which values came from other ranks, so that no local line is blamed for them."""

import re
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from ....frames import Snapshot
from ....model.findings import values as v
from ..compat import c10d, memory
from ..record import node_stacks, ops
from ..record.links import Link, either
from ..record.recording import recording
from ..record.storages import StorageRecord

_RECEIVE_NOTHING = re.compile("send|barrier|check_for_nan|wait_tensor|wrap_tensor")
#: What this rank puts into one of these is part of what comes out.
_POOLING = re.compile("reduce|gather")


class _Receipt(NamedTuple):
    """A collective wrote to some memory."""

    op: str
    snapshot: Snapshot | None
    #: The history of a bad value that this rank itself put in.
    own: Link | None


class _Receipts(weakref.WeakKeyDictionary[UntypedStorage, _Receipt]):
    """The last receipt of each storage."""


def note(op: ops.Op, args: Any, result: Any) -> None:
    """After a collective was started: its values cannot be read yet. Call it under `quiet`."""
    if _RECEIVE_NOTHING.search(op.name):
        return
    named = dict(zip(op.argument_names, args, strict=False))
    outputs = [value for name, value in named.items() if name.startswith("out")]
    inputs = [value for name, value in named.items() if not name.startswith("out")]
    if "process_group" not in named:  # a functional collective returns its result
        outputs = [result]
    elif op.name == "broadcast" and named["root_rank"] == c10d.rank_in(named["process_group"]):
        return
    given = list(_storages(inputs)) if _POOLING.search(op.name) else []
    written = list(map(recording.storages.record_of, _storages(outputs or inputs)))
    then = partial(
        _received,
        op.name,
        node_stacks.capture(),
        [*map(recording.storages.record_of, given)],
        written,
    )
    if recording.checks.waiting:
        recording.checks.later([], then)
    else:
        then([])


def _storages(value: Any) -> Iterator[UntypedStorage]:
    if type(value) in (list, tuple):
        for each in value:
            yield from _storages(each)
    elif isinstance(value, Tensor) and memory.is_dense(value):
        yield value.untyped_storage()  # of any dtype: FSDP gathers mixed ones as bytes


def _received(
    op: str,
    snapshot: Snapshot | None,
    given: list[StorageRecord],
    written: list[StorageRecord],
    numbers: list[float],
) -> None:
    links = [link for record in given if record.taint for link in record.taint.links]
    links = [k for k in links if not k.innocent and k.birth.what is not v.Uninitialised]
    own = either(links) if links else None
    for record in written:
        if (storage := record()) is not None:
            record.checked = False
            recording.feature(_Receipts)[storage] = _Receipt(op, snapshot, own)
            if own is None or all(record is not each for each in given):
                recording.storages.set_taint(record, None)


def link_for(storage: UntypedStorage | None) -> Link | None:
    """The history of a bad value in this memory, if a collective put it there."""
    receipts = recording.feature(_Receipts)
    receipt = receipts.get(storage) if receipts and storage is not None else None
    if receipt is None:
        return None
    snapshot = receipt.snapshot and receipt.snapshot.lasting()
    return Link(v.Received, receipt.op, snapshot, 0, receipt.own)
