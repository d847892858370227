"""Hold strings and bytes. Long ones count against the budget."""

import weakref
from collections.abc import Callable
from typing import Any

from .budget import SMALL
from .held import Held, Now, budget, freed, register_holder

#: How much of a text's start tells it from another that has come to have the same id.
_START = 64


class _Box:
    """Holds a text for the budget, which needs something that allows weak references."""

    __slots__ = ("__weakref__", "text")

    def __init__(self, text: Any) -> None:
        self.text = text


class _Text(Held):
    """A long string, `bytes` or `bytearray`."""

    __slots__ = ("__weakref__", "cls", "identity", "kept", "length", "start")

    def __init__(self, text: Any, base: Any) -> None:
        self.cls, self.identity, self.length = base, id(text), base.__len__(text)
        self.start = base.__getitem__(text, slice(_START))
        self.kept = budget.keep(_Box(text), base.__sizeof__(text))

    def is_of(self, text: Any) -> bool:
        if id(text) != self.identity or not issubclass(type(text), self.cls):
            return False
        start = self.cls.__getitem__(text, slice(_START))
        return bool(self.cls.__len__(text) == self.length and start == self.start)

    def thaw(self) -> Any:
        box = self.kept.get()
        return freed(f"{self.cls.__name__} of {self.length}") if box is None else box.text

    def note(self) -> str | None:
        return "as it is now" if self.cls is bytearray else None

    def large(self) -> list[Any]:
        return [self.kept.get()]

    def found_among(self, at_hand: Callable[[], dict[int, Any]]) -> Held:
        if self.kept.get() is None and self.is_of(text := at_hand().get(self.identity)):
            return Now(text, "not kept: this is the program's own, as it is now")
        return self


#: So that a text which is passed from call to call is counted once.
_known: "weakref.WeakValueDictionary[int, _Text]" = weakref.WeakValueDictionary()


def _register(base: Any) -> None:
    def hold_text(text: Any, previous: Any, depth: int) -> Any:
        if text is previous or base.__len__(text) <= SMALL:
            return text
        held = _known.get(id(text))
        if held is None or not held.is_of(text):
            held = _known[id(text)] = _Text(text, base)
        return held

    register_holder(base, hold_text)


for _base in (str, bytes, bytearray):
    _register(_base)
