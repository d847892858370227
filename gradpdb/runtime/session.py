"""What is switched on in this process. Front ends open scopes here; backends report here."""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import cast

from .. import frames
from ..model import Backend, Failure, Graph, Node, NonFiniteGradientError
from .collector import release_frames_on_collect
from .faults import UnsupportedError, contained, say, say_once
from .options import Options
from .patching import when_imported
from .splice import splice

#: Each framework's import name, with a submodule that tells it from a namesake.
FRAMEWORKS = {"torch": "torch.autograd", "jax": "jax._src", "autograd": "autograd.core"}
_ATTRIBUTE = "_gradpdb_failure"

#: Called after each node has run, with its gradients in the graph. `break_node` sets it.
node_listener: Callable[[Graph, Node], None] | None = None
#: Above zero while a prompt is open. Backends then record nothing and raise nothing.
pauses = 0
#: The scopes that `disable()` ends: those of `enable()`, and one that a breakpoint opened.
enabled: list["Scope"] = []

_lock = threading.RLock()
_scopes: list["Scope"] = []
_undo = ExitStack()
_backends: dict[str, Backend] = {}
_ignoring: ContextVar[bool] = ContextVar("gradpdb_ignoring", default=False)


class Scope:
    """Recording is on, for the whole process, while any scope is open."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.thread = threading.get_ident()
        self.reported: set[object] = set()
        with _lock:
            _scopes.append(self)
            frames.store.budget.resize(options.budget)
            if len(_scopes) == 1:
                release_frames_on_collect(_undo)
                for name in FRAMEWORKS:
                    when_imported(_undo, name, partial(_install, name))
            _each_backend("enter_thread")

    def close(self, error: BaseException | None = None) -> None:
        """Leave the scope. If `error` is a failure, its graph keeps its locals for the prompt."""
        global node_listener
        with _lock:
            if self not in _scopes:
                return
            _scopes.remove(self)
            if _scopes:
                frames.store.budget.resize(_scopes[-1].options.budget)
                if all(scope.thread != threading.get_ident() for scope in _scopes):
                    _each_backend("leave_thread")
                return
            failed = error is not None and failure_of(error) is not None
            node_listener = None
            with contained("switching off"):
                _undo.close()
            with contained("releasing frames"):
                frames.store.clear(keep_locals=failed)


def _install(name: str) -> None:
    if FRAMEWORKS[name] not in sys.modules:
        return
    with contained(f"starting to record {name}"), ExitStack() as undo:
        importlib.import_module("gradpdb.frames.ndarrays")
        try:
            backend = cast(Backend, importlib.import_module(f"gradpdb.backends.{name}"))
            backend.install(undo)
        except UnsupportedError as error:
            say_once(str(error))
            return
        _backends[name] = backend
        undo.callback(_backends.pop, name)
        _undo.enter_context(undo.pop_all())


def _each_backend(optional_hook: str) -> None:
    """Part of torch's recording is per thread, so its backend hears who opens scopes."""
    for backend in list(_backends.values()):
        with contained("switching recording in a thread"):
            getattr(backend, optional_hook, lambda: None)()


def _scope() -> Scope | None:
    scopes = _scopes[::-1]
    thread = threading.get_ident()
    return next((scope for scope in scopes if scope.thread == thread), next(iter(scopes), None))


def recording() -> bool:
    return bool(_scopes)


def options() -> Options:
    """Those of this thread's innermost scope, or else of the newest scope of any thread."""
    scope = _scope()
    return scope.options if scope else Options(check="none")


def ignoring() -> bool:
    return _ignoring.get()


@contextmanager
def ignored() -> Iterator[None]:
    token = _ignoring.set(True)
    try:
        yield
    finally:
        _ignoring.reset(token)


@contextmanager
def paused() -> Iterator[None]:
    global pauses
    pauses += 1
    try:
        yield
    finally:
        pauses -= 1


def arrived(failure: Failure) -> None:
    """A non-finite value arrived, or the predicate fired: raise, or report it and go on."""
    scope = _scope()
    if scope is None or not scope.options.keep_going:
        error = NonFiniteGradientError(failure.diagnosis.summary)
        attach(error, failure)
        try:
            raise error
        finally:
            del error, failure  # this frame is in the traceback: no cycle through it
    culprit = failure.diagnosis.culprit
    line = (culprit.file, culprit.line) if culprit else None
    if line not in scope.reported:
        scope.reported.add(line)
        with contained("reporting a failure"), paused():
            if scope.options.on_kept:
                scope.options.on_kept(failure)
            else:
                say(str(failure.diagnosis))


def attach(error: BaseException, failure: Failure) -> None:
    """Tie a failure to its exception, and add the forward trace as a note and as frames."""
    with contained("attaching the diagnosis"):
        if is_attached(error):
            return
        vars(error)[_ATTRIBUTE] = failure
        lines = str(failure.diagnosis).splitlines()
        if isinstance(error, NonFiniteGradientError):
            lines[0] = "gradpdb:"  # the summary is the exception's own message
        if failure.culprit:
            lines += ["  Forward trace (most recent call last):"]
            lines += [f"  {line}" for line in frames.format_stack(failure.culprit.stack)]
        with suppress(AttributeError, TypeError):  # a frozen exception class
            error.add_note("\n".join(lines))
        splice(error, failure)


def is_attached(error: BaseException) -> bool:
    return _ATTRIBUTE in vars(error)


def failure_of(error: BaseException) -> Failure | None:
    """The failure behind an exception, or behind one that it was raised from."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is each for each in seen):
        if (failure := vars(link).get(_ATTRIBUTE)) is not None:
            return cast(Failure, failure)
        seen.append(link)
        link = link.__cause__
    for backend in list(_backends.values()):
        with contained("explaining an exception"):
            if (failure := backend.explain(error)) is not None:
                attach(error, failure)
                return failure
    return None


def running() -> tuple[Graph, Node] | None:
    """The node whose backward is running in this thread."""
    return next(filter(None, (backend.running() for backend in list(_backends.values()))), None)


def locate(value: object) -> tuple[Graph, Node] | None:
    """The node that made an array, or that an object is."""
    return next(filter(None, (each.locate(value) for each in list(_backends.values()))), None)


def _forget_in_child() -> None:
    """A forked worker is not being debugged: nobody there would show a diagnosis."""
    global _lock
    _lock = threading.RLock()
    for scope in _scopes[::-1]:
        scope.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
