"""Put a forward op on the tape: what it took and gave, and whether it cut the graph."""

from typing import Any, Literal

import torch
from torch import Tensor

from .... import frames
from ....model.findings.graphs import HowCut
from ....runtime.escapes import numpy_births
from ..compat import autodiff, dispatch, memory
from ..provenance import births
from ..record import node_stacks, ops
from ..record.history import ATTACHED, HUGE, PARAMETER, TapeEntry
from ..record.holding import HeldTensor
from ..record.recording import recording
from ..tensors import FLOATS, kinds_of_number, quiet

_Parameter = torch.nn.Parameter
_ATTACHED_PARAMETER = ATTACHED | PARAMETER
_store, _history, _tape = frames.store, recording.history, recording.history.tape


def describe(values: Any, into: list[Any]) -> bool:
    """Put the ids of tensors, and floats, on a list. True if any tensor is part of a graph."""
    attached = False
    for value in values:
        cls = type(value)
        if cls is Tensor or cls is _Parameter:
            if value.requires_grad:
                attached = True
                into.append(id(value) | (ATTACHED if cls is Tensor else _ATTACHED_PARAMETER))
            else:
                into.append(id(value))
        elif cls is float:
            into.append(value)
            if not -HUGE < value < HUGE:
                recording.history.note_unusual()
        elif cls is list or cls is tuple:
            if value and type(value[-1]) is not int:
                attached |= describe(value, into)
        elif value is not None and issubclass(cls, Tensor):
            with dispatch.no_torch_function():
                attached |= value.requires_grad
                into.append(id(value) | (ATTACHED if value.requires_grad else 0))
    return attached


def log_unusual(
    op: ops.Op,
    entry: TapeEntry,
    attached: bool,
    args: Any,
    results: list[Tensor],
    result: Any,
) -> None:
    """Put an op on the tape that may have cut the graph, or let a value in or out."""
    how: HowCut | Literal["entry"] | None = "entry" if op.is_entry else None
    if op.is_entry and numpy_births.thread.pending is not None:
        numpy_births.settle()
    if attached:
        how = _how_cut(op, results)
    is_followed = _history.follows_items if attached else op.is_usual
    if how is not None or op.is_item:
        value = result if op.is_item else _entered(op, result)
        snapshot = None if how is None else node_stacks.capture(3)
        entry = entry._replace(how=how, snapshot=snapshot, value=value)
        if how == "item":
            recording.history.took_item_at = _store.passes
    elif is_followed and may_bring_item_back(list(entry.inputs)):
        entry = entry._replace(snapshot=node_stacks.capture(3, attached))
    _tape.append(entry)
    if attached and op.has_indices and how is None and torch.is_grad_enabled():
        indices = entry.outputs[1:]
        _tape.append(
            entry._replace(outputs=indices, how="integer", snapshot=node_stacks.capture(3))
        )
    if op.is_item and kinds_of_number(result):
        recording.checks.flush()  # the program has just waited for the device itself
        with quiet():
            births.note_escape(args[0])


def may_bring_item_back(inputs: list[Any]) -> bool:
    """Whether an op's scalar may be what `item` took out of a graph."""
    return recording.history.took_item_at == _store.passes and float in map(type, inputs)


def _how_cut(op: ops.Op, results: list[Tensor]) -> HowCut | None:
    """How an op on a tensor of a graph gave a result outside it, if it did."""
    if not torch.is_grad_enabled():
        if is_in_custom_function():
            return None  # its result joins the graph
        if op.writes and (not results or describe(results, [])):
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
    if op.is_entry and type(result) is Tensor and memory.is_dense(result):
        return HeldTensor(result) if result.untyped_storage().nbytes() <= frames.SMALL else None
    return None


def is_in_custom_function() -> bool:
    """Its forward runs without grad, and unlike `no_grad`, without forward mode too."""
    return not (autodiff.forward_grad_enabled() or torch.is_inference_mode_enabled())
