"""Carry a change made at the prompt from a snapshot's copy of a container to the real one.

A snapshot copies small dicts and lists, and objects that cannot be held weakly.
"""

from collections.abc import Iterator
from typing import Any

from ....frames.objects import attributes_of, restore
from ....model import Absent, is_array
from ..replay.object_state import restore_dict
from ..replay.reach import Reach

_MOST_ITEMS, _DEEPEST = 64, 3


class ShownCopy:
    """A container that the prompt shows, and the items that it had when this was made."""

    def __init__(self, shown: Any) -> None:
        self._shown, self._old = shown, _items_of(shown)

    def has_changed(self) -> bool:
        """Other than by one array in place of another, which needs no search for the real one."""
        now, old = _items_of(self._shown), self._old
        return now.keys() != old.keys() or not all(
            now[key] is old[key] or _are_arrays(now[key], old[key]) for key in now
        )

    def carry_over(self, reach: Reach) -> bool:
        """False unless exactly one container within reach is what this is a copy of."""
        if id(self._shown) in reach.seen:  # it is no copy
            return True
        candidates: list[Any] = reach.of(type(self._shown))
        found = [each for each in candidates if _match(self._old, _items_of(each), _DEEPEST)]
        if len(found) != 1:
            return False
        (real,) = found
        own = {id(self._old[key]): each for key, each in _items_of(real).items()}
        items = {key: own.get(id(each), each) for key, each in _items_of(self._shown).items()}
        if isinstance(real, dict):
            restore_dict(real, items)
        elif isinstance(real, list):
            real[:] = items.values()
        else:
            for name, value in items.items():
                restore(real, name, value)
        return True


def copies_in(value: object, depth: int = _DEEPEST) -> Iterator[ShownCopy]:
    if depth and (items := _items_of(value)):
        if not isinstance(value, tuple):
            yield ShownCopy(value)
        for member in items.values():
            yield from copies_in(member, depth - 1)


def _items_of(value: Any) -> dict[Any, Any]:
    """Empty for what a snapshot does not copy."""
    cls = type(value)
    if issubclass(cls, dict | list | tuple):
        if len(value) > _MOST_ITEMS:
            return {}
        return dict(dict.items(value) if issubclass(cls, dict) else enumerate(value))
    return {} if cls.__weakrefoffset__ or cls is Absent else attributes_of(value, _MOST_ITEMS)


def _match(shown: dict[Any, Any], real: dict[Any, Any], depth: int) -> bool:
    return shown.keys() == real.keys() and all(
        _stands_for(shown[key], real[key], depth) for key in shown
    )


def _stands_for(shown: object, real: object, depth: int) -> bool:
    if shown is real or type(shown) is Absent or _are_arrays(shown, real):
        return True
    if type(shown) is not type(real):
        return False
    items = _items_of(shown)
    is_copied = bool(items) or isinstance(shown, dict | list | tuple | set)
    return is_copied and (not depth or _match(items, _items_of(real), depth - 1))


def _are_arrays(one: object, other: object) -> bool:
    return is_array(one) and is_array(other)
