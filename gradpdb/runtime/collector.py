"""Give memory back when the program asks for it with `gc.collect()`."""

import functools
import gc
import sys
from contextlib import ExitStack

from .. import frames
from .faults import contained
from .patching import patch


def release_frames_on_collect(undo: ExitStack) -> None:
    """Let go of the frames that have returned, before each collection that the program asks for.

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
