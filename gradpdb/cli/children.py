"""Follow the processes that the program starts to train, so that each runs under the runner too."""

import copy
import functools
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from ..runtime.faults import contained, own_frames_hidden, say_once
from ..runtime.patching import patch, when_imported
from .arguments import Arguments

#: A launcher sets one of these for the process that trains: torchrun, Lightning, Accelerate.
_MARKS = ("LOCAL_RANK", "ACCELERATE_MIXED_PRECISION")
#: Python's own options that take no value, and so may stand before `-m gradpdb`.
_FLAGS = frozenset({"-u", "-B", "-O", "-OO", "-s", "-E", "-q"})
_SPAWN = "torch.multiprocessing.spawn"

#: Runs a function under the runner, with these options, and gives the exit status.
Supervise = Callable[[Arguments, Callable[[], object]], int]


def follow_children(undo: ExitStack, arguments: Arguments, supervise: Supervise) -> None:
    if arguments.prompt_claim is None:
        arguments.prompt_claim = os.path.join(tempfile.gettempdir(), f"gradpdb-{uuid.uuid4().hex}")
        undo.callback(_withdraw, arguments.prompt_claim, os.getpid())
    arguments = _for_child(arguments)
    patch(undo, subprocess.Popen, "__init__", _under_runner(subprocess.Popen.__init__, arguments))
    own = undo.enter_context(ExitStack())  # torch may be imported much later
    when_imported(undo, "torch", functools.partial(_follow_spawn, own, arguments, supervise))


def _withdraw(claim: str, process: int) -> None:
    if os.getpid() == process:
        with suppress(OSError):
            os.unlink(claim)


def _for_child(arguments: Arguments) -> Arguments:
    """The program may change directory before it starts one."""
    child = copy.copy(arguments)
    for name in ("report", "dump"):
        if (path := getattr(child, name)) is not None:
            setattr(child, name, os.path.abspath(os.path.expanduser(path)))
    return child


def _under_runner(start: Callable[..., None], arguments: Arguments) -> Callable[..., None]:
    @functools.wraps(start)
    def start_recorded(process: Any, args: Any, *rest: Any, **settings: Any) -> None:
        with contained("following a process"):
            if _is_for_training(settings.get("env")):
                args = _command(args, arguments)
        with own_frames_hidden:
            start(process, args, *rest, **settings)

    return start_recorded


def _is_for_training(environment: Mapping[str, str] | None) -> bool:
    """A rank's own helpers inherit its marks; only a launcher sets new ones."""
    marks = {name: environment.get(name) for name in _MARKS} if environment else {}
    return any(value not in (None, os.environ.get(name)) for name, value in marks.items())


def _command(args: Any, arguments: Arguments) -> Any:
    words = [os.fspath(each) for each in args] if isinstance(args, list | tuple) else []
    start = next((n for n, word in enumerate(words) if n and word not in _FLAGS), 0)
    if not start or words[0] != sys.executable or (words[start][0] == "-" and words[start] != "-m"):
        say_once(f"cannot follow the process {(words or [args])[0]}, so it runs unrecorded.")
        return args
    if words[start : start + 2] == ["-m", "gradpdb"]:
        return args
    return [*words[:start], "-m", "gradpdb", *_options(arguments), *words[start:]]


def _options(arguments: Arguments) -> list[str]:
    names = ("report", "dump", "prompt", "debugger", "check", "budget")
    words = [f"--{n}={value}" for n in names if (value := getattr(arguments, n)) is not None]
    words += [f"--ignore={module}" for module in arguments.ignore]
    words += [word for command in arguments.commands for word in ("-c", command)]
    words += ["--keep-donation"] * arguments.keep_donation
    return words + ["--watch"] * arguments.watch + ["--keep-going"] * arguments.keep_going


def _follow_spawn(undo: ExitStack, arguments: Arguments, supervise: Supervise) -> None:
    module = sys.modules.get(_SPAWN)
    if module is None:
        return
    start = module.start_processes

    @functools.wraps(start)
    def start_recorded(
        fn: Any, args: Sequence[Any] = (), nprocs: int = 1, *rest: Any, **more: Any
    ) -> Any:
        with own_frames_hidden:
            return start(_Followed(fn, arguments, supervise), args, nprocs, *rest, **more)

    for owner in (module, sys.modules["torch.multiprocessing"]):
        patch(undo, owner, "start_processes", start_recorded)


class _Followed:
    """The function of `mp.spawn`, on its way to a new process."""

    def __init__(self, function: Any, arguments: Arguments, supervise: Supervise) -> None:
        self._function, self._arguments, self._supervise = function, arguments, supervise

    def __call__(self, rank: int, *args: Any) -> None:
        arguments = copy.copy(self._arguments)
        arguments.rank = rank
        with own_frames_hidden:
            if status := self._supervise(arguments, functools.partial(self._function, rank, *args)):
                sys.exit(status)
