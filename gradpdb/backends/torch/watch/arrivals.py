"""The failure that recording finds in one run of a step, which goes on past it."""

import dataclasses

from ....model import Failure, Finding
from ....model.findings.values import Arrival
from ....runtime import session
from ....runtime.options import Options


class Arrivals:
    """Recording is on from when this is made until it is closed."""

    def __init__(self, options: Options) -> None:
        self.finding: Finding | None = None
        #: Whether the running backward call gives the step's gradients, and no inner derivative.
        self.is_final = False
        self._is_tentative = False
        kept = dataclasses.replace(options, keep_going=True, on_kept=self._arrived)
        self._scope = session.Scope(kept)

    def _arrived(self, failure: Failure) -> None:
        """A bad result of `grad` may yet be masked: then a later arrival has another culprit."""
        if self.finding is None or (self._is_tentative and failure.culprit is not None):
            self.finding, self._is_tentative = failure.finding, not self.is_final

    def undeniable(self) -> Finding | None:
        """The finding, if it is one that finite gradients do not put right."""
        symptom = None if self.finding is None else self.finding.symptom
        is_denied = isinstance(symptom, Arrival) and symptom.place != "departure"
        return None if is_denied else self.finding

    def forget(self) -> None:
        """The step has dealt with what arrived so far."""
        self.finding = None
        self._scope.reported.clear()

    def close(self, ending: BaseException | None = None) -> None:
        if self.finding is not None:
            ending = RuntimeError()  # with a failure on it, the graph keeps its locals
            session.attach(ending, self.finding)
        self._scope.close(ending)
