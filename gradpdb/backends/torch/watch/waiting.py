"""A failed step while the prompt is open on it: `model.mending.StoppedStep`."""

from bdb import BdbQuit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ....explain import amend
from ....model import Failure
from ....model.mending import CannotMendError, Edit, Fate, Refusal, Retried, Shown
from ....runtime import reloading
from ..compat import dynamo, script
from . import corrections
from .attempt import Attempt, has_ranks
from .corrections import Baseline, Correction
from .failed_step import FailedStep
from .observer import Halt


class WaitingStep:
    """Making one undoes the step, so that whatever is changed afterwards is the user's doing."""

    def __init__(self, failed: FailedStep, failure: Failure) -> None:
        self.failed, self.number = failed, failed.habits.steps
        self.is_mended = self.resumes = self.is_skipped = False
        #: What a healthy retry returned.
        self.result: object = None
        self._was_repeatable = not failed.is_unproven
        self._intake = failed.before.intake
        self._update_stays = bool(failed.what_stays())
        self._has_ranks = has_ranks()
        self._take_up(failed, failure)

    def _take_up(self, failed: FailedStep, failure: Failure | None) -> None:
        self.failed = failed
        failed.undo(batch=True)
        #: What is typed at the prompt may draw random numbers. Training must not notice.
        self._random = failed.before.random.now()
        if failure is not None:
            self._baseline = Baseline(failure)
            reloading.note_sources(site.stack for site in failure.sites if site is not None)

    @contextmanager
    def offered(self, failure: Failure) -> Iterator[None]:
        """Inside, a prompt that opens on the failure can mend the step."""
        failure.waiting = self
        try:
            yield
        finally:
            failure.waiting = None
            self._random.restore()

    def load_changes(self, shown: Sequence[Shown]) -> list[Edit]:
        if self._has_ranks:
            raise CannotMendError(Refusal.RANKS)
        if self._update_stays:
            raise CannotMendError(Refusal.UPDATE_STAYS)
        edits = self._reload()
        self.failed.undo_the_rest()
        edits += filter(None, map(self._correct, self._baseline.corrections(shown)))
        return list(dict.fromkeys(edits))

    def _reload(self) -> list[Edit]:
        edits = reloading.reload()
        if any(each.fate is Fate.LOADED for each in edits) and dynamo.is_loaded():
            torch.compiler.reset()  # it does not look at the code of all that it has inlined
        return [
            each._replace(fate=Fate.SCRIPTED)
            if each.fate is Fate.LOADED and script.is_compiled(each.file, each.name)
            else each
            for each in edits
        ]

    def _correct(self, correction: Correction) -> Edit | None:
        return corrections.apply(correction, self.failed.step, self._intake.takes)

    def retry(self) -> Retried:
        self.failed.habits.survey_again()
        self._random.restore()
        attempt, error = self._attempt(), None
        try:
            self.result = attempt.run(takes_from=self._intake)
        except Halt:
            pass
        except (Exception, SystemExit, KeyboardInterrupt) as raised:
            error = raised
        else:
            self.is_mended, self._random = True, self._random.now()
            return Retried(was_repeatable=self._was_repeatable)
        is_stopped = isinstance(error, KeyboardInterrupt | BdbQuit)
        failed, failure = attempt.unexplained() if is_stopped else attempt.diagnose(error)
        # It may have ended before it took all that the first run did.
        failed.before.intake.takes += failed.before.intake.again
        self._intake = failed.before.intake
        if failure is not None and failure.finding is not None:
            self._add_context(failure, failed)
        self._take_up(failed, failure)
        return Retried(failure, None if failure else error)

    def _attempt(self) -> Attempt:
        return Attempt(self.failed.step, self.failed.habits, keeps_updates=True)

    def _add_context(self, failure: Failure, failed: FailedStep) -> None:
        assert failure.finding is not None
        amend(failure, step=self.number, remarks=(*failure.finding.remarks, *failed.remarks))

    def skip(self) -> None:
        if self._has_ranks:
            raise CannotMendError(Refusal.RANKS)
        if self.failed.has_bad_weights():
            raise CannotMendError(Refusal.BAD_WEIGHTS)
        self.is_mended = self.is_skipped = True
