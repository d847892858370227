"""The layer that evaluates Python in the current frame, and completes names."""

import code as consoles
import codeop
import pprint
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any, NoReturn

from ..model import Absent
from ..report.text import printable, width_of
from . import namespace
from .fake_frames import is_duck, parameters
from .places import CommandError, Place
from .values import bounded, exception_text, has_alarm
from .whose import WhoseLayer

#: Seconds for the `repr` of each argument in `args`, and for any where nobody can press Ctrl-C.
_ARGUMENT_SECONDS = 1.0
_UNATTENDED_SECONDS = 5.0


def dollar(place: Place, name: str) -> Any:
    """The value of `$name` at a place."""
    graph, node = place.graph, place.node
    if name == "saved" and (place.values or node):
        return (graph.saved(node) if graph and node else None) or place.values
    if graph is None or node is None:
        raise CommandError(f"there is no node here, so no ${name}")
    if name == "node":
        real = graph.real(node)
        return node if real is None else real
    if (gradients := graph.grads(node)) is None:
        raise CommandError(f"the gradients of {node.label} are not at hand")
    return getattr(gradients, name)


class _Console(consoles.InteractiveConsole):
    """The console of `interact`, which knows the prompt's `$` variables."""

    def runsource(self, source: str, filename: str = "<input>", symbol: str = "single") -> bool:
        return super().runsource(namespace.without_dollars(source), filename, symbol)

    def showtraceback(self) -> None:
        # Not the default, which would replace the last exception that `pm()` opens.
        self.write(f"*** {exception_text(sys.exception() or Exception())}\n")

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        self.showtraceback()

    def write(self, data: str) -> None:
        sys.stdout.write(data)


def _leave_console(status: object = None) -> NoReturn:
    raise SystemExit  # the builtin `exit` would close stdin too


class PythonLayer(WhoseLayer):
    """Adds evaluating and printing, in frames that may have ended."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.dollars = namespace.Dollars(self._dollar)
        #: Whether somebody is there to interrupt a `repr` that hangs.
        self.attended = True
        super().__init__(*args, **kwargs)

    def _dollar(self, name: str) -> Any:
        return dollar(self.tour.saver() if name == "saved" else self.tour.subject(), name)

    def set_convenience_variable(self, frame: Any, name: str, value: Any) -> None:
        self.dollars[name] = value  # pdb would keep it in the program's globals

    def precmd(self, line: str) -> str:
        return str(super().precmd(namespace.hide_quoted_dollars(line))).replace("\0", "$")

    def is_variable(self, name: str) -> bool:
        return name in self.variables or name in self.curframe.f_globals

    def evaluate(self, source: str) -> Any:
        return namespace.run(
            compile_expression(source), self.curframe, self.variables, self.dollars
        )

    def _getval(self, arg: str) -> Any:
        try:
            return self.evaluate(arg)
        except BaseException as error:
            self.report(error)
            raise

    def _getval_except(self, arg: str, frame: Any = None) -> Any:
        try:
            return self.evaluate(arg)
        except BaseException as error:
            return Absent(f"raised {exception_text(error)}")

    def report(self, error: BaseException) -> None:
        self.error(printable(str(error)) if type(error) is CommandError else exception_text(error))

    def shown(self, value: Any, form: Callable[[Any], str] = repr) -> str:
        limited = not self.attended and has_alarm()
        return bounded(value, form, _UNATTENDED_SECONDS if limited else None)

    def displayhook(self, value: Any) -> None:
        if value is not None:
            self.message(self.shown(value))

    def notes(self) -> dict[str, str]:
        """For the names in view whose value is not that of the moment, what to tell the user."""
        frame = self.curframe
        if not is_duck(frame):
            return {}
        notes = {}
        for each, _ in self.stack[: self.curindex + 1]:
            is_module = is_duck(each) and each.frame.function == "<module>"
            if each is frame or (is_module and each.frame.file == frame.frame.file):
                for name, note in each.frame.notes.items():
                    now = self.variables.get(name, frame.f_globals.get(name))
                    if now is each.frame.locals.get(name):  # not assigned at the prompt since
                        notes[name] = note
        return notes

    def show_notes(self, code: CodeType, failed: bool = False) -> None:
        notes = self.notes()
        for name in dict.fromkeys(namespace.names_in(code)):
            if name in notes:
                self.say(f"  ({name}: {notes[name]})")
            elif failed and type(value := self.variables.get(name)) is Absent:
                self.say(f"  ({name} is {value!r})")

    def _answer(self, make: Callable[[], CodeType], then: Callable[[Any], None]) -> None:
        code, failed = None, False
        try:
            code = make()
            then(namespace.run(code, self.curframe, self.variables, self.dollars))
        except BaseException as error:  # as in pdb, not even `sys.exit()` ends the prompt
            self.report(error)
            failed = True
        if code is not None:
            self.show_notes(code, failed)

    def default(self, line: str) -> None:
        hook, sys.displayhook = sys.displayhook, self.displayhook
        try:
            self._answer(lambda: _statement(line.removeprefix("!").strip()), lambda value: None)
        finally:
            sys.displayhook = hook

    def do_p(self, arg: str) -> None:
        """p expression
        Print the value of the expression. A very long one is cut; print() shows all of it.
        """
        self._answer(lambda: compile_expression(arg), lambda value: self.message(self.shown(value)))

    def do_pp(self, arg: str) -> None:
        """pp expression
        Pretty-print the value of the expression.
        """

        def pretty(value: Any) -> str:
            return pprint.pformat(value, width=width_of(sys.stdout) or 80)

        self._answer(
            lambda: compile_expression(arg), lambda value: self.message(self.shown(value, pretty))
        )

    def do_display(self, arg: str) -> None:
        """display [expression]
        Show the expression whenever the program stops in this frame and its value has changed.
        """
        super().do_display(arg)
        with suppress(SyntaxError, ValueError, CommandError):
            self.show_notes(compile_expression(arg))

    def do_args(self, arg: str) -> None:
        """a(rgs)
        Print the arguments of the current function.
        """
        notes = self.notes()
        for name in parameters(self.curframe):
            if name not in self.variables:
                self.say(f"{name} = *** undefined ***")
                continue
            try:
                text = bounded(self.variables[name], repr, _ARGUMENT_SECONDS, characters=2000)
            except (Exception, SystemExit) as error:
                text = f"*** repr({name}) failed: {exception_text(error)} ***"
            self.say(f"{name} = {text}" + (f"  ({notes[name]})" if name in notes else ""))

    def do_interact(self, arg: str) -> None:
        """interact
        Start a Python console with the names of the current frame. exit() or Ctrl-D ends it.
        """
        scope = namespace.merged(self.curframe, self.variables, self.dollars)
        console = _Console({"exit": _leave_console, "quit": _leave_console, **scope})
        notes = "".join(f"\n  ({name}: {note})" for name, note in self.notes().items())
        with suppress(SystemExit):
            console.interact(printable(f"*interactive*{notes}"), exitmsg="")

    def completedefault(self, text: str, line: str = "", start: int = 0, end: int = 0) -> list[str]:
        """Complete a variable, a `$` name or an attribute. No property of the last object runs."""
        if line[:start].endswith("$"):  # before 3.13, `$` ends a word for readline
            return [each[1:] for each in self.completedefault(f"${text}")]
        path, dot, partial = text.rpartition(".")
        if not dot:
            names = [*self.variables, *self.curframe.f_globals]
            names += [f"${name}" for name in (*namespace.DOLLARS, *self.dollars)]
        elif all(part.isidentifier() for part in path.removeprefix("$").split(".")):
            try:
                names = dir(self.evaluate(path))
            except Exception:
                return []
        else:
            return []
        names = [name for name in names if type(name) is str and name.startswith(partial)]
        return sorted({path + dot + name for name in names if partial or name[:1] != "_"})

    do_a = do_args
    complete_p = complete_pp = complete_display = complete_whatis = completedefault


def compile_expression(source: str) -> CodeType:
    if not source.strip():
        raise CommandError("an expression is needed")
    return compile(namespace.without_dollars(source.strip()), "<stdin>", "eval", dont_inherit=True)


def _statement(line: str) -> CodeType:
    """Compile a statement, reading more lines until it is complete."""
    source = namespace.without_dollars(line)
    code = codeop.compile_command(source + "\n", "<stdin>", "exec" if "\n" in line else "single")
    while code is None:
        try:
            source += "\n" + namespace.without_dollars(input("...   "))
        except EOFError:
            raise CommandError("the statement is not complete") from None
        code = codeop.compile_command(source, "<stdin>", "single")
    return code
