"""Know which values came from other ranks, so that no local line is blamed for them."""

import re
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ...frames import Snapshot
from ...model.findings import values as v
from ...runtime.faults import contained
from . import checks, messages, ops, private, storages, tokens
from .links import Link, either
from .tensors import floats

_RECEIVE_NOTHING = re.compile("send|barrier|check_for_nan|wait_tensor|wrap_tensor")
#: What this rank puts into one of these is part of what comes out.
_POOLING = re.compile("reduce|gather")
_COMMUNICATING_NODE = re.compile("c10d|AllToAll|AllGather|ReduceScatter")


class _Receipt(NamedTuple):
    op: str
    snapshot: Snapshot | None
    #: The history of a bad value that this rank itself put in.
    own: Link | None


_receipts: "weakref.WeakKeyDictionary[UntypedStorage, _Receipt]" = weakref.WeakKeyDictionary()
#: The serial numbers of the nodes whose backward used a collective, in the current pass.
_nodes_with_collectives: set[int] = set()


def note(op: ops.Op, args: Any, result: Any) -> None:
    """After a collective was started: its values cannot be read yet. Call it under `quiet`."""
    if _RECEIVE_NOTHING.search(op.name):
        return
    named = dict(zip(op.argument_names, args, strict=False))
    outputs = [value for name, value in named.items() if name.startswith("out")]
    inputs = [value for name, value in named.items() if not name.startswith("out")]
    if "process_group" not in named:  # a functional collective returns its result
        outputs = [result]
    elif op.name == "broadcast" and named["root_rank"] == private.rank_in(named["process_group"]):
        return
    given = list(_storages(inputs)) if _POOLING.search(op.name) else []
    written = list(map(storages.record_of, _storages(outputs or inputs)))
    then = partial(_received, op.name, tokens.capture(), [*map(storages.record_of, given)], written)
    if checks.waiting:
        checks.later([], then)
    else:
        then([])


def _storages(value: Any) -> Iterator[UntypedStorage]:
    if type(value) in (list, tuple):
        for each in value:
            yield from _storages(each)
    elif isinstance(value, Tensor) and private.is_dense(value):
        yield value.untyped_storage()  # of any dtype: FSDP gathers mixed ones as bytes


def _received(
    op: str,
    snapshot: Snapshot | None,
    given: list[storages.Record],
    written: list[storages.Record],
    numbers: list[float],
) -> None:
    links = [link for record in given if record.taint for link in record.taint.links]
    links = [k for k in links if not k.innocent and k.birth.what is not v.Uninitialised]
    own = either(links) if links else None
    for record in written:
        if (storage := record()) is not None:
            record.checked = False
            _receipts[storage] = _Receipt(op, snapshot, own)
            if own is None or all(record is not each for each in given):
                storages.set_taint(record, None)


def link_for(storage: UntypedStorage | None) -> Link | None:
    """The history of a bad value in this memory, if a collective put it there."""
    receipt = _receipts.get(storage) if _receipts and storage is not None else None
    if receipt is None:
        return None
    snapshot = receipt.snapshot and receipt.snapshot.lasting()
    return Link(v.Received, receipt.op, snapshot, 0, receipt.own)


def watch(nodes: list[Any]) -> list[Any]:
    """No op is seen during a backward pass, but process groups count their collectives."""
    handles = []
    for node in nodes:
        if (token := tokens.token_of(node)) is None:
            continue
        if isinstance(node, private.PythonNode):
            count = [0]
            handles.append(node.register_prehook(partial(_before, count)))
            handles.append(node.register_hook(partial(_after, count, token.serial)))
        elif type(node).__name__ == "CppFunction" and _COMMUNICATING_NODE.search(node.name()):
            _nodes_with_collectives.add(token.serial)
    return handles


def _before(count: list[int], grad_out: Any) -> None:
    with contained("counting collectives"):
        count[0] = private.collectives_so_far()


def _after(count: list[int], serial: int, grad_in: Any, grad_out: Any) -> None:
    with contained("counting collectives"):
        if private.collectives_so_far() != count[0]:
            _nodes_with_collectives.add(serial)


def disown(links: list[Link]) -> None:
    """At the end of a pass: a node that talked to other ranks may only have been told its NaN."""
    for birth in (link.birth for link in links):
        if (
            birth.what is v.Derivative
            and birth.anchor.token
            and birth.anchor.token.serial in _nodes_with_collectives
        ):
            birth.what = v.Received
    _nodes_with_collectives.clear()


def shards_of(leaves: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """FSDP moves a leaf's gradient to a sharded twin: each leaf, with this rank's part of it."""
    twins = private.sharded_parameters() if leaves else {}
    pairs = [(leaf, floats(twins[id(leaf)].grad)) for leaf in leaves if id(leaf) in twins]
    return [(leaf, shard) for leaf, shard in pairs if shard is not None]


def is_broken(error: BaseException) -> bool:
    """Whether this is what a collective raises when another rank does not take part."""
    if not isinstance(error, RuntimeError) or not torch.distributed.is_available():
        return False
    is_from_gloo = messages.GLOO_CONNECTION in messages.text_of(error)
    return is_from_gloo or isinstance(error, torch.distributed.DistError)


def clear() -> None:
    _receipts.clear()
    _nodes_with_collectives.clear()


private.hide_from_dynamo(_before)
private.hide_from_dynamo(_after)
