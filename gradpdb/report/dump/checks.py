"""Take typed fields out of JSON that anybody may have written."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

from .container import Damaged

_T = TypeVar("_T")
#: A terminal would obey these, and a lone surrogate cannot be printed at all.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_MOST_LINES = 2_000_000


def typed(value: Any, cls: type[_T], what: str) -> _T:
    if type(value) is not cls:
        raise Damaged(f"{what} should be {cls.__name__}, not {type(value).__name__}")
    return value


def printable(value: Any, what: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], typed(value, str, what))


def count(value: Any, what: str, most: int = _MOST_LINES) -> int:
    if not 0 <= typed(value, int, what) <= most:
        raise Damaged(f"{what} is out of range")
    return int(value)


def pick(table: Sequence[_T], number: Any, what: str) -> _T:
    return table[count(number, what, len(table) - 1)]


class Record:
    """A JSON object. Keys that this version does not know are ignored."""

    def __init__(self, value: Any, what: str) -> None:
        self.content = typed(value, dict, what)
        self._what = what

    def label(self, key: str) -> str:
        return f"{key!r} of {self._what}"

    def has(self, key: str) -> bool:
        return self.content.get(key) is not None

    def get(self, key: str, cls: type[_T]) -> _T:
        if key not in self.content:
            raise Damaged(f"{self._what} has no {key!r}")
        return typed(self.content[key], cls, self.label(key))

    def text(self, key: str) -> str:
        return printable(self.get(key, str), self.label(key))

    def maybe_text(self, key: str) -> str | None:
        return self.text(key) if self.has(key) else None

    def texts(self, key: str) -> dict[str, str]:
        label = self.label(key)
        return {printable(k, label): printable(v, label) for k, v in self.get(key, dict).items()}

    def count(self, key: str) -> int:
        return count(self.get(key, int), self.label(key))

    def maybe_count(self, key: str) -> int | None:
        return self.count(key) if self.has(key) else None

    def records(self, key: str, what: str) -> list["Record"]:
        return [Record(each, what) for each in self.get(key, list)]

    def pick(self, key: str, table: Sequence[_T]) -> _T:
        return pick(table, self.get(key, int), self.label(key))

    def maybe_pick(self, key: str, table: Sequence[_T]) -> _T | None:
        return self.pick(key, table) if self.has(key) else None

    def picks(self, key: str, table: Sequence[_T]) -> list[_T]:
        return [pick(table, number, self.label(key)) for number in self.get(key, list)]
