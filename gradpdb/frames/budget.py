"""Hold large objects strongly up to a total size, and weakly beyond it."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

#: Arrays of at most this many bytes are kept outside the budget.
SMALL = 4096


class Kept:
    """One large object. `get()` gives it while the budget or anyone else holds it."""

    __slots__ = ("__weakref__", "get", "strong")

    def __init__(self, value: Any) -> None:
        self.get: Callable[[], Any] = weakref.ref(value)
        self.strong: Any = None


class Budget:
    """The newest objects stay: they are those of the step that may be about to fail."""

    def __init__(self, limit: int = 0) -> None:
        self.limit = limit
        self._used = self._lent = 0
        self._tidy_at = 1024
        #: By the id of the object, oldest first, with its size.
        self._held: OrderedDict[int, tuple[weakref.ref[Kept], int]] = OrderedDict()

    def keep(self, value: Any, size: int) -> Kept:
        known = self._held.get(id(value))
        if known is not None:
            if (kept := known[0]()) is not None:
                return kept
            self._used -= self._held.pop(id(value), (None, 0))[1]
        kept = Kept(value)
        if size <= self.limit:
            kept.strong = value
            self._held[id(value)] = (weakref.ref(kept), size)
            self._used += size
            if self._used + self._lent > self.limit or len(self._held) > self._tidy_at:
                self._shrink()
        return kept

    def resize(self, limit: int) -> None:
        self.limit = limit
        self._shrink()

    def lend(self, size: int) -> None:
        """Leave this much room for what someone else is holding, until the next call."""
        self._lent = size
        if self._used + size > self.limit:
            self._shrink()

    def forget(self) -> None:
        """Stop counting. What is held stays so until its snapshots go."""
        self._held.clear()
        self._used = self._lent = 0

    def tidy(self) -> None:
        """Stop counting what has gone with its snapshots."""
        self._held = OrderedDict([pair for pair in list(self._held.items()) if pair[1][0]()])
        self._used = sum([size for _, size in list(self._held.values())])
        self._tidy_at = max(1024, 2 * len(self._held))

    def _shrink(self) -> None:
        if len(self._held) > self._tidy_at:  # under a huge budget, the dead would pile up
            self.tidy()
        with suppress(KeyError):  # another thread emptied it
            while self._used + self._lent > self.limit:
                reference, size = self._held.popitem(last=False)[1]
                self._used -= size
                if (kept := reference()) is not None:
                    kept.strong = None
