"""Remember objects as they are, and put them back in place, so that aliases stay aliases."""

import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .... import frames
from .. import private
from ..tensors import quiet
from .layout import is_copyable
from .randomness import GENERATORS

_PLAIN = frozenset((int, float, bool, str, bytes, complex, type(None)))
_NO_STATE = _PLAIN | {ModuleType, FunctionType, type}
_LONGEST = 1024
_UNBOUND: Any = object()


class Limits(NamedTuple):
    #: Larger tensors are copied only once a step has been seen to write to them.
    nbytes: int
    depth: int
    #: A longer container is taken for a data set or a log: its items are not looked into.
    items: int


class Reach:
    """What the mementos of one step share."""

    def __init__(self, written: set[str]) -> None:
        #: The names of large tensors that earlier steps wrote to.
        self.written = written
        self.seen: set[int] = set()
        self.modules: list[tuple[str, nn.Module]] = []
        self.generators: dict[str, Any] = {}
        #: The names of iterators: nothing can wind one back.
        self.iterators: list[str] = []


class Memento:
    def __init__(self, reach: Reach, limits: Limits) -> None:
        self._reach, self._limits = reach, limits
        self._dicts: list[dict[Any, Any]] = []
        self._entries: list[dict[Any, Any]] = []
        self._lists: list[tuple[Any, Any]] = []
        #: Single variables: a cell, or a namespace and a name; and the value.
        self._variables: list[tuple[Any, str, Any]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._leaves: list[tuple[Tensor, bool, Tensor | None]] = []
        self._small: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._large: list[tuple[str, Tensor, int]] = []

    def add(self, name: str, value: Any, depth: int = 0) -> None:
        cls: Any = type(value)
        reach = self._reach
        if cls in _PLAIN or id(value) in reach.seen:
            return
        reach.seen.add(id(value))
        sort = _sort_of(cls)
        if sort == "tensor":
            with private.no_torch_function():
                if value.is_leaf:
                    self._leaves.append((value, value.requires_grad, value.grad))
                if is_copyable(value):
                    self.add_tensors([(name, value)])
        elif sort == "module":
            reach.seen.discard(id(value))
            reach.modules.append((name, value))
        elif sort == "generator":
            reach.generators[name] = value
        elif sort == "iterator":
            reach.iterators.append(name)
        elif sort == "array":
            if value.flags.writeable and value.nbytes <= self._limits.nbytes:
                self._arrays.append((value, value.copy()))
        elif sort is not None and depth < self._limits.depth:
            self._add_container(name, vars(value) if sort == "object" else value, depth + 1)

    def _add_container(self, name: str, value: Any, depth: int) -> None:
        if len(value) > _LONGEST:
            return
        items: Any
        if isinstance(value, dict):
            self.add_dicts([value])
            items = self._entries[-1].items()
        else:
            items = enumerate(value)
            if isinstance(value, list):
                self._lists.append((value, list(value)))
        if len(value) <= self._limits.items:
            for key, item in items:
                if type(item) not in _PLAIN:
                    self.add(f"{name}.{key if type(key) in _PLAIN else '?'}", item, depth)

    def add_dicts(self, tables: list[dict[Any, Any]]) -> None:
        self._dicts += tables
        self._entries += map(dict.copy, tables)

    def add_variable(self, holder: CellType | dict[str, Any], name: str) -> Any:
        value = _read(holder, name)
        self._variables.append((holder, name, value))
        if type(value) not in _NO_STATE:
            self.add(name, value)
        return value

    def add_tensors(self, named: list[tuple[str, Tensor]]) -> None:
        most, written = self._limits.nbytes, self._reach.written
        for name, tensor in named:
            if tensor.nbytes <= most or name in written:
                self._small.append(tensor)
            else:
                self._large.append((name, tensor, private.version(tensor)))

    def seal(self) -> None:
        """Copy the tensors that were added, all at once."""
        if self._small:
            with quiet():
                self._copies = list(private.foreach_clone(self._small))

    def lost(self) -> list[str]:
        """The names of tensors that were not copied, and have been written to."""
        return [name for name, tensor, version in self._large if private.version(tensor) != version]

    def restore(self, progress: bool = True, lists: bool = True) -> None:
        """Without `progress`, numbers stay as they are: they may count steps, or pick the batch."""
        for table, old in zip(self._dicts, self._entries, strict=True):
            for key in [key for key in table if key not in old]:
                if progress or type(table[key]) not in (int, float):
                    del table[key]
            for key, value in old.items():
                now = dict.get(table, key, _UNBOUND)
                if now is not value and (progress or not _is_progress(value, now)):
                    table[key] = value
        for holder, name, value in self._variables:
            now = _read(holder, name)
            if now is not value and (progress or not _is_progress(value, now)):
                _write(holder, name, value)
        for items, old in self._lists if lists else ():
            items[:] = old
        for array, values in self._arrays:
            if array.shape == values.shape:
                array[...] = values
        for tensor, copy in zip(self._small, self._copies, strict=True):
            put_back(tensor, copy)
        for leaf, requires_grad, grad in self._leaves:
            if leaf.is_leaf:
                leaf.requires_grad, leaf.grad = requires_grad, grad


def put_back(tensor: Tensor, copy: Tensor) -> None:
    """Write only what has changed: a write makes old graphs, and snapshots, out of date."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad(), private.no_torch_function():
        copy = copy.to(tensor.device)
        if tensor.shape != copy.shape or tensor.dtype != copy.dtype:
            tensor.data = copy.clone()
        elif not ((tensor == copy) | ((tensor != tensor) & (copy != copy))).all():
            tensor.copy_(copy)


def _is_progress(old: object, new: object) -> bool:
    return type(old) in (int, float) and type(new) in (int, float) and new - new == 0  # type: ignore[operator]


def _read(holder: Any, name: str) -> Any:
    if type(holder) is not CellType:
        return holder.get(name, _UNBOUND)
    try:
        return holder.cell_contents
    except ValueError:
        return _UNBOUND


def _write(holder: Any, name: str, value: Any) -> None:
    if type(holder) is not CellType:
        holder[name] = value
        if value is _UNBOUND:
            del holder[name]
    elif value is _UNBOUND:
        with suppress(ValueError):
            del holder.cell_contents
    else:
        holder.cell_contents = value


@functools.lru_cache(maxsize=1024)
def _sort_of(cls: Any) -> str | None:
    """How to remember an instance. None for what is left alone: loggers, loaders, functions."""
    if issubclass(cls, (nn.Parameter, torch.optim.Optimizer, type)):
        return None
    sorts: list[tuple[Any, str]] = [
        (Tensor, "tensor"),
        (nn.Module, "module"),
        (GENERATORS, "generator"),
        ((dict, list, tuple), "container"),
        (np.ndarray, "array"),
    ]
    for base, sort in sorts:
        if issubclass(cls, base):
            return sort
    if issubclass(cls, Iterator):
        return None if hasattr(cls, "write") else "iterator"
    if not cls.__dictoffset__:
        return None
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_users = frames.owner_of(file) == "user" if file else cls.__module__ == "__main__"
    # Batches are mappings, or can be moved to a device.
    is_data = issubclass(cls, (Mapping, SimpleNamespace)) or hasattr(cls, "to")
    return "object" if is_users or is_data or dataclasses.is_dataclass(cls) else None
