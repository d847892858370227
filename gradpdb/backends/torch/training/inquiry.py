"""What `model.TrainingRun` asks for."""

from ....model import Finding, Graph, History, Node
from ....model.findings.training import Unfaulted
from ..backward.graph import TorchGraph
from ..backward.names import Names
from ..record.recording import recording
from . import functions, starvation
from .state import Training, current


def history_of(training: Training) -> History:
    if training.names:
        modules = {key: name.rpartition(".")[0] or name for key, name in training.names.items()}
    else:
        names = Names()
        modules = {key: names.owner(name) for key, name in names.weights(training.stacks).items()}
    return training.ledger.history(modules)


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
