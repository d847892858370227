"""The command line: run a program as `python` would, under recording, or reopen a dump."""

import sys

from ..runtime.faults import say
from .arguments import UsageError, parse
from .run import reopen, run


def main() -> int:
    """Returns the exit status. It takes the process over, as running a script does."""
    if not sys.flags.safe_path:
        del sys.path[0]  # the launcher's folder; the program's own takes its place
    try:
        arguments = parse(sys.argv[1:])
        return reopen(arguments) if arguments.open else run(arguments)
    except UsageError as error:
        say(f"gradpdb: {error}")
        return 2
