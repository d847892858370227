"""Keep gradpdb's own faults and limits away from the user's program."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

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


@contextlib.contextmanager
def contained(doing: str) -> Iterator[None]:
    """Run a block of gradpdb's own work; an error in it ends the block and nothing else."""
    try:
        yield
    except Exception as error:
        report_fault(doing, error)
