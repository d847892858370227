"""`--watch`: let the PyTorch backend switch the runner's recording off while steps are healthy."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ..model import Failure
from ..runtime import backends, session
from ..runtime.faults import UnsupportedError, contained
from ..runtime.options import Options
from ..runtime.patching import when_imported


def watch(
    undo: ExitStack,
    options: Options,
    stop: Callable[[Failure, BaseException], None] | None = None,
) -> None:
    """Record until `undo` closes, except while the backend can do without.

    `stop` opens the prompt on a failed step, while the program can still go on.
    """
    scope = session.Scope(options)
    undo.callback(lambda: scope.close())

    def switch(on: bool) -> None:
        nonlocal scope
        if on:
            reported, scope = scope.reported, session.Scope(options)
            scope.reported = reported
        else:
            scope.close()

    def start() -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and "torch" in backends.imported():
            # The session has said so already if this torch is not supported.
            with contained("starting to watch"), suppress(UnsupportedError):
                from ..backends.torch.watch.script import ScriptWatcher

                ScriptWatcher(undo, options, switch, stop)

    when_imported(undo, "torch", start)
