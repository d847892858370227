"""Say so when the program's handler for some other error swallows gradpdb's exception."""

import sys
import weakref

from .. import frames, source
from ..model import Failure, GradientError, blamed_frame
from .escapes import plain_values
from .faults import contained, say

_pending: "weakref.WeakKeyDictionary[BaseException, weakref.finalize[..., BaseException]]" = (
    weakref.WeakKeyDictionary()
)


def expect(error: GradientError, failure: Failure, noticed: set[object]) -> None:
    """Before it is raised. Unless `cancel` is called, the notice comes when the error is dropped.

    `noticed` holds the culprit lines that have had theirs.
    """
    with contained("looking for a handler"):
        if (handler := _broad_handler(type(error))) is None:
            return
        frame = blamed_frame(failure.culprit.stack) if failure.culprit else None
        place = f" The line to blame is {frame.where}." if frame else ""
        text = (
            f"gradpdb: {failure.diagnosis.summary}.{place} The handler around {handler} caught "
            "gradpdb's exception, so the program goes on. This is said once for each line."
        )
        _pending[error] = weakref.finalize(error, _notice, noticed, ("swallowed", place), text)


def cancel(error: BaseException) -> None:
    """Someone has asked for the diagnosis, so it is not lost."""
    if isinstance(error, GradientError) and (notice := _pending.pop(error, None)) is not None:
        notice.detach()


def flush() -> None:
    """Recording ends: give the notices of errors that the program is still holding."""
    for notice in list(_pending.values()):
        notice()


def _notice(noticed: set[object], key: object, text: str) -> None:
    if key not in noticed:
        noticed.add(key)
        say(text)


def _broad_handler(cls: type) -> str | None:
    """Where the first handler that will catch this class is, if it names a broader one."""
    for frame in reversed(frames.stack_of_frame(sys._getframe())):
        for paths in source.handlers_around(frame) if frame.owner != "framework" else ():
            named = [plain_values.resolve(frame, path) for path in paths]
            flat = [each for one in named for each in (one if type(one) is tuple else (one,))]
            matching = [each for each in flat if isinstance(each, type) and issubclass(cls, each)]
            if matching or not paths:
                is_meant = any(issubclass(each, GradientError) for each in matching)
                return None if is_meant else frame.where
    return None
