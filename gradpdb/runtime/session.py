"""What is switched on in this process. Front ends open scopes here; backends report here."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Literal, cast

from .. import frames
from ..explain import explain
from ..model import (
    Failure,
    Finding,
    Framework,
    GradientError,
    Graph,
    History,
    Node,
    NonFiniteGradientError,
    Site,
    ValueHistory,
    is_array,
)
from ..model.findings.doubts import Gap, MissingEvidence
from ..model.findings.values import Arrival, Number
from . import backends, collector, signals, swallowing
from .escapes import numpy_births, plain_values, stops
from .escapes.departures import departures, is_a_librarys_own_inf
from .faults import contained, say
from .options import SILENT, Options
from .splice import splice

_ATTRIBUTE = "_gradpdb_failure"

#: Called after each node has run, with its gradients in the graph. `break_node` sets it.
node_listener: Callable[[Graph, Node], None] | None = None
#: True in a thread that is paused. Backends then record nothing there, and raise nothing.
#: It is plain `False` while no thread is, since every op asks.
pauses: "bool | _Pauses" = False
#: The scopes that `disable()` ends: those of `enable()`, and one that a breakpoint opened.
enabled: list["Scope"] = []

#: Asked about an exception that nothing recorded explains. `--watch` runs its step again.
explain_unrecorded: Callable[[BaseException], Finding | None] | None = None
#: Asked when a program has ended well, for a failure whose verdict a backend has postponed.
last_checks: list[Callable[[], Finding | None]] = []

_lock, _pause_lock = threading.RLock(), threading.RLock()
_scopes: list["Scope"] = []
_undo = ExitStack()
_ignoring: ContextVar[bool] = ContextVar("gradpdb_ignoring", default=False)


class Scope:
    """Recording is on, for the whole process, while any scope is open."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.thread = threading.get_ident()
        self.reported: set[object] = set()
        try:
            with signals.held_back(), _lock:
                self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        _scopes.append(self)
        frames.store.budget.resize(self.options.budget)
        if len(_scopes) == 1:
            collector.install(_undo)
            numpy_births.listen(_undo, lambda: bool(pauses))
            _undo.callback(departures.clear)
            _undo.callback(swallowing.flush)
            backends.install_when_imported(_undo)
        for backend in backends.installed():
            with contained("switching recording on in a thread"):
                backend.enter_thread()
        _configure()

    def close(self, error: BaseException | None = None) -> None:
        """Leave the scope. If `error` is a failure, its graph keeps its locals for the prompt."""
        try:
            self._close(error)
        except BaseException:  # a signal's, which may have come before they were held back
            self._close(None)
            raise

    def _close(self, error: BaseException | None) -> None:
        global node_listener
        with _lock:
            if self not in _scopes:
                return
            # First, while the evidence is there: an exception may be due to a bad value.
            failed = error is not None and failure_of(error) is not None
        with signals.held_back(), _lock:
            if self not in _scopes:
                return
            _scopes.remove(self)
            if _scopes:
                frames.store.budget.resize(_scopes[-1].options.budget)
                _configure()
                if all(scope.thread != threading.get_ident() for scope in _scopes):
                    for backend in backends.installed():
                        with contained("switching recording off in a thread"):
                            backend.leave_thread()
                return
            node_listener = None
            with contained("switching off"):
                _undo.close()
            with contained("releasing frames"):
                frames.store.clear(keep_locals=failed)


def _configure() -> None:
    for backend in backends.installed():
        with contained("switching checks on or off"):
            backend.configure()


#: Watch mode asks for these at every backward call, so they are made once.
_UNRECORDED = Options(check="none")


def _scope() -> Scope | None:
    scopes = _scopes[::-1]
    thread = threading.get_ident()
    return next((scope for scope in scopes if scope.thread == thread), next(iter(scopes), None))


def recording() -> bool:
    return bool(_scopes)


def options() -> Options:
    """Those of this thread's innermost scope, or else of the newest scope of any thread."""
    scope = _scope() if _scopes else None
    return scope.options if scope else _UNRECORDED


def ignoring() -> bool:
    return _ignoring.get() or ignored_module() is not None


def ignored_module() -> str | None:
    """One of the modules that handle bad values themselves, if its code is on this stack."""
    loaded = list(filter(sys.modules.__contains__, options().ignore))
    frame = sys._getframe().f_back if loaded else None
    while frame is not None:
        module = f"{frame.f_globals.get('__name__')}."
        for name in loaded:
            if module.startswith(f"{name}."):
                return name
        frame = frame.f_back
    return None


@contextmanager
def ignored() -> Iterator[None]:
    token = _ignoring.set(True)
    try:
        yield
    finally:
        _ignoring.reset(token)


class _Pauses(list[int | None]):
    """The threads that are paused, once for each reason. None stands for all threads."""

    def __bool__(self) -> bool:
        return None in self or threading.get_ident() in self


_pauses = _Pauses()


@contextmanager
def paused(everywhere: bool = False) -> Iterator[None]:
    """In this thread. A prompt pauses `everywhere`, so that what it shows stays as it is."""
    global pauses
    who = None if everywhere else threading.get_ident()
    with _pause_lock:
        _pauses.append(who)
        pauses = _pauses
    try:
        yield
    finally:
        with _pause_lock:
            _pauses.remove(who)
            pauses = _pauses if len(_pauses) else False


@contextmanager
def resumed() -> Iterator[None]:
    """At a prompt: run some of the program as if no prompt were open."""
    global pauses
    with _pause_lock:
        held = [who for who in _pauses if who in (None, threading.get_ident())]
        for who in held:
            _pauses.remove(who)
        pauses = _pauses if len(_pauses) else False
    try:
        yield
    finally:
        with _pause_lock:
            _pauses.extend(held)
            pauses = _pauses if len(_pauses) else False


def arrived(finding: Finding) -> None:
    """One of the checks has failed: raise, or report it and go on."""
    scope = _scope()
    raises = scope is None or not scope.options.keep_going
    way_on: Literal["keep-going"] | None = None
    if raises and isinstance(finding.symptom, Arrival):
        way_on = "keep-going"
    if (failure := _explained(replace(finding, way_on=way_on))) is None:
        return
    if raises or scope is None:
        error = error_for(failure)
        attach_failure(error, failure)
        if scope is not None:
            swallowing.expect(error, failure, scope.reported)
        try:
            raise error
        finally:
            del error, failure, finding  # this frame is in the traceback: no cycle through it
    culprit = failure.diagnosis.culprit
    line = (culprit.file, culprit.line) if culprit else None
    if line not in scope.reported:
        scope.reported.add(line)
        with contained("reporting a failure"), paused():
            failure.history = history()
            if scope.options.on_kept:
                scope.options.on_kept(failure)
            else:
                say(str(failure.diagnosis))


def error_for(failure: Failure) -> GradientError:
    """What gradpdb raises for a failure that the framework let pass."""
    cls = GradientError if failure.diagnosis.kind in SILENT else NonFiniteGradientError
    return cls(failure.diagnosis.summary)


def finish() -> None:
    """The program or the block has ended well. It raises for a failure that waited for that."""
    finding = None
    with contained("ending the checks"):
        if "no-gradient" in options().checks and (training := backends.training()) is not None:
            finding = training.unfinished()
        for check in last_checks:
            finding = finding or check()
    if finding is not None:
        arrived(finding)


def history() -> History:
    with contained("reading the history of norms"):
        if (training := backends.training()) is not None:
            return training.history()
    return ()


def _explained(finding: Finding) -> Failure | None:
    with contained("putting a diagnosis into words"):
        return explain(finding)
    return None


def attach(error: BaseException, finding: Finding) -> None:
    """The finding explains an exception that the framework or the program has raised."""
    if not is_attached(error) and (failure := _explained(finding)) is not None:
        attach_failure(error, failure)


def attach_failure(error: BaseException, failure: Failure) -> None:
    """Tie a failure to its exception, and add the forward trace as a note and as frames."""
    with contained("attaching the diagnosis"):
        if is_attached(error):
            return
        vars(error)[_ATTRIBUTE] = failure
        failure.history = failure.history or history()
        lines = str(failure.diagnosis).splitlines()
        if isinstance(error, GradientError):
            lines[0] = "gradpdb:"  # the summary is the exception's own message
        if failure.culprit:
            lines += ["  Forward trace (most recent call last):"]
            lines += [f"  {line}" for line in frames.format_stack(failure.culprit.stack)]
        with suppress(AttributeError, TypeError):  # a frozen exception class
            error.add_note("\n".join(lines))
        splice(error, failure)


def is_attached(error: BaseException) -> bool:
    return _ATTRIBUTE in vars(error)


def chain(error: BaseException) -> list[BaseException]:
    """The exception, then those it was raised from, raised during, or groups together."""
    found, seen = [error], {id(error)}
    for each in found:
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for link in (each.__cause__, *members, each.__context__):
            if link is not None and id(link) not in seen:
                seen.add(id(link))
                found.append(link)
    return found


def failure_of(error: BaseException) -> Failure | None:
    """The failure that an exception is, or that the program turned into it."""
    errors = chain(error)
    for each in errors:
        if is_attached(each):
            swallowing.cancel(each)
            return cast(Failure, vars(each)[_ATTRIBUTE])
    for each in errors:
        with contained("explaining an exception"):
            if (finding := _finding_of(each)) is not None:
                attach(each, finding)
                return cast(Failure | None, vars(each).get(_ATTRIBUTE))
    return None


def _finding_of(error: BaseException) -> Finding | None:
    if not backends.installed():
        return None if explain_unrecorded is None else explain_unrecorded(error)
    findings = (backend.explain(error) for backend in backends.installed())
    return next(filter(None, findings), None) or stops.finding_of(error)


def why(value: object) -> Failure | None:
    """The story of a number's or an array's NaN or inf. None if it is finite."""
    if not (is_array(value) or isinstance(value, int | complex) or plain_values.is_numpy(value)):
        raise TypeError(f"why() takes a tensor, an array or a number, not {type(value).__name__}")
    if (number := plain_values.bad_number(value)) is None:
        return None
    arrival = Arrival(place="question", value=number)
    if not backends.installed():
        doubt, framework = MissingEvidence(Gap.NOT_RECORDING), Framework("none", "np", True)
    elif (finding := stops.finding_of_value(value, arrival)) is not None:
        return explain(finding)
    else:
        doubt, framework = MissingEvidence(Gap.NO_OP_MADE_IT), backends.any_framework()
    return explain(
        Finding(framework=framework, kind="forward-nonfinite", symptom=arrival, doubt=doubt)
    )


def departed(history: ValueHistory, value: Number, way: str) -> None:
    """A bad value is about to leave the framework, by a way that `Arrival.detail` can name."""
    finding = None
    with contained("noting a value that leaves"):
        if way != "integer":
            departures.note(history, value, way)
        if "output" in options().checks and history.is_made and not ignoring():
            site = Site(frames.stack_of_frame(sys._getframe()))
            if way != "integer" or not is_a_librarys_own_inf(history, value, site.stack):
                arrival = Arrival(place="departure", value=value, site=site, detail=way)
                finding = history.finding(arrival)
    if finding is not None:
        arrived(finding)


def running() -> tuple[Graph, Node] | None:
    """The node whose backward is running in this thread."""
    return next(filter(None, (backend.running() for backend in backends.installed())), None)


def locate(value: object, near: Sequence[object] = ()) -> tuple[Graph, Node] | None:
    """The node that made an array, or that an object is. See `Backend.locate`."""
    return next(filter(None, (each.locate(value, near) for each in backends.installed())), None)


def _forget_in_child() -> None:
    """A forked worker is not being debugged: nobody there would show a diagnosis."""
    global _lock, _pause_lock
    _lock, _pause_lock = threading.RLock(), threading.RLock()
    for scope in _scopes[::-1]:
        scope.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
