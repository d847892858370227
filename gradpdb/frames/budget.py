"""Hold large objects strongly up to a total size, and weakly beyond it."""

import weakref
from collections import deque
from contextlib import suppress
from typing import Any

#: Arrays of at most this many bytes are kept outside the budget.
SMALL = 4096


class Kept:
    """One large object. `get()` gives it while the budget or anyone else holds it."""

    __slots__ = ("__weakref__", "strong", "weak")

    def __init__(self, value: Any) -> None:
        self.weak = weakref.ref(value)
        self.strong: Any = None

    def get(self) -> Any:
        return self.weak()


class Budget:
    """The newest objects stay: they are those of the step that may be about to fail."""

    def __init__(self, limit: int = 0) -> None:
        self.limit = limit
        self._used = 0
        self._queue: deque[tuple[weakref.ref[Kept], int]] = deque()
        self._known: weakref.WeakValueDictionary[int, Kept] = weakref.WeakValueDictionary()

    def keep(self, value: Any, size: int) -> Kept:
        kept = self._known.get(id(value))
        if kept is not None and kept.weak() is value:
            return kept
        kept = self._known[id(value)] = Kept(value)
        if size <= self.limit:
            kept.strong = value
            self._queue.append((weakref.ref(kept), size))
            self._used += size
            self._shrink()
        return kept

    def resize(self, limit: int) -> None:
        self.limit = limit
        self._shrink()

    def forget(self) -> None:
        """Stop counting. What is held stays so until its snapshots go."""
        self._queue.clear()
        self._known.clear()
        self._used = 0

    def _shrink(self) -> None:
        queue = self._queue
        with suppress(IndexError):  # another thread emptied the queue
            while queue and (self._used > self.limit or queue[0][0]() is None):
                reference, size = queue.popleft()
                self._used -= size
                if (kept := reference()) is not None:
                    kept.strong = None
