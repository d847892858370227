"""What `model.TrainingRun` asks for."""

from ....model import Finding, Graph, History, Node
from ....model.findings.training import Unfaulted
from ..backward.graph import TorchGraph
from ..backward.names import Names
from ..record.recording import recording
from . import functions, starvation
from .state import Training, current


def history_of(training: Training) -> History:
    names = Names()

    def module_of(identity: int) -> str | None:
        if (name := training.names.get(identity)) is None:
            return names.owner(identity, training.stacks)
        return name.rpartition(".")[0] or name

    return training.ledger.history(module_of)


class Inquiry:
    """Answers about the run that is being recorded."""

    def history(self) -> History:
        recording.checks.flush()
        return history_of(current())

    def why_no_gradient(self, value: object) -> Finding | None:
        return starvation.of_question(value)

    def check_backward(self, graph: Graph, node: Node) -> Finding | Unfaulted:
        if not isinstance(graph, TorchGraph):
            return Unfaulted.NOT_CUSTOM
        return functions.check_node(graph, graph.real(node))

    def unfinished(self) -> Finding | None:
        return starvation.at_end()
