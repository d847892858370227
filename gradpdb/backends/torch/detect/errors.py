"""Tell from torch's message which sort of failure an exception of a backward call is."""

from collections.abc import Sequence

from torch import Tensor

from ..backward.passes import Pass
from ..compat import messages
from ..record.taints import BadTensor, Part
from . import symptoms
from .symptoms import TorchSymptom, Unjoined


def symptom_of(run: Pass, error: Exception) -> TorchSymptom | None:
    """None for an error in the call's own arguments, which has no forward line."""
    message, node = messages.text_of(error), run.failed
    if node is None:
        return _unjoined(run, message)
    if messages.MODIFIED_IN_PLACE in message:
        versions, shape = messages.versions_in(message), messages.shape_in(message)
        return symptoms.VersionMismatch(run.graph(), node, versions, shape)
    if messages.FREED in message:
        return symptoms.GraphFreed(run.graph(), node)
    if messages.ANOMALY in message and (link := run.flow.latest) is not None:
        gradient = BadTensor(None, None, None, link.kinds, [Part(link)])
        return symptoms.AnomalyRaised(run.graph(), node, gradient)
    return symptoms.NodeRaised(run.graph(), node, error)


def _unjoined(run: Pass, message: str) -> Unjoined | None:
    outputs, inputs = _tensors(run.roots), _tensors(run.inputs)
    if messages.REQUIRES_NO_GRAD in message:
        if messages.ABOUT_AN_INPUT in message:
            return Unjoined(run.graph(), "input", outputs, inputs)
        loose = [each for each in outputs if not each.requires_grad]
        return Unjoined(run.graph(), "output", loose[:1], inputs)
    if messages.UNUSED not in message:
        return None
    if (index := messages.input_index_in(message)) is not None:
        unused = [run.inputs[index]]
    else:
        reached, edges = set(run.nodes), ((each, run.edge_of(each)) for each in run.inputs)
        unused = [each for each, edge in edges if edge is None or edge[0] not in reached][:1]
    return Unjoined(run.graph(), "unused", outputs, _tensors(unused))


def _tensors(values: Sequence[object]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor)]
