"""The layer that mends a step which watch mode has stopped: `retry`, `skip`, and going on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import frames
from ..model import short_path
from ..model.mending import CannotMendError, Edit, Fate, Refusal, Shown, StoppedStep
from ..report import text
from ..runtime import ranks, session
from .fake_frames import is_duck
from .places import CommandError, Tour
from .running import RunningLayer
from .values import exception_text

_FATES = {
    Fate.LOADED: "Loaded {name} ({place}).",
    Fate.USED: "Using your {name}.",
    Fate.CONSTRUCTOR: (
        "Not applied: {name} ({place}) is for objects that are yet to be made. Set the attribute "
        "here, as in self.eps = 1e-6, and retry."
    ),
    Fate.RUNNING: "Not applied: {place}. {name} is running, and that call keeps its old code.",
    Fate.ALREADY_RUN: (
        "Not applied: {place}. Outside functions, only imports, definitions and constants are "
        "loaded."
    ),
    Fate.NEW_FREE_VARIABLE: (
        "Not applied: {name} ({place}). A live closure cannot gain or lose {detail}: use a global, "
        "or write the value out."
    ),
    Fate.DECORATORS: "Not applied: the decorators of {name} ({place}), which have run already.",
    Fate.SCRIPTED: (
        "Not applied: {name} ({place}) where TorchScript has compiled it. That copy stays as it "
        "was."
    ),
    Fate.NOT_FOUND: "Not applied: {name} is no longer in {file}, so it stays as it was.",
    Fate.RAISED: "Not applied: {name} ({place}) raised {detail}.",
    Fate.COMPUTED: "Not applied: your {name}. The step computes that anew: edit the line instead.",
    Fate.COPY: (
        "Not applied: your {name}. The prompt shows a copy of it, and the step makes its own anew "
        "or has several like it: edit the code instead."
    ),
}
_REFUSALS = {
    Refusal.RANKS: (
        "this job has several ranks, and the others would not take part. To drop bad batches on "
        'all ranks together, use gradpdb.watch(..., on_failure="skip")'
    ),
    Refusal.BAD_WEIGHTS: "the weights were bad before this step, so no other batch would do better",
    Refusal.UPDATE_STAYS: (
        "the step had made an update that could not be undone, and would make it twice; `skip` "
        "drops the rest of it"
    ),
    Refusal.STEP_NOT_FOUND: (
        "the step's statements are not to be found in the edited file; leave them in the same loop "
        "or function"
    ),
    Refusal.LOOP_HAS_NEW_EXIT: (
        "line {line} leaves the running loop. An edited loop can do that only with a `break` or a "
        "`return` that it had before, under nothing but `if`"
    ),
}
_NO_STEP = (
    'no step is waiting here. One is with gradpdb.watch(..., on_failure="prompt"), and with '
    "--watch from its second step on"
)


class MendingLayer(RunningLayer):
    """Adds the commands for a training step that waits."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.waiting: StoppedStep | None = None
        self._warns_before_ending = False

    @contextmanager
    def _mending(self, command: str) -> Iterator[StoppedStep]:
        step = self.waiting
        try:
            if step is None:
                if ranks.current_job() is not None:
                    raise CannotMendError(Refusal.RANKS)
                raise CommandError(f"cannot {command}: {_NO_STEP}")
            if step.is_mended:
                raise CommandError(f"step {step.number} is over: `continue` resumes training")
            self._warns_before_ending = True
            yield step
        except CannotMendError as refused:
            why = _REFUSALS[refused.refusal].format(line=refused.line)
            raise CommandError(f"cannot {command}: {why}") from None

    def do_retry(self, arg: str) -> None:
        """retry
        In watch mode, run the bad step again with the source as it is now.
        It has the same batch, weights and random numbers, and what you have assigned here.
        If it is healthy, `continue` resumes training.
        """
        with self._mending("retry") as step:
            self._load_changes(step)
            self.sources.unpin()
            with session.resumed():
                result = step.retry()
        if result.failure is not None:
            text.show(result.failure)
            self.say(f"Step {step.number} fails again, and is undone.")
            self.tour, self.snapshots = Tour.of_failure(result.failure), {}
            self.enter(self.tour.home)
        elif result.error is not None:
            self.say(*_trace_of(result.error), exception_text(result.error))
            self.say(f"Step {step.number} raised that, and is undone.")
        else:
            self.say(f"Step {step.number} is healthy now. `continue` resumes training.")
            if not result.was_repeatable:
                self.say("Its failure could not be repeated before either, so that proves no fix.")

    def do_skip(self, arg: str) -> None:
        """skip
        In watch mode, drop the batch of the bad step.
        `continue` then resumes training. Edited files are not loaded.
        """
        with self._mending("skip") as step:
            step.skip()
        self.say(f"Step {step.number} is dropped. `continue` resumes training.")

    def _load_changes(self, step: StoppedStep) -> None:
        shown: dict[int, Shown] = {
            id(frame): (frame.frame, frame.f_locals)
            for place in self.tour.places()
            for frame, _ in place.entries
            if is_duck(frame)
        }
        try:
            changes = step.load_changes(list(shown.values()))
        except SyntaxError as error:
            place = short_path(error.filename or "") + (f":{error.lineno}" if error.lineno else "")
            raise CommandError(
                f"{place}: {type(error).__name__}: {error.msg}. Nothing was loaded or run."
            ) from None
        self.say(*(map(_sentence, changes) if changes else ["No file has changed."]))

    def do_continue(self, arg: str) -> Any:
        """c(ont(inue))
        Leave the prompt, and let a program that is still running go on.
        """
        if (step := self.waiting) is not None:
            if not step.is_mended and self._warns_before_ending and self.attended:
                self._warns_before_ending = False
                raise CommandError(
                    f"step {step.number} has not been mended: `retry` or `skip` it. Another "
                    "`continue` raises its error"
                )
            step.resumes = step.is_mended
        return super().do_continue(arg)

    do_c = do_cont = do_continue

    def _refuse_stepping(self) -> None:
        if self.waiting is not None and self.waiting.is_mended:
            raise CommandError("`continue` resumes training, and `quit` ends it")

    def set_step(self) -> None:
        self._refuse_stepping()
        super().set_step()

    def set_next(self, frame: Any) -> None:
        self._refuse_stepping()
        super().set_next(frame)

    def set_return(self, frame: Any) -> None:
        self._refuse_stepping()
        super().set_return(frame)

    def set_until(self, frame: Any, lineno: int | None = None) -> None:
        self._refuse_stepping()
        super().set_until(frame, lineno)


def _sentence(edit: Edit) -> str:
    file = short_path(edit.file)
    place = f"{file}:{edit.line}"
    return _FATES[edit.fate].format(name=edit.name, file=file, place=place, detail=edit.detail)


def _trace_of(error: BaseException) -> list[str]:
    return frames.format_stack(frames.stack_of_traceback(error.__traceback__))
