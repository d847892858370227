"""Save the objects that a walk found, and put them back in place, so that aliases stay aliases."""

import math
import operator
from collections.abc import Collection, Container
from contextlib import suppress
from types import CellType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compat import dispatch, memory
from ..tensors import quiet
from .reach import UNBOUND, Holder, MutableCollection, Reach, is_standard_dict, read_variable


class ObjectStates:
    """What the containers, variables, arrays and tensors of a `Reach` held when this was made.

    `also_copied` names tensors to copy even if they are over the limit of size.
    """

    def __init__(self, reach: Reach, also_copied: Container[str] = ()) -> None:
        self._dicts = reach.dicts
        self._entries = list(map(dict.copy, reach.dicts))
        self._collections = [(each, list(each)) for each in reach.collections]
        self._variables = [(*each, read_variable(*each)) for each in reach.variables]
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._leaves: list[tuple[Tensor, bool, Tensor | None]] = []
        self._copied: list[Tensor] = []
        self._copies: list[Tensor] = []
        #: Tensors too large to copy: each one's name, itself and its version.
        self._large: list[tuple[str, Tensor, int]] = []
        most = reach.limits.nbytes or 0
        for array in reach.arrays:
            if array.flags.writeable and array.nbytes <= most:
                self._arrays.append((array, array.copy()))
        if reach.leaves or reach.tensors:
            with quiet():
                self._leaves = [(each, each.requires_grad, each.grad) for each in reach.leaves]
                self._copy_tensors(reach.tensors, most, also_copied)

    def _copy_tensors(
        self, tensors: list[tuple[str, Tensor]], most: int, also_copied: Container[str]
    ) -> None:
        for name, tensor in tensors:
            if tensor.nbytes <= most or name in also_copied:
                self._copied.append(tensor)
            else:
                self._large.append((name, tensor, memory.version(tensor)))
        if self._copied:
            self._copies = list(memory.foreach_clone(self._copied))

    def lost(self) -> list[str]:
        """The names of tensors that were not copied, and have been written to."""
        return [name for name, tensor, version in self._large if memory.version(tensor) != version]

    def restore(self, counters: bool = True, collections: bool = True) -> None:
        """Without `counters`, finite numbers stay as they are: they may count steps or batches."""
        for table, entries in zip(self._dicts, self._entries, strict=True):
            restore_dict(table, entries, counters)
        for holder, name, value in self._variables:
            now = read_variable(holder, name)
            if now is not value and (counters or not _is_counter(value, now)):
                write_variable(holder, name, value)
        for collection, items in self._collections if collections else ():
            restore_collection(collection, items)
        for array, values in self._arrays:
            if array.shape == values.shape:
                array[...] = values
        for tensor, copy in zip(self._copied, self._copies, strict=True):
            restore_tensor(tensor, copy)
        for leaf, requires_grad, grad in self._leaves:
            if leaf.is_leaf and leaf.requires_grad != requires_grad:
                leaf.requires_grad = requires_grad
            if leaf.is_leaf and leaf.grad is not grad:
                leaf.grad = grad


def restore_dict(table: dict[Any, Any], entries: dict[Any, Any], counters: bool = True) -> None:
    """Write only what has changed: the program may be iterating over it."""
    for key in [key for key in table if key not in entries]:
        if counters or type(table[key]) not in (int, float):
            del table[key]
    for key, value in entries.items():
        now = dict.get(table, key, UNBOUND)
        if now is not value and (counters or not _is_counter(value, now)):
            table[key] = value
    if counters and is_standard_dict(type(table)) and not _are_same(table, entries):
        for key in entries:  # the keys are in another order
            table[key] = table.pop(key)


def restore_collection(collection: MutableCollection, items: list[Any]) -> None:
    """One that has not changed is left alone: the program may be iterating over it."""
    if _are_same(collection, items):
        return
    if isinstance(collection, list):
        collection[:] = items
    else:
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(items)


def restore_tensor(tensor: Tensor, copy: Tensor) -> None:
    """Write only what has changed: a write makes old graphs, and snapshots, out of date."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad(), dispatch.no_torch_function():
        copy = copy.to(tensor.device)
        if tensor.shape != copy.shape or tensor.dtype != copy.dtype:
            tensor.data = copy.clone()
        elif not ((tensor == copy) | (tensor.isnan() & copy.isnan())).all():
            tensor.copy_(copy)


def write_variable(holder: Holder, name: str, value: object) -> None:
    if not isinstance(holder, CellType):
        if value is UNBOUND:
            holder.pop(name, None)
        else:
            holder[name] = value
    elif value is UNBOUND:
        with suppress(ValueError):
            del holder.cell_contents
    else:
        holder.cell_contents = value


def _are_same(now: Collection[object], then: Collection[object]) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _is_counter(old: object, new: object) -> bool:
    is_finite = type(new) is int or (type(new) is float and math.isfinite(new))
    return type(old) in (int, float) and is_finite
