"""Know a running frame again without holding it.

A frame that is held keeps its variables after its function has returned, and with them a whole
graph. Frames allow no weak references, so each is given a mark instead: as its trace function,
which Python ignores while nothing traces.
"""

import gc
import sys
from collections.abc import Iterator
from types import FrameType


class Mark:
    """Stands for one frame."""

    __slots__ = ()

    def __call__(self, *event: object) -> None:
        """For when tracing is switched on later."""


#: A frame that someone traces has no room for a mark, and so stands for itself.
Identity = Mark | FrameType
#: What `f_trace` is in a frame that nobody traces.
UNTRACED = (Mark, type(None))


def identify(frame: FrameType) -> Identity:
    if frame.f_trace is None and sys.gettrace() is None:
        frame.f_trace = Mark()  # type: ignore[assignment]
    mark = frame.f_trace
    return mark if type(mark) is Mark else frame


def _running() -> Iterator[FrameType]:
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            yield frame
            frame = frame.f_back


def running_frame(identity: Identity | None) -> FrameType | None:
    if not isinstance(identity, Mark):
        return identity
    return next((frame for frame in _running() if frame.f_trace is identity), None)


def any_frame(identity: Identity | None) -> FrameType | None:
    """Also one that has ended and is still held, as by a traceback. This takes a search."""
    if (frame := running_frame(identity)) is not None or identity is None:
        return frame
    return next((each for each in gc.get_referrers(identity) if type(each) is FrameType), None)


def remove_all() -> None:
    for frame in _running():
        if type(frame.f_trace) is Mark:
            frame.f_trace = None
