"""`--watch`: watch mode for a script that has no decorator.

The first steps are recorded in full, and show which statements make a step. From then on those
statements are treated as a watched step is. Whenever that cannot be done, recording is on.
"""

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
from ....model import Finding
from ....model.findings.doubts import SpoiledOutsideStep, UnforeseenBackward
from ....runtime import backends, reloading, session
from ....runtime.faults import contained, say_once
from ....runtime.options import SILENT, Options
from ....runtime.patching import patch
from ....runtime.tripwire import Tripwire
from ....source import StepStatements
from .. import FRAMEWORK
from ..compat import dynamo, memory
from ..compat.autodiff import BackwardCall
from ..compat.saved import unpack_guard
from ..compat.training import closure_in, parameters_of
from ..replay.named import resized_by
from ..training.state import current, using
from . import findings, hooks
from .batches import Batches
from .failed_step import FailedStep, deserves_replay
from .habits import Habits
from .loops import Loops
from .observer import Halt, Observer, Update
from .script_failures import ScriptFailures, Stop
from .script_step import ScriptStep, in_script
from .silent_checks import SilentChecks
from .step import TrainingStep
from .step_state import StepParts, StepState
from .undo import Undo

#: This many backward calls are recorded at the start, and again after anything unforeseen.
RECORDED_CALLS = 20


@dataclass
class _Running:
    """A step of the script that has begun, with what a replay of it would need."""

    step: ScriptStep
    before: StepState
    observer: Observer
    #: Closed when the step has ended.
    listening: ExitStack


class ScriptWatcher:
    """A `hooks.Listener`. `switch` turns the runner's recording, which is on, off and on.

    With `stop`, a failure opens the prompt where it is found, so that the step can be mended.
    """

    def __init__(
        self, undo: ExitStack, options: Options, switch: Callable[[bool], None], stop: Stop | None
    ) -> None:
        self._options, self._switch = options, switch
        self._stop = None if options.keep_going else stop
        self._until_next_step = ExitStack()
        self._tripwire = Tripwire(self._start, dynamo.hide)
        self._loops, self._batches = Loops(self._tripwire, RECORDED_CALLS), Batches()
        self._silent = None
        if not options.checks.isdisjoint(SILENT):
            self._silent = SilentChecks(options, judges_recorded=False)
            undo.enter_context(using(self._silent.training))
            undo.enter_context(unpack_guard)
        self._habits = Habits(self._stop is not None, self._silent)
        self._failures = ScriptFailures(
            stop=self._stop,
            tripwire=self._tripwire,
            until_next_step=self._until_next_step,
            start_recording=partial(self._record, True),
            learn_anew=self._learn_anew,
            recorded_calls=RECORDED_CALLS,
        )
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._records = True
        #: Recorded backward calls in a row whose statements are known.
        self._known = 0
        self._calls = 0
        self._running: _Running | None = None
        #: The scaler of the backward call to come, and whether one is making an update.
        self._scaler: GradScaler | None = None
        self._scaler_updates = False
        #: The ids and versions of the gradients that the last check found finite. None if a bad
        #: value may be meant.
        self._checked: set[tuple[int, int]] | None = None
        self._listening = ExitStack()
        self._listen()
        undo.callback(self._close)
        patch(undo, session, "explain_unrecorded", self._stopped)
        if hasattr(os, "register_at_fork"):  # a loader's workers are forked between two steps
            os.register_at_fork(after_in_child=partial(_close, weakref.ref(self)))

    def _listen(self) -> None:
        self._listening.enter_context(hooks.listening(self))
        self._batches.follow(self._listening)

    def _close(self) -> None:
        self._tripwire.close()
        self._end_step()
        self._until_next_step.close()
        self._listening.close()

    def _record(self, on: bool) -> None:
        if on != self._records:
            self._until_next_step.close()
            self._listening.close()  # its patches lie on top of those of recording
            self._switch(on)
            self._records, self._known, self._checked = on, 0, None
            self._listen()

    def _arm(self) -> None:
        with contained("waiting for the next step"):
            if self._records and self._known < RECORDED_CALLS and self._stop is None:
                return
            if (obstacle := self._obstacle()) is None:
                self._tripwire.arm(self._records)
                return
            self._tripwire.keep_diverting()
            if not self._records or self._known >= RECORDED_CALLS:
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
        running, loops, habits = self._running, self._loops, self._habits
        if hooks.current() is not self:
            return False
        if running and running.step.frame is not frame and running.step.is_on_the_stack():
            return False
        del running
        self._end_step(went_well=True)
        self._until_next_step.close()
        if self._records and self._known >= RECORDED_CALLS and not current().is_undecided():
            self._record(False)
            loops.drop_abandoned(self._optimizers)
        step = ScriptStep.at(
            frame,
            statements,
            list(self._optimizers),
            models=loops.modules(),
            tensors=loops.leaves(),
            mark_batch=self._batches.mark,
        )
        habits.steps = self._calls + 1
        habits.resized |= resized_by(statements.code)
        before = StepState(step, habits)
        # A recording makes its own checks.
        observer = Observer(before.parameters, self._options, at_once=not self._records)
        if not self._records:
            observer.on_first_check, observer.silent = before.before_first_update, self._silent
        if self._stop is not None:
            observer.undo = Undo(before.parameters, habits.midway, always=self._records)
        self._running = _Running(step, before, observer, ExitStack())
        self._running.listening.enter_context(before.intake.listening())
        return True

    def _end_step(self, went_well: bool = False) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.listening.close()
            if went_well:
                with contained("learning from a step"):
                    running.before.went_well()

    def _current(self) -> _Running | None:
        if self._running is not None and not self._running.step.is_on_the_stack():
            self._end_step(went_well=True)
        return self._running

    def _end_if_over(self, running: _Running) -> None:
        if running.step.frame.f_lineno in running.step.statements.closing:
            self._end_step(went_well=True)

    def backward(self, call: BackwardCall, run: Callable[[], Any]) -> Any:
        self._tripwire.disarm()
        is_inner = call.makes_graph and not call.accumulates
        self._calls += not is_inner
        try:
            if not self._records:
                return self._watched(call, run, is_inner)
            if not is_inner:
                self._learn(call.roots)
            return run() if self._current() is None else self._watched(call, run, is_inner)
        finally:
            self._scaler, self._scaler_updates = None, False
            if not is_inner or self._running is None:
                self._arm()

    def _learn(self, roots: Any) -> None:
        with contained("finding the training step"):
            if self._stop is not None:
                reloading.note_sources()
            self._known = self._known + 1 if self._loops.learn(roots) else 0
            if not self._known and self._calls > RECORDED_CALLS:
                say_once("--watch cannot run this step by itself, so it records every step in full")

    def _watched(self, call: BackwardCall, run: Callable[[], Any], is_inner: bool) -> Any:
        if (running := self._current()) is None:
            return self._unforeseen(call, run)
        results = error = None
        try:
            results = _observed(running.observer, call, run)
        except Exception as raised:
            error = raised
        if error is not None or running.observer.alarm is not None:
            try:
                return self._failed(running, error, call, results)
            finally:
                del running, error  # this frame is in the traceback
        if not is_inner:
            self._note_gradients(running.before.parameters)
            self._end_if_over(running)
        return results

    def _note_gradients(self, parameters: list[torch.Tensor]) -> None:
        """On the CPU they are checked again anyway, since a write through `.data` shows nowhere."""
        on_device = (each for each in parameters if not each.is_cpu)
        self._checked = None if session.ignoring() else _stamps(on_device)

    def _unforeseen(self, call: BackwardCall, run: Callable[[], Any]) -> Any:
        """A backward call that the first steps did not have. What follows it is recorded."""
        parts = self._parts()
        observer = Observer(parts.parameters, self._options, at_once=True, checks_inner=True)
        if self._scaler is not None:
            observer.scaled(self._scaler)
        doubt = UnforeseenBackward()
        try:
            results = _observed(observer, call, run)
        except Exception as error:
            with contained("explaining an exception"):
                if deserves_replay(error):
                    stack = frames.stack_of_frame(sys._getframe())
                    session.attach(error, findings.unexplained(parts, None, doubt, stack))
            raise
        finally:
            self._record(True)
        if observer.alarm is not None:
            session.arrived(findings.unexplained(parts, observer.alarm, doubt, observer.stack))
        return results

    def _parts(self) -> StepParts:
        loops = self._loops
        return StepParts(TrainingStep(print, (), {}, loops.modules(), (), loops.leaves()), Habits())

    def _failed(
        self,
        running: _Running,
        error: BaseException | None = None,
        call: BackwardCall | None = None,
        results: Any = None,
    ) -> Any:
        """In a backward call, or else before an update. Returns the results to go on with."""
        self._end_step()
        failed = FailedStep(running.step, running.before, running.observer, self._habits, error)
        try:
            return self._failures.deal_with(failed, call, results)
        finally:
            del running, error, failed  # this frame is in the traceback

    def _learn_anew(self) -> None:
        self._loops.forget()
        self._known = 0

    def _stopped(self, error: BaseException) -> Finding | None:
        """The script has raised or exited between the start of a step and its end."""
        running = self._running
        self._end_step()
        if running is None or not deserves_replay(error):
            return None
        step, entries = running.step, frames.entries_of(error.__traceback__)
        if not any(
            e.tb_frame is step.frame and e.tb_lineno in step.statements.lines for e in entries
        ):
            return None
        self._tripwire.disarm()
        failed = FailedStep(step, running.before, running.observer, self._habits)
        found = failed.diagnose_stop(error, step.shorter())
        return None if found is None else in_script(found, failed)

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        with suppress(TypeError):  # one that cannot be hashed
            self._optimizers.add(optimizer)
        if closure_in(args[1:], kwargs) is None:  # or a step is about to begin in here
            self._tripwire.disarm()
            # A scaler deals with overflows itself, and backward's check has seen its scale.
            if not self._scaler_updates:
                self._check_update(optimizer)
            if self._silent is not None and not self._records:
                self._check_for_spike(optimizer)
        if self._running is not None:
            observer = self._running.observer
            observer.updates.append(Update(optimizer))
            if observer.undo is not None and self._running.step.has_more_to_do():
                with contained("keeping the weights"):
                    observer.undo.before_update(optimizer)

    def _check_update(self, optimizer: Any) -> None:
        """A line since the backward call may have spoiled the gradients."""
        if self._records:
            with contained("finding the training step"):
                self._loops.learn_update()
            return
        self._current()
        if self._checked is not None and not _stamps(parameters_of(optimizer)) <= self._checked:
            self._look(lambda observer: observer.gate(optimizer))

    def _check_for_spike(self, optimizer: Any) -> None:

        def check(observer: Observer) -> None:
            observer.silent = self._silent
            observer.look_for_silent(optimizer)
            observer.gate()

        self._look(check)

    def _look(self, check: Callable[[Observer], None]) -> None:
        """At an update, which may be inside the running step or outside any."""
        running = self._current()
        is_inside = running is not None and running.observer.passes > 0
        observer = running.observer if running and is_inside else Observer([], self._options)
        with suppress(Halt):
            check(observer)
        if running is not None and is_inside and observer.alarm is not None:
            self._failed(running)
        elif observer.alarm is not None:
            self._record(True)
            doubt = SpoiledOutsideStep()
            session.arrived(
                findings.unexplained(self._parts(), observer.alarm, doubt, observer.stack)
            )

    def after_update(self, optimizer: Any) -> None:
        if (running := self._running) is not None:
            running.observer.after_update(optimizer)
            self._end_if_over(running)
        self._arm()

    def scaled(self, scaler: GradScaler) -> None:
        self._scaler = scaler
        if self._running is not None:
            self._running.observer.scaled(scaler)

    def before_scaled_update(self, optimizer: Any) -> None:
        self._scaler, self._scaler_updates = None, True


def _stamps(parameters: Any) -> set[tuple[int, int]]:
    gradients = (each.grad for each in parameters)
    return {(id(each), memory.version(each)) for each in gradients if each is not None}


def _observed(observer: Observer, call: BackwardCall, run: Callable[[], Any]) -> Any:
    """The results of the call, even if they are bad: under --keep-going the program gets them."""
    results = []

    def run_and_keep() -> Any:
        results.append(run())
        return results[0]

    with suppress(Halt):
        observer.backward(call, run_and_keep)
    return results[0]


def _close(reference: "weakref.ref[ScriptWatcher]") -> None:
    if (watcher := reference()) is not None:
        watcher._close()
