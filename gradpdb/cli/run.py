"""One run from start to exit status: record, run the program, and see how it ended."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from .. import entry, frames, prompt
from ..model import Failure, GradientError
from ..report import tracebacks
from ..runtime import ranks, session
from ..runtime.faults import contained, say
from ..runtime.patching import patch
from .arguments import Arguments, UsageError
from .children import follow_children
from .handler import Handler
from .program import Program
from .shadowed_modules import ShadowedModules
from .sources import pin_imports
from .watching import watch


def run(arguments: Arguments) -> int:
    _check_debugger(arguments.debugger)
    program = Program.find(arguments.program, arguments.module)
    shadowed_modules = ShadowedModules(program.folder)
    handler = Handler(arguments, shadowed_modules)
    process = os.getpid()

    with ExitStack() as undo:
        _start(undo, arguments, handler, shadowed_modules)
        ending: BaseException | None = None
        try:
            program.run()
        except UsageError:
            raise
        except BaseException as error:
            ending = error
        # Outside the `except`, or errors at the prompt would be chained to this one.
        forked = os.getpid() != process  # then the parent has the files and the terminal
        ending = ending if forked else _ending_after_checks(ending)
        status = 0 if ending is None else _ended(ending, None if forked else handler)
        if not forked:
            _wait_for_threads()
            ranks.finish(wait=handler.failed and ending is None)
            with contained("looking for earlier reports"):
                handler.finish()

    if isinstance(ending, KeyboardInterrupt):
        # Printed already. Only an uncaught one makes the interpreter die of SIGINT.
        sys.excepthook = lambda *_: None
        raise ending
    return 1 if handler.failed and not forked and not handler.keeps_status else status


def _ending_after_checks(ending: BaseException | None) -> BaseException | None:
    """A program that has ended well may still fail a check that was waiting for more steps."""
    code = ending.code if isinstance(ending, SystemExit) else ending
    if code is None or (type(code) is int and code == 0):
        try:
            session.finish()
        except GradientError as error:
            return error
    return ending


def _start(
    undo: ExitStack, arguments: Arguments, handler: Handler, shadowed_modules: ShadowedModules
) -> None:
    with contained("starting to record"):
        options = arguments.options(partial(handler.failure, going_on=True))
        if arguments.watch:
            watch(undo, options, handler.waiting_step if handler.has_prompt() else None)
        else:
            undo.callback(session.Scope(options).close)
        on_thread = partial(_thread_ended, handler, os.getpid(), threading.excepthook)
        patch(undo, threading, "excepthook", on_thread)
        patch(undo, sys, "breakpointhook", _breakpoint(shadowed_modules))
        patch(undo, entry, "default_debugger", arguments.debugger)
        ranks.listen(undo, handler.failure)
        pin_imports(undo)
        follow_children(undo, arguments, _run_spawned)
        shadowed_modules.make_way()


def _run_spawned(arguments: Arguments, function: Callable[[], object]) -> int:
    """In a process of `mp.spawn`. Its exception goes on, for the parent to raise as ever."""
    shadowed_modules = ShadowedModules(None)
    handler = Handler(arguments, shadowed_modules)
    with ExitStack() as undo:
        _start(undo, arguments, handler, shadowed_modules)
        undo.callback(handler.finish)
        try:
            function()
            session.finish()
        except BaseException as error:
            if (failure := tracebacks.failure_behind(error)) is not None:
                _hand_over(handler, failure, error)
                tracebacks.strip(error)
            raise
        ranks.finish(wait=handler.failed)
    return int(handler.failed)


frames.mark_root(_run_spawned.__code__)


def reopen(arguments: Arguments) -> int:
    from ..report import dump

    _check_debugger(arguments.debugger)
    handler = Handler(arguments, ShadowedModules(None))
    try:
        failure = dump.load(os.path.expanduser(arguments.open or ""))
    except OSError as error:
        raise UsageError(f"cannot open {arguments.open}: {error.strerror or error}") from None
    except dump.DumpError as error:
        raise UsageError(str(error)) from None
    handler.failure(failure)
    handler.finish()
    return 0


def _check_debugger(name: str) -> None:
    try:
        prompt.check_debugger(name)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _breakpoint(shadowed_modules: ShadowedModules) -> Callable[..., None]:
    def hook(tensor: Any = None, *, header: str | None = None) -> None:
        if os.environ.get("PYTHONBREAKPOINT") == "0" and not sys.flags.ignore_environment:
            return
        with contained("loading the prompt"), shadowed_modules.hidden():
            from ..prompt.bases import running_prompt

            running_prompt(entry.default_debugger)  # it is kept, with all that it imported
        entry.set_trace(sys._getframe(1), tensor, header)

    return hook


def _ended(error: BaseException, handler: Handler | None) -> int:
    """Say what Python would about the exception that ended the program, then what we know."""
    if tracebacks.is_quit(error):
        return 0
    if isinstance(error, SystemExit):
        status = _status_of(error)
        # `except Exception: log(); sys.exit(1)` is how many launchers end on an error.
        if status and handler and (failure := tracebacks.failure_behind(error)):
            _hand_over(handler, failure, error)
        return status

    interrupted = isinstance(error, KeyboardInterrupt)
    failure = None if interrupted or not handler else tracebacks.failure_behind(error)
    tracebacks.drop_launcher(error, Program.run.__code__)
    _remember(error)
    # Our own exception's traceback would only repeat the diagnosis.
    plain = sys.excepthook is sys.__excepthook__
    status = 1
    repeats = failure and plain and isinstance(error, GradientError)
    if not (repeats or ranks.is_told(failure)):
        with ranks.turn(), tracebacks.as_raised(error, keep_notes=failure is None):
            status = _call_excepthook(error)
    if handler and failure:
        _hand_over(handler, failure, error)
    elif handler and not interrupted and tracebacks.has_program_frames(error):
        with contained("opening the post-mortem"):
            handler.ordinary_error(error)
    return status


def _hand_over(handler: Handler, failure: Failure, error: BaseException) -> None:
    with contained("reporting a failure"):
        try:
            handler.failure(failure, error)
        except KeyboardInterrupt:  # during a long write, say
            say("gradpdb: interrupted")
        return
    say(str(failure.diagnosis))


def _status_of(leaving: SystemExit) -> int:
    if leaving.code is None or isinstance(leaving.code, int):
        return leaving.code or 0
    say(str(leaving.code))
    return 1


def _remember(error: BaseException) -> None:
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    if sys.version_info >= (3, 12):
        sys.last_exc = error


def _call_excepthook(error: BaseException) -> int:
    """As the interpreter calls it, a hook that fails or exits included. Returns the status."""
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except SystemExit as leaving:
        return _status_of(leaving)
    except BaseException as broken:
        tracebacks.drop_launcher(broken, _call_excepthook.__code__)
        say("Error in sys.excepthook:")
        sys.__excepthook__(type(broken), broken, broken.__traceback__)
        say("\nOriginal exception was:")
        sys.__excepthook__(type(error), error, error.__traceback__)
    return 1


def _thread_ended(
    handler: Handler,
    process: int,
    previous: Callable[[threading.ExceptHookArgs], object],
    args: threading.ExceptHookArgs,
) -> None:
    """Handled at once, in that thread: the main one may wait for its result for ever."""
    error = args.exc_value
    if error is None or isinstance(error, SystemExit) or os.getpid() != process:
        previous(args)
        return
    if tracebacks.is_quit(error):
        return
    failure = tracebacks.failure_behind(error)
    with tracebacks.as_raised(error, keep_notes=failure is None):
        previous(threading.ExceptHookArgs((type(error), error, error.__traceback__, args.thread)))
    if failure:
        _hand_over(handler, failure, error)


def _wait_for_threads() -> None:
    """The interpreter would do this next, but by then the exit status is fixed."""
    if all(each.daemon or each is threading.current_thread() for each in threading.enumerate()):
        return
    try:
        # Joining is not enough: idle thread pools end only when this tells them to.
        with contained("waiting for the program's threads"):
            threading._shutdown()  # type: ignore[attr-defined]
    except KeyboardInterrupt:
        say("KeyboardInterrupt")
