"""The layer that stops and resumes a running program: breakpoints, stepping, node stops."""

import bdb
import linecache
import os
import re
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from ..frames import store
from ..model import Graph, Node, short_path
from ..runtime import backends, session
from ..runtime.device_threads import outwards
from ..runtime.faults import contained
from .fake_frames import is_duck, is_framework, is_own, is_root, variables_of
from .graph import not_located
from .node_breaks import breaks
from .places import CommandError, Tour, made_at
from .python import compile_expression
from .stack import program_stack, without_own
from .training import TrainingLayer
from .values import exception_text


def _is_autodiff(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in backends.imported() and is_framework(frame)


def stop_tracing() -> None:
    """End the tracing of one of our prompts. Anyone else's, such as coverage's, goes on."""
    if isinstance(getattr(sys.gettrace(), "__self__", None), RunningLayer):
        sys.settrace(None)


class RunningLayer(TrainingLayer):
    """Adds the commands that resume a program which is still running."""

    #: Tells `device_threads` that this class's tracing is to go along with a backward call.
    follows_threads = True
    #: Gives the prompt of the calling thread. A node may run in another one than this prompt's.
    of_thread: Callable[[], "RunningLayer"] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: What to say at the next stop.
        self.remarks: list[str] = []
        #: How many stops are in progress.
        self.depth = 0
        #: Whether the last stop was in the framework, at a `break`: stepping then stays there.
        self.inside_framework = False
        self._launched = False

    def setup(self, frame: FrameType | None, traceback: Any) -> Any:
        self.inside_framework = frame is not None and _is_autodiff(frame)
        return super().setup(frame, traceback)

    def breakpoint(self, frame: FrameType, value: Any, remarks: Sequence[str]) -> None:
        if self.depth:
            return  # reached by an expression typed at this prompt
        self._start(frame)
        self.remarks = list(remarks)
        found = None
        if value is not None:
            with contained("looking for a node"):
                found = session.locate(value, variables_of(outwards(frame)))
            if found is None:
                self.remarks.append(f"gradpdb: {not_located(value)}; this is the running frame.")
        if found is None:
            self.set_trace(frame)
        else:
            self._stop_at(frame, *found)

    def node_ran(self, graph: Graph, node: Node, reasons: list[str]) -> None:
        frames = list(outwards(sys._getframe()))
        frame = next((each for each in frames if not is_framework(each)), frames[-1])
        self._start(frame)
        self.remarks = reasons
        self._stop_at(frame, graph, node)

    def _start(self, frame: FrameType) -> None:
        stop_tracing()
        store.pin(frame)
        self.__dict__.pop("stop_here", None)  # a kernel's debugger leaves one after an interrupt
        self._launched = any(map(is_root, outwards(frame)))

    def _stop_at(self, frame: FrameType, graph: Graph, node: Node) -> None:
        """Open the prompt now, not at the next line, and trace afterwards if that is needed."""
        frames = list(outwards(frame))
        self.reset()
        self.botframe = frames[-1]
        with contained("opening the prompt"):
            entries = [(each, each.f_lineno) for each in reversed(frames)]
            running, _ = without_own(*program_stack(entries, len(entries) - 1))
            self.opening = Tour.of_node(graph, node, running)
            self.opening.remarks.append(f"-- {made_at(graph, node)}")
        self.interaction(frame, None)
        if self.quitting:
            raise bdb.BdbQuit
        if self.stoplineno != -1 or self.breaks:
            for each in frames:
                each.f_trace = self.trace_dispatch
            sys.settrace(self.trace_dispatch)

    def stop_here(self, frame: FrameType) -> bool:
        """Step over gradpdb, the framework, what those two call of the standard library, and
        whatever launched the program. Recording runs framework code at every operation.
        """
        if self.stopframe is None or frame is self.stopframe:
            for each in outwards(frame):
                if is_own(each) or (_is_autodiff(each) and not self.inside_framework):
                    return False
                # A named tuple's constructor is generated code, which belongs to no file.
                if not is_framework(each) and each.f_code.co_filename != "<string>":
                    break
            if self._launched and not any(map(is_root, list(outwards(frame))[1:])):
                return False
        return bool(super().stop_here(frame))

    def _real(self, frame: Any) -> Any:
        """Stepping from a snapshot means stepping the program from where it is stopped."""
        return self.running_frame if is_duck(frame) and self.running_frame else frame

    def set_next(self, frame: Any) -> None:
        super().set_next(self._real(frame))

    def set_return(self, frame: Any) -> None:
        super().set_return(self._real(frame))

    def set_until(self, frame: Any, lineno: int | None = None) -> None:
        super().set_until(self._real(frame), lineno)

    def set_continue(self) -> None:
        if self.running_frame is not None or not self.depth:  # else leave others' tracing alone
            super().set_continue()

    def set_quit(self) -> None:
        if self.running_frame is not None or not self.depth:
            breaks.all.clear()
            breaks.arm()
            super().set_quit()

    def do_jump(self, arg: str) -> Any:
        """j(ump) lineno
        Set the next line to be run. This works only in the newest frame of a running program.
        """
        if is_duck(self.curframe):
            raise CommandError("this frame is a record of the past: nothing can run in it")
        return super().do_jump(arg)

    def do_run(self, arg: str) -> None:
        """run | restart
        Not available: gradpdb does not start a program again.
        """
        raise CommandError("gradpdb does not restart a program: quit, and run it again")

    def _listen(self) -> None:
        if self.running_frame is None:
            raise CommandError("no program is running: set node breakpoints from a breakpoint()")
        if not session.recording():
            raise CommandError("recording is off, so no node would be seen")
        of_thread = self.of_thread or (lambda: self)
        breaks.stop = lambda *stop: of_thread().node_ran(*stop)

    def do_next_node(self, arg: str) -> Any:
        """next_node
        Go on until the next node of a backward pass has run, and stop there.
        """
        self._listen()
        breaks.stepping = True
        breaks.arm()
        return self.do_continue("")

    def do_break_node(self, arg: str) -> None:
        """break_node [[FILE:]LINE | NAME [, CONDITION] | clear [N]]
        Stop when the backward pass has run a node that this line made, or a node of this name.
        NAME is SqrtBackward0, sqrt, or the path of a module. CONDITION sees the forward
        frame and the $ variables. With no argument, list the node breakpoints.
        """
        if not arg:
            self.say(*[f"{each}; hits: {each.hits}" for each in breaks.all] or ["None are set."])
        elif arg.split()[0] == "clear":
            self._clear_nodes(arg.split()[1:])
        else:
            self._listen()
            where, condition, *_ = [*re.split(r",|\sif\s", arg, maxsplit=1), ""]
            try:
                code = compile_expression(condition) if condition.strip() else None
            except (SyntaxError, ValueError) as error:
                raise CommandError(f"in the condition: {exception_text(error)}") from None
            self.say(str(breaks.add(self._target(where.strip()), condition.strip(), code)))
        breaks.arm()

    def _clear_nodes(self, numbers: list[str]) -> None:
        known = {str(each.number): each for each in breaks.all}
        if unknown := [number for number in numbers if number not in known]:
            raise CommandError(f"there is no node breakpoint {unknown[0]}")
        for number in dict.fromkeys(numbers or known):
            breaks.all.remove(known[number])
            self.say(f"Deleted node breakpoint {number}")

    def _target(self, where: str) -> str | tuple[str, int]:
        name, colon, number = where.rpartition(":")
        if not number.strip().isdecimal():
            if not re.fullmatch(r"[\w.]+(::\w+)*(\[\w+\])*", where) or where.endswith(".py"):
                raise CommandError(f"{where!r} is not FILE:LINE, a line number or a node's name")
            return where
        file, line = self._file(name) if colon else self.curframe.f_code.co_filename, int(number)
        source = linecache.getline(file, line, self.curframe.f_globals).strip()
        if linecache.getlines(file) and (not source or source.startswith("#")):
            raise CommandError(f"there is no code at {short_path(file)}:{line}")
        return file, line

    def _file(self, name: str) -> str:
        on_stack = [frame.f_code.co_filename for frame, _ in reversed(self.stack)]
        for file in on_stack:
            if file == name or file.endswith(os.sep + name):
                return str(file)
        found = os.path.abspath(name) if os.path.isfile(name) else self.lookupmodule(name)
        if not found or not os.path.exists(found):
            raise CommandError(f"cannot find the file {name!r}")
        return str(found)

    def complete_break_node(self, *context: Any) -> list[str]:
        return list(self.complete_break(*context))

    do_j = do_jump
    do_restart = do_run
