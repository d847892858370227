"""The top layer: open and close a stop, read lines, and tell commands from Python."""

import bdb
import inspect
import io
import re
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

from ..report.text import printable
from ..runtime import session
from ..runtime.faults import report_fault
from .mending import MendingLayer
from .node_breaks import breaks
from .places import CommandError, Tour
from .python import compile_expression
from .running import stop_tracing
from .values import exception_text

PROMPT = "(gradpdb) "
#: The commands that gradpdb adds to pdb's, in the order of `help`.
COMMANDS = (
    *("why", "trail", "origin", "mine", "goto", "parent", "child", "levels", "inputs", "outputs"),
    *("node", "grads", "saved", "graph", "live", "break_node", "next_node"),
    *("params", "gradcheck", "retry", "skip"),
)
_WITH_ARGUMENT = ("why", "goto", "graph", "break_node", "params")
#: These move a running program, even if it has such a variable. `step` stands in for `s` there.
_MOVES = ("n", "next", "step", "c", "cont", "r", "unt", "until", "q")
_WORD = re.compile(r"(!!\s*)?((?:break|next)-node\b|\w+)(.*)", re.DOTALL)
_ASSIGNMENT = re.compile(r"\s*([-+*/%@&|^]|//|\*\*|<<|>>)?=")
_OPERATOR = re.compile(r"\s*([-+*/%@&|^<>,]+|[!<>]=|is|in|not|and|or|if)\s")

# Threads take turns at the one terminal.
_turn = threading.RLock()


class Prompt(MendingLayer):
    """The whole prompt, to be put over a Pdb class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.set_prompt(PROMPT)
        self.commands_resuming: list[str] = [*self.commands_resuming, "do_next_node"]
        #: Lines to run before any is read. pdb's own queue is overwritten by a .pdbrc on 3.13.
        self.script: deque[str] = deque(
            line for line in map(str.strip, self.rcLines) if line and not line.startswith("#")
        )
        self.rcLines: list[str] = []
        self.interactive = True

    def set_prompt(self, text: str) -> None:
        self.prompt = text

    def post_mortem(self, tour: Tour | None, error: BaseException | None) -> None:
        """Open on a tour, or else on the error's own traceback."""
        stop_tracing()
        self.reset()
        self.nosigint = True  # `continue` has no program to interrupt later
        self.opening = tour
        self.waiting = tour.failure.waiting if tour and tour.failure else None
        if self.waiting is not None:
            self.remarks.append("Fix the code and `retry`, or `skip` this batch; then `continue`.")
        if error is not None:
            self.dollars["_exception"] = error
        if tour is not None or error is None:
            self.interaction(None, None)
        else:
            knows_chains = hasattr(self, "_get_tb_and_exceptions")
            self.interaction(None, error if knows_chains else error.__traceback__)

    @contextmanager
    def _stopped(self) -> Iterator[None]:
        with _turn, session.paused(everywhere=True):
            self.depth += 1
            try:
                yield
            finally:
                self.depth -= 1
                if not self.depth:
                    self._let_go()

    def _let_go(self) -> None:
        """The program goes on: hold none of its frames or graphs."""
        self.sources.unpin()
        self.forget()
        self.__dict__.pop("tour", None)
        self.opening, self.running_frame, self.snapshots = None, None, {}
        self.waiting = None
        for name in ("_frame", "_retval", "_exception"):
            self.dollars.pop(name, None)
        if sys.version_info < (3, 14):
            self.curframe_locals: dict[str, Any] = {}

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        with self._stopped():
            try:
                if frame is not None:
                    breaks.stopped()
                super().interaction(frame, traceback)
            except bdb.BdbQuit:
                raise
            except Exception as error:
                self.set_continue()
                report_fault("running the prompt", error)

    def bp_commands(self, frame: FrameType) -> Any:
        with self._stopped():
            return super().bp_commands(frame)

    def setup(self, frame: FrameType | None, traceback: Any) -> Any:
        result = super().setup(frame, traceback)
        self.say(*self.remarks, *self.tour.remarks)
        if self.tour.place.frameless and self.tour.place.node:
            self.say(self.why_frameless())
        self.remarks, self.tour.remarks = [], []
        return result

    def cmdloop(self, intro: Any = None) -> None:
        while self.script or (self.cmdqueue and not self.interactive):
            line = self.precmd(self.cmdqueue.pop(0) if self.cmdqueue else self.script.popleft())
            with _no_input(not self.interactive):
                if self.postcmd(self.onecmd(line), line):
                    return
        if not self.interactive:
            self.set_quit()
            return
        while True:
            try:
                super().cmdloop(intro)
            except UnicodeDecodeError:
                self.error("that line is not text in the terminal's encoding")
                continue
            except (EOFError, OSError, RuntimeError, ValueError) as error:
                # `onecmd` lets nothing through, so stdin is closed, captured or not allowed.
                self.say("", f"gradpdb: cannot read commands ({exception_text(error)})")
                self.set_quit()
            return

    def onecmd(self, line: str) -> Any:
        try:
            self.pin(self.curframe)
            return super().onecmd(line) if self.commands_defining else self._dispatch(line.strip())
        except CommandError as error:
            self.error(printable(str(error)))
        except bdb.BdbQuit:
            raise
        except Exception as error:
            self.error(f"internal error in `{printable(line)}`: {exception_text(error)}")
        return None

    def _dispatch(self, line: str) -> Any:
        """Decide between a command and a variable here: each base has its own rules."""
        match = _WORD.fullmatch(line)
        if match is None:
            return super().onecmd(line)
        forced, word, rest = match[1], match[2].replace("-", "_"), match[3]
        command = getattr(self, f"do_{word}", None)
        if command is None:
            if forced:
                raise CommandError(f"there is no command {word!r}")
            return super().onecmd(line)
        if word in ("exit", "quit") and rest == "()":
            return command("")
        if not forced and self._is_python(word, rest):
            self.lastcmd = line
            return self.default(line)
        is_move = self.running_frame is not None and word in _MOVES
        if not forced and not rest and not is_move and self._variable_wins(word):
            self.lastcmd = line
            self.do_p(word)
            self.say(f"  ({word} is a variable here; !!{word} gives the command)")
            return None
        # A base would decide by its own rules about a name that is both.
        if not forced and word not in COMMANDS and (rest or not self.is_variable(word)):
            result = super().onecmd(line)
            if self.lastcmd == word:  # Enter repeats `s`, even once the program has set an `s`
                self.lastcmd = f"!!{word}"
            return result
        self.lastcmd = line
        if rest.strip() and word in COMMANDS and word not in _WITH_ARGUMENT:
            raise CommandError(f"{word} takes no argument")
        return command(rest.strip())

    def _variable_wins(self, word: str) -> bool:
        if word in COMMANDS or not self.is_variable(word):
            return self.is_variable(word)
        # An import, such as numpy's `where` or IPython's `exit`, is not what the user asks for.
        value = self.variables[word] if word in self.variables else self.curframe.f_globals[word]
        is_import = type(value) is ModuleType or (callable(value) and len(word) > 1)
        return word not in ("quit", "exit") and not is_import

    def _is_python(self, word: str, rest: str) -> bool:
        if _ASSIGNMENT.match(rest):
            return True
        if word not in COMMANDS:
            touches = rest[:1] in (".", "[") or (rest[:1].strip() and word not in ("p", "pp"))
            is_operand = (touches or _OPERATOR.match(rest)) and self._variable_wins(word)
            return bool(is_operand) and (rest[:1] in (".", "[") or _is_expression(word + rest))
        if rest[:1].strip():
            return True
        takes_none = word not in _WITH_ARGUMENT
        return bool(rest) and self.is_variable(word) and (takes_none or bool(_OPERATOR.match(rest)))

    def completenames(self, text: str, *context: Any) -> list[str]:
        commands = [name[3:] for name in dir(type(self)) if name.startswith("do_")]
        if text.startswith("!!"):
            return [f"!!{name}" for name in commands if name.startswith(text[2:])]
        words = [name for name in (*commands, *self.aliases) if name.startswith(text)]
        return sorted({*words, *self.completedefault(text, *context)})

    def complete_help(self, text: str, *context: Any) -> list[str]:
        names = [name.partition("_") for name in dir(type(self))]
        return [t for kind, _, t in names if kind in ("do", "help") and t.startswith(text)]

    def do_help(self, arg: str) -> None:
        """h(elp) [command]
        List the commands, or explain one.
        """
        if arg in COMMANDS:
            self.say(inspect.getdoc(getattr(self, f"do_{arg}")) or "No help under python -OO.")
            return
        super().do_help(arg)
        if not arg:
            self.say("gradpdb's own commands", "======================")
            for name in COMMANDS:
                about = (inspect.getdoc(getattr(self, f"do_{name}")) or "").partition("\n")[2]
                first = re.split(r"[.:;](?:\s|$)", " ".join(about.split()))[0]
                self.say(f"{name:<11} {first}")
            self.say(
                "",
                "$node, $grad_in, $grad_out and $saved hold the current node's real objects.",
                "Where a variable has a command's name, !!name gives the command.",
            )

    do_h = do_help


def _is_expression(line: str) -> bool:
    try:
        compile_expression(line)
    except (SyntaxError, ValueError):
        return False
    return True


@contextmanager
def _no_input(wanted: bool) -> Iterator[None]:
    """Some commands ask questions. Without a user, they must not take the program's input."""
    if not wanted:
        yield
        return
    stdin, sys.stdin = sys.stdin, io.StringIO()
    try:
        yield
    finally:
        sys.stdin = stdin
