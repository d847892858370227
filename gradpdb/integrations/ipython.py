"""`%load_ext gradpdb`: recording, the diagnosis under a traceback, and the `%gradpdb` magics."""

import os
import sys
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import IPython
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import no_var_expand

from .. import entry, frames, prompt
from ..model import Failure, GradientError, blamed_frame, brief
from ..model.frame import file_namers
from ..model.settings import option_prefixes
from ..report import tracebacks
from ..runtime import session
from ..runtime.faults import contained
from ..runtime.patching import patch
from ..runtime.splice import splice
from . import magic_line

_NOT_RECORDED = """\
gradpdb: nothing was being recorded when that {name} was raised, so there are no forward frames.
  Recording is on now. Run the cells that build the graph and call backward again, then %gradpdb;
  or put %%gradpdb at the top of the cell."""

_loaded: dict[InteractiveShell, ExitStack] = {}


def load(shell: Any) -> None:
    if shell not in _loaded:
        with ExitStack() as undo:
            _Extension(shell).install(undo)
            _loaded[shell] = undo.pop_all()


def unload(shell: Any) -> None:
    if shell in _loaded:
        _loaded.pop(shell).close()


def _last_error() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _name_in_history(shell: InteractiveShell) -> str:
    """Of the last error but a magic's. IPython keeps no more of one that another has followed."""
    errors = getattr(shell.history_manager, "exceptions", {}).values()
    names = [each["ename"] for each in errors if each["ename"] != UsageError.__name__]
    return names[-1] if names else "exception"


class _Extension:
    """gradpdb's state in one shell, from loading to unloading."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._showtraceback = shell.showtraceback
        self._automatic = False
        #: How many `%%gradpdb` cells are running.
        self._cells = 0
        #: The error of a `%%gradpdb` cell, on its way out through the cell that holds the magic.
        self._already_shown: BaseException | None = None
        #: The last error from before recording began.
        self._unrecorded = None if session.recording() else _last_error()
        if self._unrecorded is not None and tracebacks.failure_behind(self._unrecorded):
            self._unrecorded = None
        #: The user's last error, once a mistyped magic has taken its place in `sys.last_value`.
        self._displaced = None if isinstance(_last_error(), UsageError) else _last_error()
        #: The name of one that was displaced before loading, as by a `%gradpdb` that came too soon.
        self._lost: str | None = None
        if isinstance(_last_error(), UsageError) and shell.InteractiveTB.tb is not None:
            self._lost = _name_in_history(shell)
        self._settings = magic_line.defaults()

    def install(self, undo: ExitStack) -> None:
        shell = self._shell
        frames.add_framework(os.path.dirname(IPython.__file__))
        frames.mark_root(InteractiveShell.run_code.__code__)
        self._scope = self._open_scope(self._settings)
        undo.callback(lambda: self._scope.close())
        option_prefixes.append("%gradpdb ")
        undo.callback(option_prefixes.remove, "%gradpdb ")

        # Events come too late: after `%pdb`'s prompt, and without the error of a `%run`.
        patch(undo, shell, "showtraceback", self._show_error)
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            patch(undo, sys, "breakpointhook", entry.breakpoint_hook)
        file_namers.append(self._cell_name)
        undo.callback(file_namers.remove, self._cell_name)
        shell.events.register("post_run_cell", self._cell_ended)
        undo.callback(shell.events.unregister, "post_run_cell", self._cell_ended)

        magics: Any = shell.magics_manager
        for kind, function in (("line", self.line_magic), ("cell", self.cell_magic)):
            magics.register_function(function, kind, "gradpdb")
            undo.callback(magics.magics[kind].pop, "gradpdb", None)
        undo.callback(vars(magics.user_magics).pop, "gradpdb", None)

    @no_var_expand
    def line_magic(self, line: str) -> None:
        """Debug in the forward frame of a failed backward pass.

        %gradpdb          open the prompt on the last exception
        %gradpdb on|off   open it whenever a cell fails, or stop doing so
        %gradpdb loss     open it where that tensor was made; any expression will do
        %gradpdb --check all --budget 1GB
                          change settings from now on; %gradpdb --help lists them
        """
        words, settings = magic_line.parse(line, self._settings)
        if settings is not None:
            # The new scope first, so that recording never stops and nothing is forgotten.
            old, self._scope, self._settings = self._scope, self._open_scope(settings), settings
            old.close()
            print(f"gradpdb: recording with {magic_line.spelled(settings)}.")
        if words == "--help":
            print(magic_line.help_text())
        elif words in ("on", "off"):
            self._automatic = words == "on"
            print(f"gradpdb: opening the prompt when a cell fails is {words}. Recording goes on.")
        elif words:
            self._open_tensor(words)
        elif settings is None:
            self._open_last_error()

    def _open_scope(self, settings: magic_line.Settings) -> session.Scope:
        return session.Scope(settings.options(self._show_diagnosis))

    def _users_error(self) -> BaseException | None:
        return self._displaced if isinstance(_last_error(), UsageError) else _last_error()

    def _open_last_error(self) -> None:
        error = self._users_error()
        if error is None and self._lost:
            print(_NOT_RECORDED.format(name=self._lost))
        elif error is None:
            print("gradpdb: there is no exception to debug yet. Recording is on.")
        elif error is self._unrecorded:
            other_way = " For the ordinary post-mortem, type %debug." * (error is _last_error())
            print(_NOT_RECORDED.format(name=type(error).__name__) + other_way)
        else:
            self._open_error(error, tracebacks.failure_behind(error))

    @no_var_expand
    def cell_magic(self, line: str, cell: str) -> None:
        """Run this cell, and open the prompt if it fails. Settings hold for this cell alone."""
        words, settings = magic_line.parse(line, self._settings)
        if words:
            raise UsageError(
                "%%gradpdb takes no arguments but settings, such as --check all; "
                "the code goes on the lines below it"
            )
        if not cell.lstrip().startswith("%%"):
            cell = f"# %%gradpdb\n{cell}"  # so that line numbers are those on the screen
        self._cells += 1
        try:
            with closing(self._open_scope(settings)) if settings else nullcontext():
                result = self._shell.run_cell(cell)
                error = result.error_before_exec or result.error_in_exec or self._late_failure()
        finally:
            self._cells -= 1
        if error is not None:
            self._already_shown = error
            raise error  # this cell has failed too: "run all" must stop here

    def _late_failure(self) -> BaseException | None:
        """One that was waiting for the cell's end. It is shown as the cell's own error would be."""
        try:
            session.finish()
        except GradientError as error:
            self._shell.showtraceback()
            return error
        return None

    def _cell_name(self, file: str) -> str | None:
        label = self._shell.compile.format_code_name(file)
        return label[1] if label else None

    def _cell_ended(self, result: object) -> None:
        self._displaced = self._users_error()
        if self._unrecorded is not self._displaced:
            self._unrecorded = None
        self._scope.reported.clear()  # under --keep-going, each cell tells of its own failures
        with contained("releasing a cell's frames"):
            frames.store.release(sys._getframe())

    def _show_error(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        """Stands in for the shell's `showtraceback`."""
        fresh = exc_tuple[1] if exc_tuple else sys.exception()
        error = _last_error() if fresh is None else fresh  # `%tb` shows the last one again
        if fresh is not None and fresh is self._already_shown:
            self._already_shown = None
            return
        failure = None
        if isinstance(error, Exception) and error is not self._unrecorded:
            failure = tracebacks.failure_behind(error)
        ours = (
            (self._automatic or self._cells > 0)
            and isinstance(fresh, Exception)
            and not isinstance(fresh, (SyntaxError, UsageError))
            and not (failure and entry.was_debugged(failure))
        )
        if error is None or not (failure or ours):
            self._showtraceback(exc_tuple, *args, **kwargs)
            return

        shell = self._shell
        call_pdb, shell.call_pdb = shell.call_pdb, False  # any prompt comes after the diagnosis
        try:
            with tracebacks.as_raised(error):
                if failure and self._in_kernel():
                    _note_culprit(error, failure)
                self._showtraceback((type(error), error, error.__traceback__), *args, **kwargs)
        finally:
            shell.call_pdb = call_pdb
        if failure:
            self._show_diagnosis(failure)
            with contained("adding the forward frames"):
                splice(error, failure)
        # Where `%debug` and `pdb.pm()` start from.
        sys.last_traceback = shell.InteractiveTB.tb = error.__traceback__
        if ours:
            with contained("running the prompt"):
                self._open_error(error, failure)
        elif call_pdb:
            shell.debugger(force=True)
        elif failure and not entry.was_debugged(failure):
            print("Type %gradpdb to open the prompt on this failure.")

    def _in_kernel(self) -> bool:
        return getattr(self._shell, "kernel", None) is not None

    def _show_diagnosis(self, failure: Failure) -> None:
        with contained("showing the diagnosis"):
            from ..report import text

            if not self._in_kernel():
                text.show(failure, sys.stdout)  # where IPython prints the traceback
                return
            forms = {"text/plain": text.render(failure, width=100)}
            with contained("drawing the failure"):
                from ..report import picture

                forms["text/html"] = picture.inline_html(failure)
            self._shell.display_pub.publish(forms)
            return
        print(failure.diagnosis)

    def _can_prompt(self) -> bool:
        if getattr(getattr(self._shell, "kernel", None), "_allow_stdin", True):
            return True
        print("gradpdb: this front end takes no input, so the prompt cannot open.")
        return False

    def _open_error(self, error: BaseException, failure: Failure | None) -> None:
        if not self._can_prompt():
            return
        if failure:
            prompt.open_failure(failure, error=error)
        else:
            name = type(error).__name__
            print(f"gradpdb: this {name} is no autodiff failure; here is the ordinary post-mortem.")
            prompt.open_traceback(error)

    def _near(self) -> list[object]:
        """Where to look for the uses of a tensor."""
        error = self._users_error()
        failure = None if error is None else tracebacks.failure_behind(error)
        return [failure and failure.graph, *self._shell.user_ns.values()]

    def _open_tensor(self, expression: str) -> None:
        try:
            value = self._shell.ev(expression)
        except Exception as error:
            raise UsageError(
                f"%gradpdb cannot evaluate {expression!r}: {type(error).__name__}: {error}"
            ) from None
        found = session.locate(value, self._near())
        if found is None:
            raise UsageError(
                f"no recorded node made {expression} ({brief(value)}): it is a leaf, "
                "or it is not part of a recorded graph"
            )
        if self._can_prompt():
            prompt.open_node(*found)


def _note_culprit(error: BaseException, failure: Failure) -> None:
    """Tools that run notebooks unattended quote only the traceback, so it names the line."""
    culprit = failure.culprit and blamed_frame(failure.culprit.stack)
    if culprit and "__notes__" in vars(error):  # `as_raised` puts the old notes back
        error.add_note(f"gradpdb: the culprit is {culprit.where}: {culprit.text}")
