"""Find what a call can get at: through its arguments, closure, globals and their attributes."""

import functools
import sys
from collections import deque
from collections.abc import Iterable
from itertools import repeat
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..compat import dispatch
from .holders import Attributes, Holder, read_variable
from .named import globals_named, resized_by
from .random_state import NamedGenerators
from .sorts import (
    Sort,
    is_bound_to_source,
    is_copyable,
    owner_of,
    owner_of_module,
    slots_of,
    sort_of,
)

T = TypeVar("T")
MutableCollection = list[Any] | set[Any] | deque[Any]
Named = tuple[str, object]

_PLAIN = frozenset((int, float, bool, str, bytes, complex, type(None)))
_NO_STATE = _PLAIN | {ModuleType, FunctionType, type, torch.device, torch.dtype}
_MOST_OBJECTS = 200_000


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
        waiting: deque[tuple[str, object, int]] = deque()
        value, depth = start, 0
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
        is_new = id(value) not in self.seen
        if is_new and type(value) not in (_PLAIN if self.limits.thorough else _NO_STATE):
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
        names = globals_named(function.__code__)
        if names is None:  # a library's decorator, perhaps
            wrapped = getattr(function, "__wrapped__", None)
            return [] if wrapped is None else [wrapped]
        namespace, cells = function.__globals__, function.__closure__ or ()
        values = list(map(self.add_variable, cells, function.__code__.co_freevars))
        values += map(self.add_variable, repeat(namespace), filter(namespace.__contains__, names))
        return [each for each in values if type(each) is FunctionType]

    def _note(self, name: str, value: Any, depth: int) -> list[tuple[object, object]]:
        """File a value under its sort. Returns what it holds, each with its key."""
        limits = self.limits
        cls: type = type(value)
        if limits.without and issubclass(cls, limits.without):
            return []
        sort, has_attributes = sort_of(cls, limits.thorough)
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
        elif sort == "source" or (sort == "callable" and is_bound_to_source(value)):
            self.sources.append((name, value))
        elif sort == "array":
            self.arrays.append(value)
        elif sort in ("callable", "cell", "class"):
            members += self._members_of_code(value)
        elif sort is not None and depth < limits.depth:
            members += self._items(vars(value) if sort == "attributes" else value, sort)
        if limits.thorough and sort != "class":
            members += self._variables_of(Attributes(value), slots_of(cls))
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
            if owner_of(value) != "user":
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
        if (names := globals_named(code)) is not None:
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
                if owner_of_module(vars(value).get("__name__", "")) == "user":
                    found += self._variables_of(vars(value), [n for n in names if n in vars(value)])
        return found


def _unwrapped(member: Any) -> object:
    if type(member) in (staticmethod, classmethod):
        return member.__func__
    return member.fget if type(member) is property else member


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
