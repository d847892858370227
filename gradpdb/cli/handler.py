"""What happens on a failure: the diagnosis, then the files, then the prompt."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from .. import entry, prompt
from ..model import Failure
from ..model.findings.values import Arrival
from ..runtime import ranks, session
from ..runtime.faults import contained, say
from ..runtime.patching import patch
from .arguments import Arguments
from .outputs import outputs_of
from .shadowed_modules import ShadowedModules


class Handler:
    """Deals with each failure of one run, as the options say."""

    def __init__(self, arguments: Arguments, shadowed_modules: ShadowedModules) -> None:
        #: Whether there was a failure, which makes the exit status 1.
        self.failed = False
        #: Whether a bad value made the program stop by itself, with a status of its own.
        self.keeps_status = False
        self._arguments = arguments
        self._shadowed_modules = shadowed_modules
        self._outputs = outputs_of(arguments)
        self._files_are_final = self._has_claim = False
        #: The failure that has had its prompt before it was raised.
        self._dealt_with: Callable[[], Failure | None] = lambda: None
        self._streams = {"stdin": sys.stdin, "stdout": sys.stdout}
        if arguments.rank is not None:  # multiprocessing has closed stdin
            with suppress(OSError, ValueError, AttributeError):
                self._streams["stdin"] = open(os.ttyname(sys.stdout.fileno()))  # noqa: SIM115
        self._lock = threading.RLock()  # one thread at a time has the terminal

    def failure(
        self, failure: Failure, error: BaseException | None = None, *, going_on: bool = False
    ) -> None:
        """Every failure comes through here. `going_on` is for those that --keep-going lets pass.

        The files hold the first failure that stopped something, or else the first of all.
        """
        if ranks.is_told(failure) or failure is self._dealt_with():
            return
        with ranks.Meeting(None if going_on else failure) as meeting, self._lock, self._apart():
            first, self.failed = not self.failed, True
            symptom = failure.finding.symptom if failure.finding else None
            is_stop = isinstance(symptom, Arrival) and symptom.place in ("exception", "exit")
            self.keeps_status = is_stop and isinstance(error, SystemExit)
            seen = entry.was_debugged(failure)  # by a `debug` block in the program
            with ranks.turn():
                if not seen:
                    _show(failure)
                if first or not (going_on or self._files_are_final):
                    self._files_are_final = not going_on
                    for output in self._outputs:
                        output.write(failure)
                if going_on and failure.born_on is None:
                    self._open_prompt(failure, error, False)
            interactive = not seen and self._interactive()
            if not going_on and meeting.has_prompt(interactive or bool(self._arguments.commands)):
                self._open_prompt(failure, error, interactive)

    def has_prompt(self) -> bool:
        return self._interactive() or bool(self._arguments.commands)

    def waiting_step(self, failure: Failure, error: BaseException) -> None:
        """A step of `--watch` has failed. If it is mended at the prompt, the run has not failed."""
        had_failed = self.failed
        self.failure(failure, error)
        self._dealt_with = weakref.ref(failure)
        if failure.waiting.resumes:
            self.failed, self._files_are_final = had_failed, False

    def ordinary_error(self, error: BaseException) -> None:
        """An exception that has nothing to do with autodiff gets the ordinary post-mortem."""
        with ranks.Meeting(None) as meeting, self._lock, self._apart():
            interactive = self._interactive()
            if meeting.has_prompt(interactive or bool(self._arguments.commands)):
                self._open_prompt(None, error, interactive)

    def finish(self) -> None:
        with self._lock:  # a daemon thread may still be at the prompt
            for output in self._outputs:
                output.settle()

    @contextmanager
    def _apart(self) -> Iterator[None]:
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()  # in a shared log, the program's last words come before ours
        with ExitStack() as stack:
            # After the failure of any other thread, the program runs on.
            is_main = threading.current_thread() is threading.main_thread()
            stack.enter_context(session.paused(everywhere=is_main))
            with contained("setting the program's modules aside"):
                stack.enter_context(self._shadowed_modules.hidden())
            yield

    def _interactive(self) -> bool:
        if self._arguments.prompt != "auto":
            return self._arguments.prompt == "always"
        try:
            if not all(stream.isatty() for stream in self._streams.values()):
                return False
        except (ValueError, AttributeError):  # closed, or never open
            return False
        try:
            # A background job that reads the terminal is stopped.
            return os.tcgetpgrp(self._streams["stdin"].fileno()) == os.getpgrp()
        except (OSError, AttributeError):  # no job control here
            return True

    def _claim_prompt(self) -> bool:
        """Of a program and the processes that it has spawned, only one opens a prompt."""
        claim = self._arguments.prompt_claim
        if claim is None or self._has_claim:
            return True
        if self._arguments.rank is None:
            return not os.path.exists(claim)
        with suppress(FileExistsError):
            open(claim, "x").close()
            self._has_claim = True
        return self._has_claim

    def _open_prompt(
        self, failure: Failure | None, error: BaseException | None, interactive: bool
    ) -> None:
        commands, debugger = self._arguments.commands, self._arguments.debugger
        if (not commands and not interactive) or not self._claim_prompt():
            return
        with contained("running the prompt"), ExitStack() as undo:
            for name, stream in self._streams.items():  # the program may have redirected them
                if stream is not None and _is_open(stream):
                    patch(undo, sys, name, stream)
            # However the prompt is left, the failure decides the exit status.
            undo.enter_context(suppress(SystemExit, BrokenPipeError))
            if failure is not None:
                prompt.open_failure(
                    failure,
                    error=error,
                    commands=commands,
                    interactive=interactive,
                    debugger=debugger,
                )
            elif error is not None:
                prompt.open_traceback(
                    error, commands=commands, interactive=interactive, debugger=debugger
                )


def _is_open(stream: object) -> bool:
    try:
        return not getattr(stream, "closed", False)
    except ValueError:  # detached from its buffer
        return False


def _show(failure: Failure) -> None:
    with contained("showing the diagnosis"):
        from ..report.text import show

        show(failure)
        return
    say(str(failure.diagnosis))
