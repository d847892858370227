"""Find what a call can get at: through its arguments, closure, globals and their attributes."""

import dataclasses
import dis
import functools
import io
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Literal, NamedTuple, TypeVar
from weakref import ProxyTypes

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from .... import frames
from ..compat import dispatch, memory
from .holders import Attributes, Holder, read_variable
from .random_state import GENERATORS, NamedGenerators

T = TypeVar("T")
MutableCollection = list[Any] | set[Any] | deque[Any]
Named = tuple[str, object]
Sort = Literal[
    "tensor", "module", "generator", "source", "array", "callable", "cell", "class",
    "dict", "lazy dict", "collection", "tuple", "attributes",
]  # fmt: skip

_PLAIN = frozenset((int, float, bool, str, bytes, complex, type(None)))
_NO_STATE = _PLAIN | {ModuleType, FunctionType, type}
_MOST_OBJECTS = 200_000
#: Of the framework's own classes, a thorough walk looks into only these.
_STATEFUL = (nn.Module, torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)
#: Like iterators and files, these hand out each item once. By name: most are never imported.
_CHANNELS = {
    *("queue.Queue", "_queue.SimpleQueue", "_socket.socket"),
    *("multiprocessing.queues.Queue", "multiprocessing.queues.SimpleQueue"),
    "multiprocessing.connection._ConnectionBase",
}


class Limits(NamedTuple):
    """How far a walk goes, and how much of what it finds is copied."""

    #: Larger tensors and arrays are not copied.
    nbytes: int
    depth: int
    #: A longer container is taken for a data set or a log: its items are not looked into.
    items: int
    #: Of a longer list or deque only the ends are saved. A longer dict or set is left out.
    length: int = 1024
    #: Whether to look into modules, optimizers, classes, libraries' objects and every function
    #: too. Otherwise only data and the user's own objects are looked into.
    thorough: bool = False
    #: Instances of these are left out.
    without: tuple[type, ...] = ()


#: For a walk that is made once, after a failure. Whoever makes it takes care of the tensors.
THOROUGH = Limits(-1, sys.maxsize, sys.maxsize, sys.maxsize, thorough=True)


class Reach:
    """The objects that some values lead to, sorted by how their state is saved.

    Walks with different limits can go `beside` each other: an object then belongs to the first
    that finds it, and they share their modules, generators and sources.
    """

    def __init__(self, limits: Limits, beside: "Reach | None" = None) -> None:
        self.limits = limits
        self.seen: set[int] = beside.seen if beside else set()
        #: Those that were not looked into, for the caller to deal with.
        self.modules: list[tuple[str, nn.Module]] = beside.modules if beside else []
        self.generators: NamedGenerators = beside.generators if beside else []
        #: Iterators, queues, files and sockets: no copy can wind one back.
        self.sources: list[Named] = beside.sources if beside else []
        #: The variables and attributes on which the code that was walked calls `resize`.
        self.resized: set[str] = set()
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

    @property
    def is_empty(self) -> bool:
        return not (self.objects or self.dicts or self.variables or self.collections)

    @property
    def is_whole(self) -> bool:
        return len(self.seen) < _MOST_OBJECTS

    def of(self, cls: type[T]) -> list[T]:
        # Not `isinstance`, which would run a proxy's `__class__`.
        return [each for each in self.objects if issubclass(type(each), cls)]  # type: ignore[misc]

    def add(self, name: str, start: object) -> None:
        """Walk from a value. What it holds is named `name.key`; in a thorough walk, `key`."""
        seen, thorough = self.seen, self.limits.thorough
        waiting, depth = deque[tuple[str, object, int]](), 0
        value = start
        while True:
            if type(value) not in _PLAIN and id(value) not in seen:
                members = self._note(name, value, depth)
                if thorough:  # nearest first, so that a data set cannot use up `_MOST_OBJECTS`
                    waiting += [
                        (key if type(key) is str else name, member, 0)
                        for key, member in members
                        if type(member) not in _PLAIN
                    ]
                elif members:
                    waiting.extendleft(reversed(_named(name, members, depth + 1)))
            if not waiting or (thorough and len(seen) >= _MOST_OBJECTS):
                return
            name, value, depth = waiting.popleft()

    def add_variable(self, holder: Holder, name: str) -> object:
        """Walk from a variable, which may itself be bound anew. Returns its value."""
        self.variables.append((holder, name))
        value = read_variable(holder, name)
        if type(value) not in (_PLAIN if self.limits.thorough else _NO_STATE):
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
        if limits.without and issubclass(cls, limits.without):
            return []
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
                if is_copyable(value):
                    self.tensors.append((name, value))
        elif sort == "generator":
            self.generators.append((name, value))
        elif sort == "source" or (sort == "callable" and _is_bound_to_source(value)):
            self.sources.append((name, value))
        elif sort == "array":
            self.arrays.append(value)
        elif sort in ("callable", "cell", "class"):
            members += self._members_of_code(value)
        elif sort is not None and depth < limits.depth:
            members += self._items(vars(value) if sort == "attributes" else value, sort)
        if limits.thorough and sort != "class":
            members += self._variables_of(Attributes(value), _slots_of(cls))
        if has_attributes:
            members += enumerate((object.__getattribute__(value, "__dict__"), type(value)))
        return members

    def _items(self, container: Any, sort: Sort) -> Iterable[tuple[object, object]]:
        if sort == "lazy dict":
            return dict.items(container)
        length = len(container)
        is_dict = sort in ("dict", "attributes")
        if length > self.limits.length and (is_dict or isinstance(container, set)):
            return ()
        if is_dict:
            self.dicts.append(container)
        elif sort == "collection":
            self.collections.append(container)
        if length > self.limits.items:
            return ()
        # Copies: another thread may be adding to it.
        return list(dict.items(container)) if is_dict else enumerate(list(container))

    def _variables_of(self, holder: Holder, names: Iterable[str]) -> list[tuple[object, object]]:
        self.variables += [(holder, name) for name in names]
        return [(name, read_variable(holder, name)) for name in names]

    def _members_of_code(self, value: object) -> list[tuple[object, object]]:
        """What a class, a cell or a callable leads to, in a thorough walk."""
        if isinstance(value, type):
            if _owner_of(value) != "user":
                return []
            data = [n for n, each in vars(value).items() if type(each) in (int, float, Tensor)]
            self._variables_of(Attributes(value), [n for n in data if not n.startswith("__")])
            return list(enumerate((*map(_unwrapped, vars(value).values()), *value.__bases__)))
        if isinstance(value, CellType):
            self.variables.append((value, ""))
            return [(0, read_variable(value, ""))]
        if isinstance(value, (BuiltinMethodType, MethodWrapperType)):
            return [(0, value.__self__)]
        if isinstance(value, (functools.partial, MethodType)):
            (_, bound), function = _unbound(value)
            return list(enumerate((bound, function)))
        assert isinstance(value, FunctionType)
        code = value.__code__
        found: list[tuple[object, object]] = [(0, value.__defaults__)]
        found += zip(code.co_freevars, value.__closure__ or (), strict=True)
        if (names := _globals_named(code)) is not None:
            found += [(0, value.__dict__), *self.note_globals(value.__globals__, names)]
            self.resized |= resized_by(code)
        return found

    def note_globals(
        self, namespace: dict[str, Any], names: Iterable[str]
    ) -> list[tuple[object, object]]:
        """File these variables, and those of the same names in the user's modules among them."""
        # Unbound names too: the call may bind one, and then it must be deleted again.
        names = [name for name in names if not name.startswith("__")]
        found = self._variables_of(namespace, names)
        modules = set()
        for _, value in found:
            if type(value) is ModuleType and value not in modules:
                modules.add(value)
                if _owner_of_module(vars(value).get("__name__", "")) == "user":
                    found += self._variables_of(vars(value), [n for n in names if n in vars(value)])
        return found


def _unwrapped(member: Any) -> object:
    if type(member) in (staticmethod, classmethod):
        return member.__func__
    return member.fget if type(member) is property else member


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
    if cls in (list, set, deque) or (issubclass(cls, list | deque) and _owner_of(cls) == "user"):
        return "collection"
    if issubclass(cls, dict) and not is_standard_dict(cls) and _owner_of(cls) != "user":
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
    is_users = _owner_of_module(cls.__module__) == "user"
    return "attributes" if is_users or is_data or dataclasses.is_dataclass(cls) else None


def _is_source(cls: type) -> bool:
    """The user's own iterator is none: its attributes are saved, as any object's are."""
    names = {f"{base.__module__}.{base.__name__}" for base in cls.__mro__}
    if issubclass(cls, io.IOBase) or not names.isdisjoint(_CHANNELS):
        return True
    # A weak proxy has every special method, whatever it stands for.
    is_iterator = issubclass(cls, Iterator) and not issubclass(cls, (nn.Module, *ProxyTypes))
    return is_iterator and _owner_of(cls) != "user"


def _is_bound_to_source(function: Any) -> bool:
    """Such as `batches.__next__`, or `partial(next, batches)`."""
    if isinstance(function, functools.partial):
        return isinstance(function.func, BuiltinMethodType) and any(map(is_source, function.args))
    return is_source(getattr(function, "__self__", None))


@functools.lru_cache(maxsize=1024)
def _slots_of(cls: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in cls.__mro__
        if "__slots__" in vars(base) and _owner_of(base) == "user"
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    )


def is_source(value: object) -> bool:
    cls: type = type(value)
    return _sort_of(cls, False)[0] == "source"


def is_from_library(value: object) -> bool:
    return _owner_of(type(value)) == "library"


def _owner_of(cls: type) -> str:
    """A namespace holds the user's data, whoever wrote its class."""
    if cls.__module__ == "__main__" or cls.__name__ in ("SimpleNamespace", "Namespace"):
        return "user"
    return _owner_of_module(cls.__module__)


def _owner_of_module(name: str) -> str:
    if file := getattr(sys.modules.get(name), "__file__", None):
        return frames.owner_of(file)
    # `runpy` gives its scripts names like `<run_path>`, and a notebook has no file.
    return "user" if name == "__main__" or name.startswith("<") else "framework"


@functools.lru_cache(maxsize=256)
def _globals_named(code: CodeType) -> tuple[str, ...] | None:
    """None for code that is not the user's."""
    if frames.owner_of(code.co_filename) != "user":
        return None
    return tuple(dict.fromkeys(_names_in(code)))


@functools.lru_cache(maxsize=1024)
def resized_by(code: CodeType) -> frozenset[str]:
    """`a`, `b` and `c`, for code that has `a.resize(...)`, `x.b.resize(...)` or `x["c"].resize`."""
    if "resize" not in _names_in(code):
        return frozenset()
    named = (each.argval for each in dis.get_instructions(code) if type(each.argval) is str)
    found = {first for first, second in pairwise(named) if second == "resize"}
    return frozenset(found).union(*(resized_by(c) for c in code.co_consts if type(c) is CodeType))


def _names_in(code: CodeType) -> Iterator[str]:
    """The names that some code, or code nested in it, may look up outside a function's frame."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
