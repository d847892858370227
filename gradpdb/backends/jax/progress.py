"""Tell the user that a second run is under way, once it has taken long enough to wonder."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ...runtime.faults import say

FIRST_AFTER = 2.0
#: The wait before the next line. It doubles, up to the longest.
_SHORTEST_WAIT, _LONGEST_WAIT = 4.0, 30.0


class Status:
    """How far the second runs of one call have come."""

    def __init__(self) -> None:
        self.ops = 0
        #: While a loop runs compiled: its iterations so far, and their number if that is known.
        self.loop: tuple[int, int | None] | None = None

    def __str__(self) -> str:
        if (loop := self.loop) is not None:
            total = "" if loop[1] is None else f" of {loop[1]:,}"
            return f"at iteration {loop[0]:,}{total} of a loop"
        return f"{self.ops:,} ops so far" if self.ops else "tracing it"


#: Second runs take turns, so there is one.
status = Status()


@contextmanager
def announced(function: str) -> Iterator[None]:
    """A thread does the telling, since one compilation may take all of the time."""
    finished, began = threading.Event(), time.monotonic()

    def tell() -> None:
        if finished.wait(FIRST_AFTER):
            return
        say(f"gradpdb: a second run of {function} is under way, to trace a NaN or inf ({status})")
        wait = _SHORTEST_WAIT
        while not finished.wait(wait):
            say(f"gradpdb: the second run has taken {time.monotonic() - began:.0f} s ({status})")
            wait = min(2 * wait, _LONGEST_WAIT)

    status.ops, status.loop = 0, None
    teller = threading.Thread(target=tell, name="gradpdb progress", daemon=True)
    teller.start()
    try:
        yield
    finally:
        finished.set()
        teller.join()
