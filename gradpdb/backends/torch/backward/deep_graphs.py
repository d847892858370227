"""Let a very deep graph be freed without overflowing the C stack.

Torch frees a chain of nodes in a loop, unless Python has looked at them: then it recurses, and
crashes at some tens of thousands. So every so often along each path, a node also holds its
neighbour through a `_Stop`, which puts off freeing the rest until the stack has unwound.
"""

from typing import Any

from ....runtime.collector import pace
from ..compat import autodiff

_SAFE_NODES = 4096
#: No path has more nodes than this between two stops.
_BAND = 1024
_KEY = "gradpdb_stop"

#: Not part of the `Recording`: a graph may be freed long after recording has stopped.
_put_off: list[Any] = []


class _Stop:
    """Holds the next nodes along some paths, and hands them to `_put_off` when it is freed."""

    def __init__(self, nodes: list[Any]) -> None:
        self.nodes = nodes

    def __del__(self) -> None:
        if _put_off is not None:  # None at interpreter exit
            _put_off.append(self.nodes)
            _Later()
            pace.resume_usual()


class _Later:
    """Refers only to itself, so the next collection frees it and calls `finish`."""

    def __init__(self) -> None:
        self.cycle: _Later | None = self

    def __del__(self) -> None:
        self.cycle = None  # or it would count as garbage that the program made
        finish()


def finish() -> None:
    while _put_off:
        try:
            _put_off.pop()
        except IndexError:  # another thread was quicker
            return


def protect(nodes: list[Any]) -> None:
    """Call this with nodes that Python has looked at."""
    finish()
    for node in nodes if len(nodes) > _SAFE_NODES else ():
        band = autodiff.sequence_number(node) // _BAND
        beyond = [
            earlier
            for earlier, _ in node.next_functions
            if earlier is not None
            and type(earlier) is not autodiff.AccumulateGrad
            and autodiff.sequence_number(earlier) // _BAND != band
        ]
        if beyond and _KEY not in node.metadata:
            node.metadata[_KEY] = _Stop(beyond)
