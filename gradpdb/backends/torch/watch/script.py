"""`--watch`: watch mode for a script that has no decorator.

The first steps are recorded in full, and show which statements make a step. From then on those
statements are treated as a watched step is. Whenever that cannot be done, recording is on.
"""

import inspect
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.amp import GradScaler

from .... import frames
from ....model import Failure, short_path
from ....runtime import session
from ....runtime.faults import contained, say_once
from ....runtime.options import Options
from ....source import StepStatements
from ..replay.object_state import restore_dict
from . import hooks, verdicts
from .inquiry import Inquiry, deserves_replay
from .loops import Loops, Tripwire, frames_from, runner_of
from .moment import Habits, Moment, Step
from .observer import Halt, Observer, Update

#: This many backward calls are recorded at the start, and again after anything unforeseen.
RECORDED_CALLS = 20


@dataclass
class _Running:
    frame: FrameType
    statements: StepStatements
    step: Step
    before: Moment
    observer: Observer

    def is_on_the_stack(self) -> bool:
        inside = self.frame.f_lineno in self.statements.lines
        return inside and self.frame in frames_from(sys._getframe())


class ScriptWatcher:
    """A `hooks.Listener`. `switch` turns the runner's recording, which is on, off and on."""

    def __init__(self, undo: ExitStack, options: Options, switch: Callable[[bool], None]) -> None:
        self._options, self._switch = options, switch
        self._loops = Loops()
        self._tripwire = Tripwire(self._loops, self._start)
        self._habits = Habits()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._records = True
        #: Recorded backward calls in a row whose statements are known.
        self._known = 0
        self._calls = 0
        self._running: _Running | None = None
        self._scaler: GradScaler | None = None
        self._listening = ExitStack()
        self._listening.enter_context(hooks.listening(self))
        undo.callback(self._close)
        if hasattr(os, "register_at_fork"):  # a loader's workers are forked between two steps
            os.register_at_fork(after_in_child=partial(_close, weakref.ref(self)))

    def _close(self) -> None:
        self._tripwire.disarm()
        self._listening.close()
        self._running = None

    def _record(self, on: bool) -> None:
        if on != self._records:
            self._listening.close()  # its patches lie on top of those of recording
            self._switch(on)
            self._records, self._known = on, 0
            self._listening.enter_context(hooks.listening(self))

    def _arm(self) -> None:
        if not self._records or self._known >= RECORDED_CALLS:
            if (obstacle := self._obstacle()) is None:
                self._tripwire.arm()
            else:
                say_once(f"--watch records every step in full, because {obstacle}")
                self._record(True)

    def _obstacle(self) -> str | None:
        if self._tripwire.is_blocked():
            return "a debugger or a coverage tool is tracing the program"
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return "the program has several ranks; gradpdb.watch() handles those"
        others = [name for name in ("jax", "autograd") if session.FRAMEWORKS[name] in sys.modules]
        return f"the program also uses {others[0]}" if others else None

    def _start(self, frame: FrameType, statements: StepStatements) -> bool:
        """A step is about to begin. False if it is part of one that has begun."""
        running = self._running
        if hooks.current() is not self:
            return False
        if running is not None and running.frame is not frame and running.is_on_the_stack():
            return False
        self._running = None
        self._record(False)
        namespace = frame.f_globals
        own = dict(frame.f_locals) if frame.f_code.co_flags & inspect.CO_OPTIMIZED else None
        variables = [
            (own if own and name in own else namespace, name)
            for name in statements.names
            if name in namespace or (own and name in own)
        ]
        loops = self._loops
        step = Step(
            runner_of(statements, namespace, own),
            (),
            {},
            loops.modules(),
            list(self._optimizers),
            loops.leaves(),
            variables=variables,
        )
        self._habits.steps = self._calls + 1
        before = Moment(step, self._habits)
        observer = Observer(before.parameters, self._options, at_once=True)
        self._running = _Running(frame, statements, step, before, observer)
        return True

    def backward(self, run: Callable[[], Any], roots: Any, settings: dict[str, Any]) -> Any:
        self._tripwire.disarm()
        is_inner = settings["makes_graph"] and not settings["accumulates"]
        self._calls += not is_inner
        try:
            if not self._records:
                return self._watched(run, roots, settings, is_inner)
            if not is_inner:
                self._learn(roots)
            return run()
        finally:
            self._scaler = None
            if not is_inner or self._running is None:
                with contained("waiting for the next step"):
                    self._arm()

    def _learn(self, roots: Any) -> None:
        with contained("finding the training step"):
            self._known = self._known + 1 if self._loops.learn(roots) else 0
            if not self._known and self._calls > RECORDED_CALLS:
                say_once("--watch cannot run this step by itself, so it records every step in full")

    def _watched(
        self, run: Callable[[], Any], roots: Any, settings: dict[str, Any], is_inner: bool
    ) -> Any:
        running = self._running
        if running is not None and not running.is_on_the_stack():
            running = self._running = None
        if running is None:
            return self._unforeseen(run, roots, settings)
        observer = running.observer
        inquiry = Inquiry(running.step, running.before, observer, self._habits)
        if not is_inner and running.frame.f_lineno in running.statements.closing:
            self._running = None
        try:
            results = _observed(observer, run, roots, settings)
        except Exception as error:
            with contained("explaining an exception"):
                if deserves_replay(error) and not session.recording():
                    inquiry.error = error
                    session.attach(error, self._explained(inquiry, running, goes_on=True))
                self._running = None
                self._record(True)
            raise
        if is_inner:
            return results
        if observer.finding is None:
            self._habits.written.update(running.before.lost())
            return results
        failure = None
        with contained("explaining a failed step"):
            failure = self._explained(inquiry, running, self._options.keep_going)
        self._arrived(failure)
        return results

    def _unforeseen(self, run: Callable[[], Any], roots: Any, settings: dict[str, Any]) -> Any:
        """A backward call that the first steps did not have. What follows it is recorded."""
        loops = self._loops
        moment = Moment(Step(run, (), {}, loops.modules(), (), loops.leaves()), Habits())
        observer = Observer(moment.parameters, self._options, at_once=True, checks_inner=True)
        if self._scaler is not None:
            observer.scaled(self._scaler)
        why = "--watch had not seen this backward call before, and could not run its step again"
        try:
            results = _observed(observer, run, roots, settings)
        except Exception as error:
            with contained("explaining an exception"):
                if deserves_replay(error):
                    stack = frames.stack_of_frame(sys._getframe())
                    session.attach(error, verdicts.did_not_return(moment, None, why, stack))
            raise
        finally:
            self._record(True)
        if observer.finding is not None:
            self._arrived(verdicts.did_not_return(moment, observer.finding, why, observer.stack))
        return results

    def _explained(self, inquiry: Inquiry, running: _Running, goes_on: bool) -> Failure:
        failure = inquiry.hold(goes_on, partial(_keep_namespace, running.frame.f_globals))
        lines, file = running.statements.lines, short_path(running.statements.code.co_filename)
        if failure.graph is not None:  # a replay's stacks end at its statements
            callers = frames.stack_of_frame(running.frame.f_back)
            for site in filter(None, {failure.culprit, *failure.sites}):
                site.stack = callers + site.stack
            failure.call = callers + failure.call
        for sentence in inquiry.remarks:
            verdicts.remark(failure, sentence)
        verdicts.remark(
            failure,
            f"--watch ran lines {lines[0]} to {lines[-1]} of {file} again, "
            "and saw nothing before them.",
        )
        return failure

    def _arrived(self, failure: Failure | None) -> None:
        self._running = None
        self._record(True)
        if failure is not None:
            session.arrived(failure)

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        with suppress(TypeError):  # one that cannot be hashed
            self._optimizers.add(optimizer)
        if self._running is not None:
            self._running.observer.updates.append(Update(optimizer))
        if hooks.closure_in(args[1:], kwargs) is None:  # or a step is about to begin in here
            self._tripwire.disarm()

    def after_update(self, optimizer: Any) -> None:
        if self._running is not None:
            self._running.observer.after_update(optimizer)
        with contained("waiting for the next step"):
            self._arm()

    def scaled(self, scaler: GradScaler) -> None:
        self._scaler = scaler
        if self._running is not None:
            self._running.observer.scaled(scaler)

    def before_scaled_update(self, optimizer: Any) -> None:
        self._scaler = None


def _observed(
    observer: Observer, run: Callable[[], Any], roots: Any, settings: dict[str, Any]
) -> Any:
    """The results of the call, even if they are bad: under --keep-going the program gets them."""
    results = []
    with suppress(Halt):
        observer.backward(lambda: results.append(run()) or results[0], roots, settings)  # type: ignore[func-returns-value]
    return results[0]


def _keep_namespace(namespace: dict[str, Any], undo: ExitStack) -> None:
    undo.callback(restore_dict, namespace, dict(namespace))


def _close(reference: "weakref.ref[ScriptWatcher]") -> None:
    if (watcher := reference()) is not None:
        watcher._close()
