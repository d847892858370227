"""Get along with Python's garbage collector."""

import functools
import gc
import sys
import threading
from contextlib import ExitStack

from .. import frames
from .faults import contained
from .patching import patch

#: More objects than a backward pass makes.
_PUT_OFF = 10_000_000
#: While a graph grows, the collector runs at least once for this many new objects.
_MOST_EXTRA = 100_000
#: If a collection that came late found garbage, none is late for this many backward passes.
_WARY_PASSES = 64
_get_threshold = gc.get_threshold


class Pace:
    """Keeps gradpdb's own objects from setting the collector off.

    A node costs about ten objects, all of which go with the graph. Python would collect for each
    few dozen nodes, find nothing, and in time go through the whole heap: a quarter of the cost of
    recording. So while a graph grows, the young generation's threshold moves up with its count.

    A program that makes cyclic garbage may depend on its being collected soon. So this is done only
    after a collection that found none, and only until the count drifts up from step to step.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_on = False
        #: The program's own threshold, and what has been added to it.
        self._own = self._extra = 0
        self._may_wait = self._is_late = False
        self._passes_put_off = self._wary_until = self._nodes = self._found = 0
        self._older: tuple[int, ...] = ()
        #: The least count at the end of a pass since the last collection.
        self._least = _PUT_OFF

    def install(self, undo: ExitStack) -> None:
        @functools.wraps(_get_threshold)
        def get_threshold() -> tuple[int, int, int]:
            young, middle, old = _get_threshold()
            return self._own if young == self._own + self._extra else young, middle, old

        self._is_on, self._may_wait, self._is_late, self._wary_until = True, False, False, 0
        self._older, self._found = gc.get_count()[1:], _garbage_found()
        patch(undo, gc, "get_threshold", get_threshold)
        undo.callback(self._stop)

    def look(self, nodes: int) -> None:
        """Call it every few ops, with the number of nodes made so far."""
        count = self._count()
        is_growing, self._nodes = nodes != self._nodes, nodes
        if not self._passes_put_off:
            most = _MOST_EXTRA if is_growing else self._extra
            self._add(min(count, most) if self._may_wait else 0)

    def end_of_step(self) -> None:
        """gradpdb has as many objects at each of these, so any growth is the program's."""
        count = self._count()
        self._least = min(self._least, count)
        if count > self._least + self._own:
            self.resume_usual()

    def resume_usual(self) -> None:
        """Let the next collection come at its usual time."""
        self._may_wait = False
        self._add(0)

    def put_off(self) -> None:
        self._passes_put_off += 1
        self._add(_PUT_OFF)

    def end_putting_off(self) -> None:
        self._passes_put_off = max(self._passes_put_off - 1, 0)
        self.look(-1)

    def _count(self) -> int:
        """That of the young generation. If a collection has run, learn from it."""
        counts = gc.get_count()
        if counts[1:] != self._older:
            found = _garbage_found()
            if found != self._found and self._is_late:
                self._wary_until = frames.store.passes + _WARY_PASSES
            self._may_wait = found == self._found and frames.store.passes >= self._wary_until
            self._older, self._found, self._least = counts[1:], found, _PUT_OFF
            self._is_late = self._may_wait
        return counts[0]

    def _add(self, extra: int) -> None:
        if (extra or self._extra) and self._lock.acquire(blocking=False):
            try:
                self._set(extra if self._is_on else 0)
            finally:
                self._lock.release()

    def _set(self, extra: int) -> None:
        if (young := _get_threshold()[0]) != self._own + self._extra:
            self._own = young  # the program has set it
        self._extra = extra if 0 < self._own < _PUT_OFF else 0  # 0 switches the collector off
        gc.set_threshold(self._own + self._extra)

    def _stop(self) -> None:
        self._is_on = False
        self._set(0)


pace = Pace()


class PutOff:
    """A block with no collections between `begin` and `end`, or the end of the block.

    It is for a backward pass in which no code of the program's runs, so that none makes garbage.
    """

    _has_begun = False

    def __enter__(self) -> "PutOff":
        return self

    def begin(self) -> None:
        self._has_begun = True
        pace.put_off()

    def end(self, *details: object) -> None:
        if self._has_begun:
            self._has_begun = False
            pace.end_putting_off()

    __exit__ = end


def _garbage_found() -> int:
    return sum(generation["collected"] for generation in gc.get_stats())


def install(undo: ExitStack) -> None:
    pace.install(undo)
    _release_frames_on_collect(undo)


def _release_frames_on_collect(undo: ExitStack) -> None:
    """Let go of what is kept of returned calls, before each collection that the program asks for.

    This wraps the function and adds nothing to `gc.callbacks`: Python discards whatever such a
    callback raises, so a Ctrl-C or a timeout that arrived in one would be lost.
    """
    collect = gc.collect

    @functools.wraps(collect)
    def release_and_collect(generation: int = 2) -> int:
        with contained("releasing frames"):
            frames.store.release(sys._getframe().f_back)
        return collect(generation)

    patch(undo, gc, "collect", release_and_collect)
