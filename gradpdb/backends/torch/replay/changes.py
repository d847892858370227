"""One thing that a call has changed, which can be undone and done again."""

import math
import operator
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np
from torch import Tensor

from .holders import UNBOUND

#: "values": the contents of a tensor or an array. "binding": any other new value of a variable.
#: "counter": a finite number. "log": a collection that gained no tensor with a dimension.
#: "queue": one that did. "exchange": one that also lost items, and not by having a `maxlen`.
#: "source": one that only lost items, a file's position, or a variable that has a new iterator.
Sort = Literal["values", "binding", "counter", "log", "queue", "exchange", "source"]
_KEPT_AT_AN_END = 64


@dataclass(eq=False)
class Change:
    """`old` and `new` are what `put` takes."""

    sort: Sort
    #: The container or the tensor that changed, or the holder of the variable.
    owner: Any
    old: Any
    new: Any
    put: Callable[[Any], None]
    #: Whether nothing has changed it again since.
    is_as_left: Callable[[], bool] = lambda: True
    #: For a variable: its name.
    name: Any = None

    def undo(self) -> None:
        self.put(self.old)

    def redo(self) -> None:
        self.put(self.new)


def is_counter(old: object, new: object) -> bool:
    is_finite = type(new) is int or (type(new) is float and math.isfinite(new))
    return is_finite and (old is UNBOUND or type(old) in (int, float))


def sort_of_items(collection: Collection[object], old: list[Any], new: list[Any]) -> Sort:
    before, after = set(map(id, old)), set(map(id, new))
    gained = [each for each in new if id(each) not in before]
    if len(new) < len(old) and not gained:
        return "source"
    if not holds_arrays(gained, dimensions=1):
        return "log"
    is_bounded = getattr(collection, "maxlen", None) is not None
    return "queue" if is_bounded or before <= after else "exchange"


def holds_arrays(value: object, dimensions: int = 0, depth: int = 3) -> bool:
    """Whether it is a tensor or an array of so many dimensions or more, or has one inside."""
    cls = type(value)
    if issubclass(cls, Tensor | np.ndarray):
        return value.ndim >= dimensions  # type: ignore[attr-defined]
    members: Any = value if cls in (list, deque) or issubclass(cls, tuple) else ()
    if issubclass(cls, dict):
        members = dict.values(value)  # type: ignore[arg-type]
    elif hasattr(cls, "__dataclass_fields__"):
        members = getattr(value, "__dict__", {}).values()
    first = islice(members, _KEPT_AT_AN_END if depth else 0)
    return any(holds_arrays(each, dimensions, depth - 1) for each in first)


def parts_of_batch(batch: Any) -> list[object]:
    """A batch, and those of its members that hold arrays."""
    members: Any = dict.values(batch) if issubclass(type(batch), dict) else ()
    members = batch if issubclass(type(batch), tuple | list) else members
    return [
        each
        for each in (batch, *islice(members, _KEPT_AT_AN_END))
        if holds_arrays(each, dimensions=1)
    ]


def are_same(now: Collection[object], then: Collection[object]) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


class Ends:
    """Of a list or a deque too long to copy at every step: enough to undo appends and pops."""

    __slots__ = ("head", "length", "tail")

    def __init__(self, items: Any) -> None:
        self.length = len(items)
        self.head = list(islice(items, _KEPT_AT_AN_END))
        self.tail = list(islice(reversed(items), _KEPT_AT_AN_END))[::-1]

    def is_current(self, items: Any) -> bool:
        now = Ends(items)
        ends = are_same(now.head, self.head) and are_same(now.tail, self.tail)
        return ends and now.length == self.length

    def whole(self, now: list[Any]) -> list[Any] | None:
        """All the items as they were. None if more has happened than that."""
        for dropped in range(_KEPT_AT_AN_END):
            items = (self.head[:dropped] + now)[: self.length]
            missing = self.length - len(items)
            if missing < _KEPT_AT_AN_END:
                items += self.tail[len(self.tail) - missing :]
                if self.is_current(items):
                    return items
        return None
