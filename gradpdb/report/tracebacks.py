"""Find the failure behind an exception, and show its traceback without gradpdb's additions."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, TracebackType

from ..frames import entries_of, owner_of
from ..model import Failure, GradientError
from ..runtime import session
from ..runtime.faults import contained, is_internal, is_own
from ..runtime.splice import unspliced

_set_traceback = BaseException.with_traceback  # works on frozen exception classes too


def failure_behind(error: BaseException) -> Failure | None:
    """The failure that an exception is, or that the program turned into it."""
    with contained("explaining an exception"):
        return session.failure_of(error)
    return None


def is_quit(error: BaseException) -> bool:
    """Whether the user left a debugger, even if the program then wrapped that exception."""
    quit_type = getattr(sys.modules.get("bdb"), "BdbQuit", ())
    with contained("explaining an exception"):
        return any(isinstance(each, quit_type) for each in session.chain(error))
    return False


def drop_launcher(error: BaseException, launcher: CodeType) -> None:
    """Make the traceback start below the frame of this code."""
    for entry in entries_of(error.__traceback__):
        if entry.tb_frame.f_code is launcher:
            _set_traceback(error, entry.tb_next)
            return


def has_program_frames(error: BaseException) -> bool:
    """False when nothing ran, as after a syntax error."""
    files = map(_file_of, entries_of(error.__traceback__))
    return any(not file.startswith("<frozen ") for file in files)


@contextmanager
def as_raised(error: BaseException, keep_notes: bool = False) -> Iterator[None]:
    """Inside, the chain has no forward frames, no frames of gradpdb, and no note of ours."""
    with ExitStack() as undo:
        with contained("tidying a traceback"):
            for each in session.chain(error):
                undo.callback(_set_traceback, each, each.__traceback__)
                _set_traceback(each, _own_traceback(each))
                if not keep_notes:
                    undo.enter_context(without_note(each))
        yield


def strip(error: BaseException) -> None:
    """For good: the diagnosis has been shown, and another process will print the traceback."""
    _set_traceback(error, _own_traceback(error))
    if isinstance(notes := vars(error).get("__notes__"), list):
        notes[:] = [note for note in notes if not _is_ours(note)]


@contextmanager
def without_note(error: BaseException) -> Iterator[None]:
    """For when the diagnosis is shown beside the traceback, so that it is not said twice."""
    notes = vars(error).get("__notes__")
    if not isinstance(notes, list):
        yield
        return
    vars(error)["__notes__"] = [note for note in notes if not _is_ours(note)]
    try:
        yield
    finally:
        vars(error)["__notes__"] = notes


def _is_ours(note: object) -> bool:
    return isinstance(note, str) and note.startswith("gradpdb:")


def _file_of(entry: TracebackType) -> str:
    return entry.tb_frame.f_code.co_filename


def _own_traceback(error: BaseException) -> TracebackType | None:
    entries = entries_of(unspliced(error.__traceback__))
    if not is_internal(error):
        entries = [entry for entry in entries if not is_own(entry)]
    if isinstance(error, GradientError):  # the framework did not raise it: end at the call
        while len(entries) > 1 and owner_of(_file_of(entries[-1])) == "framework":
            entries.pop()
    traceback = None
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
