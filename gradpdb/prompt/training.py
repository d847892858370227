"""The layer with the commands about training: `params`, `gradcheck`, and `why` for a parameter."""

import sys
from typing import Any

from ..explain import explain, obstacle_words, unfaulted_words
from ..model import Failure, Finding
from ..model.findings.doubts import CannotRerunError
from ..report import norms, text
from ..runtime import backends, session
from .graph import GraphLayer
from .places import CommandError


class TrainingLayer(GraphLayer):
    """Adds the commands that look at more than one step, or at one parameter."""

    def story_of(self, value: Any) -> Failure | None:
        failure, training = super().story_of(value), backends.training()
        if failure is None and training and (finding := training.why_no_gradient(value)):
            return explain(finding)
        return failure

    def do_params(self, arg: str) -> None:
        """params [TEXT]
        Show the loss, and each module's gradient and weight norms, over the last backward calls.
        With TEXT, only the modules whose path contains it.
        """
        failure = self.tour.failure
        history = (failure.history if failure else ()) or session.history()
        if not history:
            raise CommandError("there is no history: no PyTorch backward call has been recorded")
        self.say(*norms.table(history, text.width_of(sys.stdout) or 100, arg))

    def do_gradcheck(self, arg: str) -> None:
        """gradcheck
        Check the backward of this node's custom Function against its forward, on the inputs that
        it had. Nothing is changed by that.
        """
        graph, node = self._node()
        name = node.name.removesuffix("Backward")
        if (training := backends.training()) is None or graph.real(node) is None:
            raise CommandError("gradcheck needs a PyTorch node of a running program")
        try:
            outcome = training.check_backward(graph, node)
        except CannotRerunError as refused:
            why = obstacle_words(refused.obstacle, refused.detail)
            raise CommandError(f"cannot check {name}: {why}") from None
        if isinstance(outcome, Finding):
            diagnosis = explain(outcome).diagnosis
            self.say(diagnosis.summary, *(f"  {step.what}" for step in diagnosis.trail[1:]))
        else:
            self.say(unfaulted_words(outcome, name))
