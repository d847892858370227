"""Follow a bad value into the booleans and integers that are computed from it.

`isnan(x).any()` is what a program tests before it raises, and `x.long()` what it indexes with.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat import memory
from ..record import ops
from ..record.links import urgency
from ..record.recording import recording
from ..record.storages import Derived
from ..tensors import FLOATS, dense, quiet
from . import taint


def note(op: ops.Op, args: Sequence[Any], results: list[Tensor]) -> None:
    """After an op with a result that cannot hold NaN itself, while bad values may be about."""
    if not op.reads_values or not op.is_checked:
        return  # a view shares its mark with its base
    with quiet():
        exact = [each for each in results if each.dtype not in FLOATS and memory.is_dense(each)]
        mark = partial(_mark, op, list(tensors_among(args)), exact)
        if recording.checks.waiting:  # its operands' histories are not known yet
            recording.checks.later([], mark)
        else:
            mark([])


def _mark(op: ops.Op, operands: list[Tensor], results: list[Tensor], _: list[float]) -> None:
    is_overwrite = op.name in ops.OVERWRITES
    found = [each for tensor in operands[is_overwrite:] if (each := behind(tensor, op.is_cast))]
    chosen = min(found, key=lambda each: (not each.is_cast, urgency(each.link)), default=None)
    for result in results:
        if chosen is not None and result.dtype is torch.bool:
            recording.storages.set_derived(result.untyped_storage(), chosen._replace(is_cast=False))
        else:
            recording.storages.set_derived(result.untyped_storage(), chosen)


def behind(value: Tensor, is_cast: bool = False) -> Derived | None:
    """The bad value that a tensor holds, or was computed from. Call it under `quiet`."""
    if value.dtype in FLOATS:
        links = taint.guilty_links_of(value)
        return Derived(min(links, key=urgency), is_cast) if links else None
    tensor = dense(value)
    return None if tensor is None else recording.storages.derived_of(tensor.untyped_storage())


def tensors_among(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from tensors_among(value)
