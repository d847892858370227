"""Get along with Python's garbage collector."""

import functools
import gc
import sys
from contextlib import ExitStack

from .. import frames
from .faults import contained
from .patching import patch

#: A threshold that a backward pass does not reach, and that no program would choose.
_PUT_OFF = 9_999_991


def release_frames_on_collect(undo: ExitStack) -> None:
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


def put_off_collections(undo: ExitStack) -> None:
    """For a stretch in which gradpdb makes many objects, all of which go at its end.

    Collections would find no garbage among them, and count them towards a full one.
    """
    before = gc.get_threshold()
    if not 0 < before[0] < _PUT_OFF:
        return
    gc.set_threshold(_PUT_OFF, *before[1:])

    def restore() -> None:
        if gc.get_threshold()[0] == _PUT_OFF:
            gc.set_threshold(before[0])

    undo.callback(restore)
