"""Tell from its class how an object's state is saved, and whether a walk looks into it."""

import dataclasses
import functools
import io
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Literal
from weakref import ProxyTypes

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from .... import frames
from ..compat import memory
from .random_state import GENERATORS

Sort = Literal[
    "tensor", "module", "generator", "source", "array", "callable", "cell", "class",
    "dict", "lazy dict", "collection", "tuple", "attributes",
]  # fmt: skip

#: Of the framework's own classes, a thorough walk looks into only these.
_STATEFUL = (nn.Module, torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)
#: Like iterators and files, these hand out each item once. By name: most are never imported.
_CHANNELS = {
    *("queue.Queue", "_queue.SimpleQueue", "_socket.socket"),
    *("multiprocessing.queues.Queue", "multiprocessing.queues.SimpleQueue"),
    *("multiprocessing.connection._ConnectionBase", "multiprocessing.pool.Pool"),
    *("concurrent.futures._base.Executor", "concurrent.futures._base.Future"),
}


def is_copyable(tensor: Tensor) -> bool:
    return memory.is_dense(tensor) and not nn.parameter.is_lazy(tensor)


def is_standard_dict(cls: type) -> bool:
    """Whether reading and writing its items is sure to run none of the program's code."""
    return cls.__module__ in ("builtins", "collections")


@functools.lru_cache(maxsize=1024)
def sort_of(cls: type, thorough: bool) -> tuple[Sort | None, bool]:
    """The sort of an instance, and whether its `__dict__` and class are walked besides."""
    if not thorough:
        return _quick_sort_of(cls), False
    if issubclass(cls, (Tensor, ModuleType, type)) or cls in _CODE_SORTS:
        return _thorough_sort_of(cls), False
    is_entered = issubclass(cls, _STATEFUL) or owner_of(cls) != "framework"
    sort = _thorough_sort_of(cls)
    return sort, bool(cls.__dictoffset__) and is_entered and sort != "source"


_CODE_SORTS: dict[type, Sort] = {
    FunctionType: "callable",
    MethodType: "callable",
    functools.partial: "callable",
    BuiltinMethodType: "callable",
    MethodWrapperType: "callable",
    CellType: "cell",
}
_BASES: list[tuple[type | tuple[type, ...], Sort]] = [
    (Tensor, "tensor"),
    (np.ndarray, "array"),
    (GENERATORS, "generator"),
    (dict, "dict"),
    (tuple, "tuple"),
]


def _thorough_sort_of(cls: type) -> Sort | None:
    if issubclass(cls, type):
        return "class"
    if _is_source(cls):
        return "source"
    if cls in (list, set, deque) or (issubclass(cls, list | deque) and owner_of(cls) == "user"):
        return "collection"
    if issubclass(cls, dict) and not is_standard_dict(cls) and owner_of(cls) != "user":
        return "lazy dict"  # a library's registry may import modules when it is copied
    return _CODE_SORTS.get(cls) or next((s for base, s in _BASES if issubclass(cls, base)), None)


def _quick_sort_of(cls: type) -> Sort | None:
    """None for what is left alone: parameters, loggers, loaders, functions."""
    if issubclass(cls, (nn.Parameter, torch.optim.Optimizer, type)):
        return None
    more: list[tuple[Any, Sort]] = [((list, deque), "collection"), (LRScheduler, "attributes")]
    if issubclass(cls, nn.Module):
        return "module"
    for base, sort in (*_BASES, *more):
        if issubclass(cls, base):
            return sort
    if _is_source(cls):
        return "source"
    if not cls.__dictoffset__:
        return None
    # Batches are mappings, or can be moved to a device.
    is_data = issubclass(cls, (Mapping, SimpleNamespace)) or hasattr(cls, "to")
    is_users = owner_of_module(cls.__module__) == "user"
    return "attributes" if is_users or is_data or dataclasses.is_dataclass(cls) else None


def _is_source(cls: type) -> bool:
    """The user's own iterator is none: its attributes are saved, as any object's are."""
    names = {f"{base.__module__}.{base.__name__}" for base in cls.__mro__}
    if issubclass(cls, io.IOBase) or not names.isdisjoint(_CHANNELS):
        return True
    # A weak proxy has every special method, whatever it stands for.
    is_iterator = issubclass(cls, Iterator) and not issubclass(cls, (nn.Module, *ProxyTypes))
    return is_iterator and owner_of(cls) != "user"


def is_bound_to_source(function: Any) -> bool:
    """Such as `batches.__next__`, or `partial(next, batches)`."""
    if isinstance(function, functools.partial):
        return isinstance(function.func, BuiltinMethodType) and any(map(is_source, function.args))
    return is_source(getattr(function, "__self__", None))


@functools.lru_cache(maxsize=1024)
def slots_of(cls: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in cls.__mro__
        if "__slots__" in vars(base) and owner_of(base) == "user"
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    )


def is_source(value: object) -> bool:
    cls: type = type(value)
    return sort_of(cls, False)[0] == "source"


def is_from_library(value: object) -> bool:
    return owner_of(type(value)) == "library"


def owner_of(cls: type) -> str:
    """A namespace holds the user's data, whoever wrote its class."""
    if cls.__module__ == "__main__" or cls.__name__ in ("SimpleNamespace", "Namespace"):
        return "user"
    return owner_of_module(cls.__module__)


def owner_of_module(name: str) -> str:
    if file := getattr(sys.modules.get(name), "__file__", None):
        return frames.owner_of(file)
    # `runpy` gives its scripts names like `<run_path>`, and a notebook has no file.
    return "user" if name == "__main__" or name.startswith("<") else "framework"
