"""Keep gradpdb's own faults and limits away from the user's program."""

import contextlib
import os
import sys
import traceback
from types import TracebackType

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_INTERNAL = "_gradpdb_internal"
_said: set[str] = set()


class UnsupportedError(Exception):
    """This version of a framework lacks something that recording needs."""


def say(text: str) -> None:
    """Write gradpdb's own words to stderr, in one piece, whatever state stderr is in."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        sys.stderr.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        sys.stderr.flush()


def say_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        say(f"gradpdb: {text}")


def report_fault(doing: str, error: Exception) -> None:
    """Mention an internal error once and carry on. With GRADPDB_STRICT=1, raise it."""
    if os.environ.get("GRADPDB_STRICT") == "1":
        vars(error)[_INTERNAL] = True
        raise error
    if isinstance(error, RecursionError):
        return  # the program is at its limit; saying so would overflow too
    if doing not in _said:
        _said.add(doing)
        what = traceback.format_exception_only(error)[-1].strip()
        say(
            f"gradpdb: internal error while {doing} ({what}). Your program is not affected, "
            "but the diagnosis may be incomplete. GRADPDB_STRICT=1 shows the traceback."
        )


class contained:
    """Run a block of gradpdb's own work; an error in it ends the block and nothing else.

    It is a class, since a generator would cost each watched step several times as much.
    """

    __slots__ = ("_doing",)

    def __init__(self, doing: str) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        report_fault(self._doing, error)
        return True


def is_internal(error: BaseException) -> bool:
    return _INTERNAL in vars(error)


def is_own(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_filename.startswith(_PACKAGE)


def hide_own_frames(error: BaseException) -> None:
    """For a wrapper's `except` block, before a bare `raise`, which adds no frame of its own.

    An error of gradpdb's own making keeps its frames: they are what a bug report needs.
    """
    entry = error.__traceback__
    while entry is not None and is_own(entry) and not is_internal(error):
        entry = entry.tb_next
    BaseException.with_traceback(error, entry)  # a frozen class refuses plain assignment


class _OwnFramesHidden:
    """`hide_own_frames` as a `with` block, for wrappers that are not on a hot path."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            hide_own_frames(error)


own_frames_hidden = _OwnFramesHidden()
