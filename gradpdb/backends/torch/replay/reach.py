"""Find what a call can get at: through its arguments, closure, globals and their attributes."""

import dataclasses
import functools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from .... import frames
from ..compat import dispatch, memory
from .random_state import GENERATORS, NamedGenerators

T = TypeVar("T")
#: What holds a variable: its cell, or the namespace that it has a name in.
Holder = CellType | dict[str, Any]
MutableCollection = list[Any] | set[Any] | deque[Any]
Named = tuple[str, object]
Sort = Literal[
    "tensor", "module", "generator", "iterator", "array", "callable", "cell", "class",
    "dict", "lazy dict", "collection", "tuple", "attributes",
]  # fmt: skip

#: The value of a variable that has none.
UNBOUND = object()
_PLAIN = frozenset((int, float, bool, str, bytes, complex, type(None)))
_NO_STATE = _PLAIN | {ModuleType, FunctionType, type}
_MOST_OBJECTS = 200_000
#: Of the framework's own classes, a thorough walk looks into only these.
_STATEFUL = (
    nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)


class Limits(NamedTuple):
    """How far a walk goes, and how much of what it finds is copied."""

    #: Larger tensors and arrays are not copied. With None, none is.
    nbytes: int | None
    depth: int
    #: A longer container is taken for a data set or a log: its items are not looked into.
    items: int
    #: A longer container is left out altogether.
    length: int = 1024
    #: Whether to look into modules, optimizers, classes, sets, deques, libraries' objects and
    #: every function too. Otherwise only data and the user's own objects are looked into.
    thorough: bool = False


#: For a walk that is made once, after a failure. A `WriteJournal` takes care of the tensors.
THOROUGH = Limits(None, sys.maxsize, sys.maxsize, sys.maxsize, thorough=True)


class Reach:
    """The objects that some values lead to, sorted by how their state is saved.

    Walks with different limits can go `beside` each other: an object then belongs to the first
    that finds it, and they share their modules, generators and iterators.
    """

    def __init__(self, limits: Limits, beside: "Reach | None" = None) -> None:
        self.limits = limits
        self.seen: set[int] = beside.seen if beside else set()
        #: Those that were not looked into, for the caller to deal with.
        self.modules: list[tuple[str, nn.Module]] = beside.modules if beside else []
        self.generators: NamedGenerators = beside.generators if beside else []
        #: The names of iterators: nothing can wind one back.
        self.iterators: list[str] = beside.iterators if beside else []
        self.objects: list[object] = []
        self.dicts: list[dict[Any, Any]] = []
        self.collections: list[MutableCollection] = []
        self.variables: list[tuple[Holder, str]] = []
        self.arrays: list[np.ndarray] = []
        #: Those whose values can be copied.
        self.tensors: list[tuple[str, Tensor]] = []
        self.leaves: list[Tensor] = []

    @classmethod
    def thorough(cls, *starts: object) -> "Reach":
        reach = cls(THOROUGH)
        reach.add("", starts)
        return reach

    def of(self, cls: type[T]) -> list[T]:
        # Not `isinstance`, which would run a proxy's `__class__`.
        return [each for each in self.objects if issubclass(type(each), cls)]  # type: ignore[misc]

    def add(self, name: str, start: object) -> None:
        """Walk from a value. What it holds is named `name.key`, unless the walk is thorough."""
        seen, thorough = self.seen, self.limits.thorough
        waiting, depth = deque[tuple[str, object, int]](), 0
        value = start
        while True:
            if type(value) not in _PLAIN and id(value) not in seen:
                members = self._note(name, value, depth)
                if thorough:  # nearest first, so that a data set cannot use up `_MOST_OBJECTS`
                    waiting += [("", member, 0) for _, member in members]
                elif members:
                    waiting.extendleft(reversed(_named(name, members, depth + 1)))
            if not waiting or (thorough and len(seen) >= _MOST_OBJECTS):
                return
            name, value, depth = waiting.popleft()

    def add_variable(self, holder: Holder, name: str) -> object:
        """Walk from a variable, which may itself be bound anew. Returns its value."""
        self.variables.append((holder, name))
        value = read_variable(holder, name)
        if type(value) not in _NO_STATE:
            self.add(name, value)
        return value

    def add_callables(self, callables: Iterable[object]) -> None:
        """Walk from their closures and globals, and from those of the functions that they name."""
        waiting, done = list(callables), set()
        for each in waiting:
            if type(each) is FunctionType:
                if each not in done:
                    done.add(each)
                    waiting += self._add_function(each)
            elif isinstance(each, (functools.partial, MethodType)):
                bound, function = _unbound(each)
                self.add(*bound)
                waiting.append(function)
            else:
                self.add("self", each)

    def _add_function(self, function: FunctionType) -> list[object]:
        """Returns the functions that it may call."""
        names = _globals_named(function.__code__)
        if names is None:  # a library's decorator, perhaps
            wrapped = getattr(function, "__wrapped__", None)
            return [] if wrapped is None else [wrapped]
        namespace, cells = function.__globals__, function.__closure__ or ()
        values = list(map(self.add_variable, cells, function.__code__.co_freevars))
        values += [self.add_variable(namespace, name) for name in names if name in namespace]
        return [each for each in values if type(each) is FunctionType]

    def _note(self, name: str, value: Any, depth: int) -> list[tuple[object, object]]:
        """File a value under its sort. Returns what it holds, each with its key."""
        limits = self.limits
        cls: type = type(value)
        sort, has_attributes = _sort_of(cls, limits.thorough)
        if sort == "module":
            self.modules.append((name, value))
            return []
        self.seen.add(id(value))
        self.objects.append(value)
        members: list[tuple[object, object]] = []
        if sort == "tensor":
            with dispatch.no_torch_function():
                if value.is_leaf:
                    self.leaves.append(value)
                if limits.nbytes is not None and is_copyable(value):
                    self.tensors.append((name, value))
        elif sort == "generator":
            self.generators.append((name, value))
        elif sort == "iterator":
            self.iterators.append(name)
        elif sort == "array":
            self.arrays.append(value)
        elif sort in ("callable", "cell", "class"):
            members += enumerate(self._members_of_code(value))
        elif sort is not None and depth < limits.depth:
            members += self._items(vars(value) if sort == "attributes" else value, sort)
        if has_attributes:
            members += enumerate((object.__getattribute__(value, "__dict__"), type(value)))
        return members

    def _items(self, container: Any, sort: Sort) -> Iterable[tuple[object, object]]:
        if sort == "lazy dict":
            return dict.items(container)
        length = len(container)
        if length > self.limits.length:
            return ()
        is_dict = sort in ("dict", "attributes")
        if is_dict:
            self.dicts.append(container)
        elif sort == "collection":
            self.collections.append(container)
        if length > self.limits.items:
            return ()
        return dict.items(container) if is_dict else enumerate(container)

    def _members_of_code(self, value: object) -> list[object]:
        """What a class, a cell or a callable leads to, in a thorough walk."""
        if isinstance(value, type):
            return [*vars(value).values(), *value.__bases__] if _owner_of(value) == "user" else []
        if isinstance(value, CellType):
            self.variables.append((value, ""))
            return [read_variable(value, "")]
        if isinstance(value, (functools.partial, MethodType)):
            (_, bound), function = _unbound(value)
            return [bound, function]
        assert isinstance(value, FunctionType)
        members: list[object] = [*(value.__closure__ or ()), value.__defaults__]
        if (names := _globals_named(value.__code__)) is not None:
            # Unbound names too: the call may bind one, and then it must be deleted again.
            names = tuple(name for name in names if not name.startswith("__"))
            self.variables += [(value.__globals__, name) for name in names]
            members += [value.__dict__, *map(value.__globals__.get, names)]
        return members


def read_variable(holder: Holder, name: str) -> object:
    if not isinstance(holder, CellType):
        return holder.get(name, UNBOUND)
    try:
        return holder.cell_contents
    except ValueError:
        return UNBOUND


def is_copyable(tensor: Tensor) -> bool:
    return memory.is_dense(tensor) and not nn.parameter.is_lazy(tensor)


def is_standard_dict(cls: type) -> bool:
    """Whether reading and writing its items is sure to run none of the program's code."""
    return cls.__module__ in ("builtins", "collections")


def _named(
    name: str, members: list[tuple[object, object]], depth: int
) -> list[tuple[str, object, int]]:
    return [
        (f"{name}.{key if type(key) in _PLAIN else '?'}", member, depth)
        for key, member in members
        if type(member) not in _PLAIN
    ]


def _unbound(bound: "functools.partial[object] | MethodType") -> tuple[Named, object]:
    """What a method or a partial is bound to, and its function."""
    if isinstance(bound, MethodType):
        return ("self", bound.__self__), bound.__func__
    return ("partial", (*bound.args, *bound.keywords.values())), bound.func


@functools.lru_cache(maxsize=1024)
def _sort_of(cls: type, thorough: bool) -> tuple[Sort | None, bool]:
    """The sort of an instance, and whether its `__dict__` and class are walked besides."""
    if not thorough:
        return _quick_sort_of(cls), False
    if issubclass(cls, (Tensor, ModuleType, type)) or cls in _CODE_SORTS:
        return _thorough_sort_of(cls), False
    is_entered = issubclass(cls, _STATEFUL) or _owner_of(cls) != "framework"
    return _thorough_sort_of(cls), bool(cls.__dictoffset__) and is_entered


_CODE_SORTS: dict[type, Sort] = {
    FunctionType: "callable",
    MethodType: "callable",
    functools.partial: "callable",
    CellType: "cell",
}
_BASES: list[tuple[type | tuple[type, ...], Sort]] = [
    (Tensor, "tensor"),
    (GENERATORS, "generator"),
    (dict, "dict"),
    (tuple, "tuple"),
]


def _thorough_sort_of(cls: type) -> Sort | None:
    if issubclass(cls, type):
        return "class"
    if cls in (list, set, deque):
        return "collection"
    if issubclass(cls, dict) and not is_standard_dict(cls):
        return "lazy dict"  # a library's registry may import modules when it is copied
    return _CODE_SORTS.get(cls) or next((s for base, s in _BASES if issubclass(cls, base)), None)


def _quick_sort_of(cls: type) -> Sort | None:
    """None for what is left alone: parameters, loggers, loaders, functions."""
    if issubclass(cls, (nn.Parameter, torch.optim.Optimizer, type)):
        return None
    more: list[tuple[type, Sort]] = [(list, "collection"), (np.ndarray, "array")]
    if issubclass(cls, nn.Module):
        return "module"
    for base, sort in (*_BASES, *more):
        if issubclass(cls, base):
            return sort
    if issubclass(cls, Iterator):
        return None if hasattr(cls, "write") else "iterator"  # a file is a log, not a source
    if not cls.__dictoffset__:
        return None
    # Batches are mappings, or can be moved to a device.
    is_data = issubclass(cls, (Mapping, SimpleNamespace)) or hasattr(cls, "to")
    is_users = _owner_of_module(cls.__module__) == "user"
    return "attributes" if is_users or is_data or dataclasses.is_dataclass(cls) else None


def _owner_of(cls: type) -> str:
    """A namespace holds the user's data, whoever wrote its class."""
    if cls.__module__ == "__main__" or cls.__name__ in ("SimpleNamespace", "Namespace"):
        return "user"
    return _owner_of_module(cls.__module__)


def _owner_of_module(name: str) -> str:
    if file := getattr(sys.modules.get(name), "__file__", None):
        return frames.owner_of(file)
    return "user" if name == "__main__" else "framework"


@functools.lru_cache(maxsize=256)
def _globals_named(code: CodeType) -> tuple[str, ...] | None:
    """None for code that is not the user's."""
    if frames.owner_of(code.co_filename) != "user":
        return None
    return tuple(dict.fromkeys(_names_in(code)))


def _names_in(code: CodeType) -> Iterator[str]:
    """The names that some code, or code nested in it, may look up outside a function's frame."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
