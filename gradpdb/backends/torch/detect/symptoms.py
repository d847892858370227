"""What the detectors hand to blame. None of these needs a backward pass to have run."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from ....frames import Snapshot
from ..backward.graph import TorchGraph
from ..record.taints import BadTensor


@dataclass
class TorchSymptom:
    """Something that needs explaining, with the graph in which to look for its cause."""

    graph: TorchGraph


@dataclass
class BadValues(TorchSymptom):
    """Tensors hold NaN or inf."""

    place: Literal["loss", "gradient", "value", "tangent"]
    tensors: list[BadTensor]
    noticed_at: Snapshot | None
    #: Whether gradients are in `.grad`, and not the results of a call.
    accumulated: bool = False
    #: Whether a `GradScaler` would have been excused for them, had its scale been above 1.
    scale_exhausted: bool = False


@dataclass
class NodeFailed(TorchSymptom):
    """The engine stopped at a node."""

    node: Any


@dataclass
class AnomalyRaised(NodeFailed):
    """The program's own `detect_anomaly` found a NaN in what the node computed."""

    gradient: BadTensor


@dataclass
class VersionMismatch(NodeFailed):
    """A tensor that the node had saved was written to."""

    #: The version that it has, and the one that the node expected, if the message says.
    versions: tuple[int, int] | None
    shape: tuple[int, ...] | None


@dataclass
class GraphFreed(NodeFailed):
    """What the node had saved is gone."""


@dataclass
class NodeRaised(NodeFailed):
    """Any other exception in the node's function or in a hook."""

    error: Exception


@dataclass
class PredicateFired(NodeFailed):
    """The user's own check returned true for the node's gradients."""


@dataclass
class Unjoined(TorchSymptom):
    """A call refused tensors that no graph joins."""

    which: Literal["output", "input", "unused"]
    outputs: list[Tensor]
    #: What the caller wants gradients for; empty if that is every leaf.
    inputs: list[Tensor]
