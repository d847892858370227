"""Save the objects that a walk found, and put them back in place, so that aliases stay aliases."""

import io
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compat import dispatch, memory
from ..tensors import quiet
from .changes import Change, Ends, Sort, are_same, is_counter, sort_of_items
from .holders import UNBOUND, Holder, read_variable, write_variable
from .reach import MutableCollection, Reach
from .sorts import is_source, is_standard_dict

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Resizable(NamedTuple):
    """Stands for an array that the code resizes in place, which numpy refuses while we hold it."""

    identity: int
    copy: np.ndarray


class ObjectStates:
    """What the containers, variables, arrays and tensors of a `Reach` held when this was made.

    `also_copied` names tensors to copy even if they are over the limit of size.
    """

    def __init__(self, reach: Reach, also_copied: Container[str] = ()) -> None:
        most, length = reach.limits.nbytes, reach.limits.length
        self.dicts = reach.dicts
        self._entries = list(map(dict.copy, reach.dicts))
        self.collections = reach.collections
        self._items: list[Any] = []
        for each in reach.collections:
            self._items.append(list(each) if len(each) <= length else Ends(each))
        self.variables = reach.variables
        self._values = list(starmap(read_variable, reach.variables))
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        for array in reach.arrays:
            if array.nbytes <= most and can_save(array):
                self._arrays.append((array, array.copy()))
        if reach.resized:
            self._let_go(reach.resized)
        self._leaves: list[tuple[Tensor, bool, Tensor | None]] = []
        self.copied: list[Tensor] = []
        self._copies: list[Tensor] = []
        #: Tensors too large to copy: each one's name, itself and its version.
        self._large: list[tuple[str, Tensor, int]] = []
        if reach.leaves or reach.tensors:
            with quiet():
                self._leaves = [(each, each.requires_grad, each.grad) for each in reach.leaves]
                self._copy_tensors(reach.tensors, most, also_copied)

    def _let_go(self, names: set[str]) -> None:
        gone = set()

        def stand_in(value: object) -> object:
            if type(value) is not np.ndarray or not value.flags.owndata:
                return value
            gone.add(id(value))
            return _Resizable(id(value), value.copy())

        for entries in self._entries:
            entries.update({name: stand_in(entries[name]) for name in names & entries.keys()})
        for index, (_, name) in enumerate(self.variables):
            if name in names:
                self._values[index] = stand_in(self._values[index])
        self._arrays = [pair for pair in self._arrays if id(pair[0]) not in gone]

    def _copy_tensors(
        self, tensors: list[tuple[str, Tensor]], most: int, also_copied: Container[str]
    ) -> None:
        for name, tensor in tensors:
            if tensor.nbytes <= most or name in also_copied:
                self.copied.append(tensor)
            else:
                self._large.append((name, tensor, memory.version(tensor)))
        if self.copied:
            self._copies = memory.foreach_clone(self.copied)

    def lost(self) -> list[str]:
        """The names of tensors that were not copied, and have been written to."""
        return [name for name, tensor, version in self._large if memory.version(tensor) != version]

    def changes(self) -> Iterator[Change]:
        for table, entries in zip(self.dicts, self._entries, strict=True):
            if not (are_same(dict.values(table), entries.values()) and are_same(table, entries)):
                yield from _changes_to(table, entries)
        for (holder, name), value in zip(self.variables, self._values, strict=True):
            yield from _rebound(holder, name, value)
        for collection, items in zip(self.collections, self._items, strict=True):
            yield from _rearranged(collection, items)
        for array, values in self._arrays:
            if array.shape == values.shape and array.tobytes() != values.tobytes():
                yield Change("values", array, values, array.copy(), partial(np.copyto, array))
        for tensor, copy in zip(self.copied, self._copies, strict=True):
            if not has_same_bits(tensor, copy):
                yield written(tensor, copy)

    def restore(self) -> None:
        """Write only what has changed: the program may be iterating over it."""
        for change in list(self.changes()):
            change.undo()
        for table, entries in zip(self.dicts, self._entries, strict=True):
            _restore_order(table, entries)
        for leaf, requires_grad, grad in self._leaves:
            if leaf.is_leaf and leaf.requires_grad != requires_grad:
                leaf.requires_grad = requires_grad
            if leaf.is_leaf and leaf.grad is not grad:
                leaf.grad = grad


def _changes_to(table: dict[Any, Any], entries: dict[Any, Any]) -> list[Change]:
    keys = {**entries, **table}
    found = [each for key in keys for each in _rebound(table, key, entries.get(key, UNBOUND))]
    if all(each.new is UNBOUND for each in found):  # like a list, one that only loses items
        for each in found:
            each.sort = "source"
    return found


def _rebound(holder: Holder, name: Any, old: object) -> Iterator[Change]:
    new = read_variable(holder, name)
    if type(old) is _Resizable:
        is_same = old.identity == id(new) and type(new) is np.ndarray
        old = new if is_same and np.array_equal(old.copy, new) else old.copy  # type: ignore[arg-type]
    if new is not old:
        sort: Sort = "source" if is_source(new) else "binding"
        sort = "counter" if is_counter(old, new) else sort
        put = partial(write_variable, holder, name)
        yield Change(sort, holder, old, new, put, lambda: read_variable(holder, name) is new, name)


def _rearranged(collection: MutableCollection, items: list[Any] | Ends) -> Iterator[Change]:
    if items.is_current(collection) if isinstance(items, Ends) else are_same(collection, items):
        return
    new = list(collection)
    if (old := items.whole(new) if isinstance(items, Ends) else items) is not None:
        sort, put = sort_of_items(collection, old, new), partial(restore_collection, collection)
        yield Change(sort, collection, old, new, put, lambda: are_same(collection, new))


def written(tensor: Tensor, old: Tensor) -> Change:
    """Doing it again also sets the version back, so graphs that saved the tensor stay good."""
    with quiet():
        new, version = tensor.to(old.device, copy=True), memory.version(tensor)

    def put(values: Tensor) -> None:
        restore_tensor(tensor, values)
        if values is new and version >= 0:
            memory.set_version(tensor, version)

    return Change("values", tensor, old, new, put)


def position_of(file: object) -> int | None:
    """None for anything but a file that is being read, and can go back."""
    with suppress(OSError, ValueError):
        if isinstance(file, io.IOBase) and not file.writable() and file.seekable():
            return file.tell()
    return None


def can_save(array: np.ndarray) -> bool:
    return array.flags.writeable and not isinstance(array, np.memmap) and not array.dtype.hasobject


def has_same_bits(tensor: Tensor, copy: Tensor) -> bool:
    with quiet():
        if tensor.shape != copy.shape or tensor.dtype != copy.dtype:
            return False
        return torch.equal(_bits(tensor.to(copy.device)), _bits(copy))


def _bits(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.dtype.itemsize])


def restore_dict(table: dict[Any, Any], entries: dict[Any, Any]) -> None:
    for key in {**entries, **table}:
        for change in _rebound(table, key, entries.get(key, UNBOUND)):
            change.undo()
    _restore_order(table, entries)


def _restore_order(table: dict[Any, Any], entries: dict[Any, Any]) -> None:
    if is_standard_dict(type(table)) and not are_same(table, entries):
        for key in entries:
            table[key] = table.pop(key)


def restore_collection(collection: MutableCollection, items: list[Any]) -> None:
    """One that has not changed is left alone: the program may be iterating over it."""
    if are_same(collection, items):
        return
    if isinstance(collection, list):
        collection[:] = items
    else:
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(items)


def restore_tensor(tensor: Tensor, copy: Tensor) -> None:
    """Write only what has changed: a write makes old graphs, and snapshots, out of date."""
    if has_same_bits(tensor, copy):
        return
    with torch.inference_mode(tensor.is_inference()), torch.no_grad(), dispatch.no_torch_function():
        if tensor.shape != copy.shape or tensor.dtype != copy.dtype:
            tensor.data = copy.to(tensor.device, copy=True)
        else:
            # Of an expanded dimension only one element can be written, and there is only one.
            index = tuple(slice(1) if step == 0 else slice(None) for step in tensor.stride())
            tensor[index].copy_(copy[index])
