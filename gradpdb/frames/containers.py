"""Hold lists, tuples, dicts and sets: small ones are copied, large ones borrowed."""

import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from itertools import repeat
from operator import is_
from typing import Any

from ..model import Absent
from .held import (
    COPIED_ITEMS,
    DEPTH,
    Held,
    Holder,
    are_atoms,
    hold,
    hold_all,
    is_attached,
    large_in,
    note_of,
    register_holder,
    thawed,
    weak,
)
from .objects import attributes_of, has_finalizer, restore

#: A borrowed container is copied when the program lets go of it, if it has no more than this.
_SETTLED_ITEMS = 1024
#: The most items that are copied, by depth. Deeper than `DEPTH` lies only what is being settled.
_COPIED_AT = (COPIED_ITEMS, 8, 4, 0, 8)
#: The ids of the large containers that are being searched for a graph, one inside the other.
#: One may contain itself, and a chain of them may have no end in sight.
_searched: set[int] = set()


class _Items(Held):
    """A copy of a container."""

    __slots__ = ("attributes", "cls", "items", "keys", "original", "setting")

    def __init__(self, value: Any, keys: list[Any] | None, items: list[Any]) -> None:
        self.cls = cls = type(value)
        self.keys = keys
        self.items = items
        self.original = None
        self.attributes: dict[str, Any] = {}
        #: A deque's `maxlen`, or a defaultdict's factory.
        self.setting = None
        if cls in _PLAIN:
            return
        # A subclass, such as a model's output class, is better shown as itself while it lives.
        self.original = weak(value)
        found = attributes_of(value, COPIED_ITEMS)
        self.attributes = dict(
            zip(found, hold_all(found.values(), _NOTHING, DEPTH - 1), strict=False)
        )
        if issubclass(cls, deque):
            self.setting = deque.maxlen.__get__(value)  # type: ignore[attr-defined]
        elif issubclass(cls, defaultdict):
            self.setting = hold(defaultdict.default_factory.__get__(value))  # type: ignore[misc, union-attr]

    def thaw(self) -> Any:
        items = [thawed(item) for item in self.items]
        original = self.original() if self.original else None
        if self.keys and original is not None and _same(list(dict.values(original)), items):
            return original
        base: Any = next(each for each in _BASES if issubclass(self.cls, each))
        content = (
            items if self.keys is None else list(zip(map(thawed, self.keys), items, strict=True))
        )
        if has_finalizer(self.cls):
            return (dict if base is defaultdict else base)(content)
        try:
            copy = self._rebuilt(base, content)
        except TypeError:  # a native subclass: a struct sequence, such as the result of torch.max
            return self.cls(content) if base is tuple else base(content)
        for name, value in self.attributes.items():
            restore(copy, name, thawed(value))
        return copy

    def _rebuilt(self, base: Any, content: list[Any]) -> Any:
        """Through the base class: a subclass's own methods are the user's code."""
        if base in (tuple, frozenset):
            return base.__new__(self.cls, content)
        copy = base.__new__(self.cls)
        if self.keys is None:
            base.__init__(copy, content, *[self.setting] * (base is deque))
            return copy
        for key, item in content:
            base.__setitem__(copy, key, item)
        if base is defaultdict and callable(factory := thawed(self.setting)):
            defaultdict.default_factory.__set__(copy, factory)  # type: ignore[misc, union-attr]
        return copy

    def note(self) -> str | None:
        inner = next(filter(None, map(note_of, self.items)), None)
        return inner and f"an item: {inner}"

    def large(self) -> list[Any]:
        return large_in(self.items)

    @property
    def attached(self) -> bool:  # type: ignore[override]
        return any(map(is_attached, self.items))


_PLAIN = (list, tuple, dict, set, frozenset)
_BASES = (OrderedDict, defaultdict, deque, *_PLAIN)
_NOTHING = [None] * _SETTLED_ITEMS


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _copy(value: Any, base: Any, previous: Any, depth: int) -> _Items:
    # Through the base class: a subclass's own `__iter__` is the user's code.
    before = previous if type(previous) is _Items and previous.cls is type(value) else None
    old = before.items + _NOTHING[:COPIED_ITEMS] if before else repeat(None)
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
        if type(value) is tuple and (previous is value or (length < 8 and are_atoms(value))):
            return value  # a shape, say: it cannot change, and refers to nothing
        if not length and type(previous) is _Items and previous.cls is base and not previous.items:
            return previous
        if depth < len(_COPIED_AT) and length <= _COPIED_AT[depth]:
            return _copy(value, base, previous, depth)
        if depth > DEPTH:
            return Absent.of_freed(f"{base.__name__} of {length}")
        if type(previous) is _Lent and previous.loan.value is value and previous.length == length:
            return previous
        if length and id(value) not in _searched and len(_searched) < DEPTH:
            _searched.add(id(value))
            try:
                if _has_graph(value, base):
                    return _copy_once(value, base, length)
            finally:
                _searched.discard(id(value))
        return _Lent(_lend(value, base), length)

    return holder


class _Copied(Held):
    """A large container that holds part of a graph, which lending it would keep alive."""

    __slots__ = ("__weakref__", "copy", "length")

    def __init__(self, copy: _Items, length: int) -> None:
        #: That of a list is shared with later snapshots, which add to it as the list grows.
        self.copy = copy
        self.length = length

    def thaw(self) -> Any:
        whole = self.copy.thaw()
        if issubclass(type(whole), list):
            list.__delitem__(whole, slice(self.length, None))
        return whole

    def note(self) -> str | None:
        return "too large to copy each time: each item is as it was when first seen"

    def large(self) -> list[Any]:
        return self.copy.large()


_copies: "weakref.WeakValueDictionary[int, _Copied]" = weakref.WeakValueDictionary()


def _ends(value: Any, base: Any) -> list[Any]:
    """The first item and the last, as far as it has an order."""
    if base is dict:
        return [next(iter(dict.values(value))), next(reversed(dict.values(value)))]
    if base in (set, frozenset):
        return [next(base.__iter__(value))]
    return [base.__getitem__(value, 0), base.__getitem__(value, -1)]


def _has_graph(value: Any, base: Any) -> bool:
    ends = _ends(value, base)
    return not are_atoms(ends) and any(is_attached(hold(end, None, DEPTH - 1)) for end in ends)


def _copy_once(value: Any, base: Any, length: int) -> Any:
    known = _copies.get(id(value))
    items = known.copy.items if known is not None and known.copy.cls is type(value) else []
    first, *_, last = _ends(value, base) * 2
    is_known = bool(items) and hold(first, items[0], DEPTH - 1) is items[0]
    is_as_long = known is not None and len(items) == length == known.length
    if is_known and is_as_long and hold(last, items[-1], DEPTH - 1) is items[-1]:
        return known
    if known is not None and is_known and base is list and len(items) < length:
        items += hold_all(list.__getitem__(value, slice(len(items), None)), repeat(None), DEPTH - 1)
        copy = known.copy
    elif base is list or length <= _SETTLED_ITEMS:
        copy = _copy(value, base, None, DEPTH - 2)
    else:
        return Absent.of_freed(f"{base.__name__} of {length}")
    copied = _copies[id(value)] = _Copied(copy, length)
    return copied


class _Loan:
    """A container too large to copy each time. It is held for as long as the program holds it."""

    __slots__ = ("__weakref__", "base", "copy", "value")

    def __init__(self, value: Any, base: Any) -> None:
        self.value = value
        self.base = base
        self.copy: Any = None

    def settle(self) -> None:
        value, self.value = self.value, None
        if self.base.__len__(value) <= _SETTLED_ITEMS:
            self.copy = _copy(value, self.base, None, DEPTH)


class _Lent(Held):
    """A container that is too large to copy: the program's own, until the program drops it."""

    __slots__ = ("length", "loan")

    def __init__(self, loan: _Loan, length: int) -> None:
        self.loan = loan
        self.length = length

    def thaw(self) -> Any:
        loan = self.loan
        whole = thawed(loan.copy) if loan.value is None else loan.value
        if whole is None:
            return Absent.of_freed(f"{loan.base.__name__} of {self.length}")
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
            settle_loans()
            _settle_at = 2 * len(_loans) if len(_loans) > 64 else 0
        loan = _loans[id(value)] = _Loan(value, base)
    return loan


def settle_loans(everything: bool = False) -> None:
    """Let go of the containers that only a snapshot still holds."""
    for reference in _loans.valuerefs():
        loan = reference()
        # Two references: the loan's own, and the argument.
        if loan and loan.value is not None and (everything or sys.getrefcount(loan.value) <= 2):
            _loans.pop(id(loan.value), None)
            loan.settle()


def held_items(held: Any) -> list[Any]:
    """A held value, or, for a container, all that it holds."""
    if type(held) is not _Items:
        return [held]
    return [each for item in held.items for each in held_items(item)]


for _cls in (list, tuple, dict, set, frozenset, deque):
    register_holder(_cls, _container_holder(_cls))
