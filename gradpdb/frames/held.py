"""Keep a variable's value as it is now, without keeping alive what it refers to.

A snapshot that held a tensor with a graph, even inside a list or an object, would keep that graph
alive through its own nodes. So whatever can refer to something else is wrapped in a `Held`.
"""

import enum
import gc
import pathlib
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import islice
from operator import is_
from typing import Any

from ..model import Absent, brief
from .budget import Budget

#: Containers of up to this many items are copied at each snapshot.
COPIED_ITEMS = 32
#: Larger ones are copied once, when the program lets go of them, if they have no more than this.
SETTLED_ITEMS = 1024
_DEPTH = 3
_SETTLED_DEPTH = 8

budget = Budget()


class Held:
    __slots__ = ()

    def thaw(self) -> Any:
        """The value, or an `Absent`."""
        raise NotImplementedError

    def note(self) -> str | None:
        """How `thaw()` differs from the value at the time, if it does."""
        return None

    def large(self) -> list[Any]:
        """What the budget may let go of. Whoever holds these keeps the value whole."""
        return []


#: Takes a value, what was held for the same name last time, and how deep in containers it lies.
Holder = Callable[[Any, Any, int], Any]

#: By exact type; None for a value that is kept as it is.
holders: dict[type, Holder | None] = {}
_registered: dict[type, Holder | None] = {}
_UNKNOWN: Any = object()


def register_holder(cls: type, holder: Holder | None) -> None:
    """Say how to hold instances of `cls` and of its subclasses."""
    _registered[cls] = holder
    holders.clear()


def hold(value: Any, previous: Any = None, depth: int = 0) -> Any:
    holder = holders.get(type(value), _UNKNOWN)
    if holder is _UNKNOWN:
        holder = _choose(type(value))
    return value if holder is None else holder(value, previous, depth)


def hold_all(values: Any, previous: Any, depth: int) -> list[Any]:
    """`hold` for each value, where `previous` is no shorter. This is the recorder's inner loop."""
    lookup = holders.get
    return [
        value if (holder := lookup(type(value), hold)) is None else holder(value, before, depth)
        for value, before in zip(values, previous, strict=False)
    ]


def thawed(held: Any) -> Any:
    return held.thaw() if issubclass(type(held), Held) else held


def note_of(held: Any) -> str | None:
    return held.note() if issubclass(type(held), Held) else None


def large_in(values: Iterable[Any]) -> list[Any]:
    return [each for held in values if issubclass(type(held), Held) for each in held.large()]


def held_items(held: Any) -> list[Any]:
    """A held value, or, for a container, all that it holds."""
    if type(held) is not _Items:
        return [held]
    return [each for item in held.items for each in held_items(item)]


def freed(label: str) -> Absent:
    return Absent(f"freed {label}; raise --budget, or budget=, to keep it")


def _choose(cls: type) -> Holder | None:
    if len(holders) > 5000:  # a program that keeps making classes
        holders.clear()
    found = next((_registered[base] for base in cls.__mro__ if base in _registered), _hold_object)
    holders[cls] = found
    return found


class _Items(Held):
    """A copy of a container."""

    __slots__ = ("cls", "items", "keys", "original")

    def __init__(self, value: Any, keys: list[Any] | None, items: list[Any]) -> None:
        self.cls = type(value)
        self.keys = keys
        self.items = items
        # A subclass, such as a model's output class, is better shown as itself while it lives.
        self.original = _weak(value) if self.cls not in _PLAIN else None

    def thaw(self) -> Any:
        cls, items = self.cls, [thawed(item) for item in self.items]
        if self.keys is not None:
            content = dict(zip(map(thawed, self.keys), items, strict=True))
            original = self.original and self.original()
            if original is not None and _same(list(dict.values(original)), items):
                return original
            return OrderedDict(content) if issubclass(cls, OrderedDict) else content
        if issubclass(cls, tuple):
            try:
                return tuple.__new__(cls, items)
            except TypeError:  # a struct sequence, such as the result of torch.max
                return cls(items)
        return next(base for base in (list, deque, set, frozenset) if issubclass(cls, base))(items)

    def note(self) -> str | None:
        inner = next(filter(None, map(note_of, self.items)), None)
        return inner and f"an item: {inner}"

    def large(self) -> list[Any]:
        return large_in(self.items)


_PLAIN = (list, tuple, dict, set, frozenset, deque, OrderedDict, defaultdict)
_NOTHING = [None] * SETTLED_ITEMS


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _copy(value: Any, base: Any, previous: Any, depth: int) -> _Items:
    # Through the base class: a subclass's own `__iter__` is the user's code.
    before = previous if type(previous) is _Items and previous.cls is type(value) else None
    old = before.items + _NOTHING[:COPIED_ITEMS] if before else _NOTHING
    keys = None
    if base is dict:
        pairs = list(value.items() if type(value) is OrderedDict else dict.items(value))
        old_keys = (before.keys or []) + _NOTHING[:COPIED_ITEMS] if before else _NOTHING
        keys = hold_all([key for key, _ in pairs], old_keys, depth + 1)
        items = hold_all([item for _, item in pairs], old, depth + 1)
    else:
        items = hold_all(list(base.__iter__(value)), old, depth + 1)
    if before and _same(items, before.items) and _same(keys or [], before.keys or []):
        return before
    return _Items(value, keys, items)


def _container_holder(base: Any) -> Holder:
    def holder(value: Any, previous: Any, depth: int) -> Any:
        length = base.__len__(value)
        if length <= COPIED_ITEMS and depth < _DEPTH:
            return _copy(value, base, previous, depth)
        if type(previous) is _Lent and previous.loan.value is value and previous.length == length:
            return previous
        return _Lent(_lend(value, base), length)

    return holder


class _Loan:
    """A container too large to copy each time. It is held for as long as the program holds it."""

    __slots__ = ("__weakref__", "base", "copy", "value")

    def __init__(self, value: Any, base: Any) -> None:
        self.value = value
        self.base = base
        self.copy: Any = None

    def settle(self) -> None:
        value, self.value = self.value, None
        if self.base.__len__(value) <= SETTLED_ITEMS:
            self.copy = _copy(value, self.base, None, _DEPTH - 1)


class _Lent(Held):
    __slots__ = ("length", "loan")

    def __init__(self, loan: _Loan, length: int) -> None:
        self.loan = loan
        self.length = length

    def thaw(self) -> Any:
        loan = self.loan
        whole = thawed(loan.copy) if loan.value is None else loan.value
        if whole is None:
            return Absent(f"freed {loan.base.__name__} of {self.length}")
        grew = loan.base is list and list.__len__(whole) > self.length
        return list.__getitem__(whole, slice(self.length)) if grew else whole

    def note(self) -> str | None:
        if self.loan.base in (tuple, frozenset):
            return None
        return f"too large to copy: it had {self.length} items then, and they are as they are now"


_loans: "weakref.WeakValueDictionary[int, _Loan]" = weakref.WeakValueDictionary()
_settle_at = 0


def _lend(value: Any, base: Any) -> _Loan:
    global _settle_at
    loan = _loans.get(id(value))
    if loan is None or loan.value is not value:
        if len(_loans) >= _settle_at:
            _settle_at = sys.maxsize  # settling may lend
            settle_loans()
            _settle_at = 2 * len(_loans) if len(_loans) > 64 else 0
        loan = _loans[id(value)] = _Loan(value, base)
    return loan


def settle_loans(everything: bool = False) -> None:
    """Let go of the containers that only a snapshot still holds."""
    for _ in range(_SETTLED_DEPTH):  # settling a container lends the containers in it
        settled = False
        for reference in _loans.valuerefs():
            loan = reference()
            # Two references: the loan's own, and the argument.
            if loan and loan.value is not None and (everything or sys.getrefcount(loan.value) <= 2):
                _loans.pop(id(loan.value), None)
                loan.settle()
                settled = True
        if not settled:
            return


class _Object(Held):
    """An object of any other class: itself while it lives, then a copy of its attributes."""

    __slots__ = ("attributes", "cls", "original")

    def __init__(self, value: Any, depth: int) -> None:
        self.cls = type(value)
        self.original = _weak(value)
        self.attributes = None
        found = attributes_of(value, COPIED_ITEMS + 1) if depth < _DEPTH - 1 else {}
        if 0 < len(found) <= COPIED_ITEMS:
            self.attributes = dict(
                zip(found, hold_all(found.values(), _NOTHING, _DEPTH - 1), strict=True)
            )

    def thaw(self) -> Any:
        if (original := self.original and self.original()) is not None:
            return original
        if self.attributes is None:
            return Absent(f"{brief(self.cls)[7:-1]}, not kept")
        attributes = {name: thawed(value) for name, value in self.attributes.items()}
        if not any("__del__" in vars(base) for base in self.cls.__mro__):
            try:
                copy: Any = object.__new__(self.cls)
                for name, value in attributes.items():
                    _restore(copy, name, value)
                return copy
            except (TypeError, AttributeError):
                pass  # it has a native base, which attributes alone do not rebuild
        return types.SimpleNamespace(**attributes)

    def note(self) -> str | None:
        gone = self.original is not None and self.original() is None
        return "a copy of its attributes when first seen" if gone and self.attributes else None

    def large(self) -> list[Any]:
        return large_in((self.attributes or {}).values())


def _weak(value: Any) -> "weakref.ref[Any] | None":
    return weakref.ref(value) if type(value).__weakrefoffset__ else None


def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    }


def _restore(copy: Any, name: str, value: Any) -> None:
    if member := _slots(type(copy)).get(name):
        member.__set__(copy, value)
    else:
        object.__getattribute__(copy, "__dict__")[name] = value


def attributes_of(value: Any, most: int) -> dict[str, Any]:
    """The first attributes of an object, read without properties or `__getattr__`."""
    found: dict[str, Any] = {}
    for base in type(value).__mro__:
        descriptor = vars(base).get("__dict__")
        if type(descriptor) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            found = dict(islice(dict.items(descriptor.__get__(value)), most))  # type: ignore[union-attr]
            break
    else:
        for name, member in _slots(type(value)).items():
            try:
                found[name] = member.__get__(value)
            except AttributeError:
                continue
    return found


def _hold_object(value: Any, previous: Any, depth: int) -> Any:
    if type(previous) is _Object and previous.original and previous.original() is value:
        return previous
    if not gc.is_tracked(value) and not type(value).__weakrefoffset__:
        return value  # it refers to nothing: a dtype, a device, a date
    return _Object(value, depth)


def hold_weakly(value: Any, previous: Any, depth: int) -> Any:
    """For long-lived objects, whose attributes are not worth copying."""
    if type(previous) is _Object and previous.original and previous.original() is value:
        return previous
    return _Object(value, _DEPTH)


def _hold_function(value: Any, previous: Any, depth: int) -> Any:
    plain = value.__closure__ is None and value.__defaults__ is None
    return value if plain else hold_weakly(value, previous, depth)


for _cls in (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, type, type(...)),
    *(types.ModuleType, enum.Enum, pathlib.PurePath, Absent),
):
    register_holder(_cls, None)
for _cls in (list, tuple, dict, set, frozenset, deque):
    register_holder(_cls, _container_holder(_cls))
register_holder(types.FunctionType, _hold_function)
