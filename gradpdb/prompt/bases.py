"""Put the commands over pdb, pdb++ or IPython's Pdb, and choose among the three."""

import bdb
import builtins
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any

from ..report.text import is_terminal, wants_color
from ..runtime import device_threads
from ..runtime.faults import say_once
from .loop import Prompt
from .places import Entry, Place
from .values import exception_text


class _OverPdbpp(Prompt):
    """What the prompt must do otherwise when pdb++ is its base."""

    _hidden_frames: list[Entry]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not wants_color(sys.stdout) and "PDBPP_COLORS" not in os.environ:
            self.config.highlight = self.config.use_pygments = False

    def set_prompt(self, text: str) -> None:
        self._pdbpp_prompt = text  # the property would add `++`

    def show_frame(self) -> None:
        if self.sticky:
            self._print_if_sticky()
        else:
            super().show_frame()

    def print_frame(self, index: int) -> None:
        if hasattr(self, "shell"):  # IPython's debugger, built on pdb++
            super().print_frame(index)
        else:
            self.print_stack_entry(self.stack[index], frame_index=index)

    def stack_changed(self, place: Place) -> None:
        if not place.ordinary:
            self.fullstack, self._hidden_frames = place.entries, []

    def _let_go(self) -> None:
        super()._let_go()
        self.fullstack, self._hidden_frames = [], []

    def _install_linecache_wrapper(self) -> None:
        """pdb++ would switch off `linecache.checkcache` for good. Our sources are pinned anyway."""

    def _custom_completer(self) -> AbstractContextManager[Any]:
        # Its line editor needs a terminal.
        return super()._custom_completer() if _has_terminal() else nullcontext()  # type: ignore[no-any-return]

    def _getval_or_undefined(self, arg: str) -> Any:
        return self._getval_except(arg)


def _has_terminal() -> bool:
    return is_terminal(sys.stdin) and is_terminal(sys.stdout)


def _shell() -> Any:
    """The IPython shell that this program runs in, if any."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def in_kernel() -> bool:
    return getattr(_shell(), "kernel", None) is not None


@functools.cache
def _real_pdb() -> ModuleType:
    """The standard library's pdb. `import pdb` may give pdb++, and kernels replace `pdb.Pdb`."""
    spec = importlib.machinery.PathFinder.find_spec("pdb", [os.path.dirname(bdb.__file__)])
    if spec is None or spec.loader is None:
        return importlib.import_module("pdb")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _pdb_unhijacked() -> Iterator[None]:
    """IPython's debugger subclasses whatever `import pdb` gives, and breaks if that is pdb++."""
    if importlib.util.find_spec("pdbpp") is None:
        yield
        return
    before = sys.modules.get("pdb")
    sys.modules["pdb"] = _real_pdb()
    try:
        yield
    finally:
        del sys.modules["pdb"]
        if before is not None:
            sys.modules["pdb"] = before


@functools.cache
def _over(base: type) -> Any:
    attributes: dict[str, Any] = {}
    is_pdbpp = hasattr(base, "do_sticky")
    if is_pdbpp and hasattr(base, "do_pinfo") and sys.version_info < (3, 13):
        attributes["_curframe_locals"] = None  # pdb++ assigns what IPython made read-only
    return type(base)("Gradpdb", (_OverPdbpp if is_pdbpp else Prompt, base), attributes)  # type: ignore[misc]


def _make(base: type, **options: Any) -> Prompt:
    if hasattr(base, "do_sticky"):
        options["use_global_pdb"] = False  # or its metaclass may return an old instance
    prompt: Prompt = _over(base)(**options)
    return prompt


@functools.cache
def _own_shell() -> Any:
    """IPython's debugger needs a shell. Make one, and undo what that does to the process."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    class Shell(InteractiveShell):
        """An IPython shell that changes nothing in the process."""

        def init_virtualenv(self) -> None:
            """Leave `sys.path` alone."""

        def init_sys_modules(self) -> None:
            """Leave `__main__` alone."""

    before = [(vars(module), set(vars(module))) for module in (builtins, sys)]
    try:
        with warnings.catch_warnings():
            return Shell(config=Config({"HistoryManager": {"enabled": False}}))
    finally:
        for names, known in before:
            for name in set(names) - known:
                del names[name]


def _ipython() -> Prompt:
    with _pdb_unhijacked():
        if (shell := _shell()) is not None:
            return _make(shell.debugger_cls)
        from IPython.core import debugger

        shell = _own_shell()
        # The debugger asks for the running shell. The program must not come to think it has one,
        # which rules out TerminalPdb: its key bindings ask again at each key.
        find, debugger.get_ipython = debugger.get_ipython, lambda: shell
        try:
            prompt = _make(debugger.Pdb, completekey="tab")
        finally:
            debugger.get_ipython = find
    if not wants_color(sys.stdout):
        if hasattr(prompt, "set_theme_name"):  # since IPython 9
            prompt.set_theme_name("nocolor")
        else:
            prompt.set_colors("NoColor")
    return prompt


def _candidates(name: str) -> list[str]:
    if name != "auto":
        return [name]
    if _shell() is not None:
        return ["ipython"]
    if not _has_terminal() or os.environ.get("TERM") == "dumb":
        return []
    packages = {"pdbpp": "pdbpp", "ipython": "IPython"}
    return [each for each, package in packages.items() if importlib.util.find_spec(package)]


def _build(name: str) -> Prompt:
    for each in _candidates(name):
        try:
            if each == "pdbpp":
                return _make(importlib.import_module("pdbpp").Pdb)
            if each == "ipython":
                return _ipython()
        except Exception as error:
            say_once(f"{each} does not work here ({exception_text(error)}); going on without it")
    return _make(_real_pdb().Pdb)


def new_prompt(name: str, commands: Sequence[str] = (), interactive: bool = True) -> Prompt:
    """A prompt over the named base, or over plain pdb if that one is broken."""
    prompt = _build("pdb" if name == "auto" and not interactive else name)
    prompt.interactive = interactive
    prompt.attended = interactive and (in_kernel() or is_terminal(sys.stdin))
    if not interactive:
        prompt.script.clear()  # a .pdbrc is for a person at the prompt
    prompt.script.extend(commands)
    return prompt


def running_prompt(name: str) -> Prompt:
    """This thread's prompt for a running program. It keeps aliases and sticky mode across stops."""
    prompts: dict[str, Prompt] = device_threads.state()
    if name not in prompts:
        prompts[name] = new_prompt(name)
        prompts[name].of_thread = functools.partial(running_prompt, name)
    return prompts[name]
