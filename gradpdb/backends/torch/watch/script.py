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
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.amp import GradScaler

from .... import frames
from ....model import Finding
from ....model.findings.doubts import UnforeseenBackward
from ....model.findings.remarks import ReplayedLines
from ....runtime import backends, session
from ....runtime.faults import contained, say_once
from ....runtime.options import Options
from ....runtime.patching import patch
from ....source import StepStatements
from .. import FRAMEWORK
from ..compat.autodiff import BackwardCall
from ..replay.object_state import restore_dict
from . import findings, hooks
from .failed_step import FailedStep, deserves_replay
from .loops import Loops, Tripwire, frames_from, runner_of
from .observer import Halt, Observer, Update
from .step_state import Habits, StepState, TrainingStep

#: This many backward calls are recorded at the start, and again after anything unforeseen.
RECORDED_CALLS = 20


@dataclass
class _Running:
    """A step of the script that has begun, with what a replay of it would need."""

    frame: FrameType
    statements: StepStatements
    step: TrainingStep
    before: StepState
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
        patch(undo, session, "explain_unrecorded", self._stopped)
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
        others = [name for name in backends.imported() if name != FRAMEWORK.name]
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
        step = TrainingStep(
            runner_of(statements, namespace, own),
            (),
            {},
            loops.modules(),
            list(self._optimizers),
            loops.leaves(),
            variables=variables,
        )
        self._habits.steps = self._calls + 1
        before = StepState(step, self._habits)
        observer = Observer(before.parameters, self._options, at_once=True)
        self._running = _Running(frame, statements, step, before, observer)
        return True

    def backward(self, call: BackwardCall, run: Callable[[], Any]) -> Any:
        self._tripwire.disarm()
        is_inner = call.makes_graph and not call.accumulates
        self._calls += not is_inner
        try:
            if not self._records:
                return self._watched(call, run, is_inner)
            if not is_inner:
                self._learn(call.roots)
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

    def _watched(self, call: BackwardCall, run: Callable[[], Any], is_inner: bool) -> Any:
        running = self._running
        if running is not None and not running.is_on_the_stack():
            running = self._running = None
        if running is None:
            return self._unforeseen(call, run)
        observer = running.observer
        failed = FailedStep(running.step, running.before, observer, self._habits)
        if not is_inner and running.frame.f_lineno in running.statements.closing:
            self._running = None
        try:
            results = _observed(observer, call, run)
        except Exception as error:
            with contained("explaining an exception"):
                if deserves_replay(error) and not session.recording():
                    failed.error = error
                    session.attach(error, self._explained(failed, running, goes_on=True))
                self._running = None
                self._record(True)
            raise
        if is_inner:
            return results
        if observer.alarm is None:
            self._habits.written.update(running.before.lost())
            return results
        finding = None
        with contained("explaining a failed step"):
            finding = self._explained(failed, running, self._options.keep_going)
        self._arrived(finding)
        return results

    def _unforeseen(self, call: BackwardCall, run: Callable[[], Any]) -> Any:
        """A backward call that the first steps did not have. What follows it is recorded."""
        loops = self._loops
        state = StepState(TrainingStep(run, (), {}, loops.modules(), (), loops.leaves()), Habits())
        observer = Observer(state.parameters, self._options, at_once=True, checks_inner=True)
        if self._scaler is not None:
            observer.scaled(self._scaler)
        doubt = UnforeseenBackward()
        try:
            results = _observed(observer, call, run)
        except Exception as error:
            with contained("explaining an exception"):
                if deserves_replay(error):
                    stack = frames.stack_of_frame(sys._getframe())
                    session.attach(error, findings.unexplained(state, None, doubt, stack))
            raise
        finally:
            self._record(True)
        if observer.alarm is not None:
            self._arrived(findings.unexplained(state, observer.alarm, doubt, observer.stack))
        return results

    def _explained(self, failed: FailedStep, running: _Running, goes_on: bool) -> Finding:
        found = failed.diagnose(goes_on, partial(_keep_namespace, running.frame.f_globals))
        return self._in_script(found, failed, running)

    def _stopped(self, error: BaseException) -> Finding | None:
        """The script has raised or exited between the start of a step and its backward call."""
        running, self._running = self._running, None
        entries = frames.entries_of(error.__traceback__)
        if running is None or not deserves_replay(error):
            return None
        if not any(
            e.tb_frame is running.frame and e.tb_lineno in running.statements.lines for e in entries
        ):
            return None
        self._tripwire.disarm()
        failed = FailedStep(running.step, running.before, running.observer, self._habits)
        found = failed.diagnose_stop(error, partial(_keep_namespace, running.frame.f_globals))
        return None if found is None else self._in_script(found, failed, running)

    def _in_script(self, found: Finding, failed: FailedStep, running: _Running) -> Finding:
        call, statements = found.call, running.statements
        if found.graph is not None:  # a replay's stacks end at its statements
            callers = frames.stack_of_frame(running.frame.f_back)
            for site in found.sites():
                site.stack = callers + site.stack
            call = callers + call
        replayed = ReplayedLines(statements.code.co_filename, statements.lines)
        return replace(found, call=call, remarks=(*found.remarks, *failed.remarks, replayed))

    def _arrived(self, finding: Finding | None) -> None:
        self._running = None
        self._record(True)
        if finding is not None:
            session.arrived(finding)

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


def _observed(observer: Observer, call: BackwardCall, run: Callable[[], Any]) -> Any:
    """The results of the call, even if they are bad: under --keep-going the program gets them."""
    results = []

    def run_and_keep() -> Any:
        results.append(run())
        return results[0]

    with suppress(Halt):
        observer.backward(call, run_and_keep)
    return results[0]


def _keep_namespace(namespace: dict[str, Any], undo: ExitStack) -> None:
    undo.callback(restore_dict, namespace, dict(namespace))


def _close(reference: "weakref.ref[ScriptWatcher]") -> None:
    if (watcher := reference()) is not None:
        watcher._close()
