"""What backends and front ends share. Nothing here knows a framework or a terminal."""

from .backend import Backend, BackendPackage, Holder, Membership, TrainingRun, ValueHistory
from .diagnosis import FORMAT, Culprit, Diagnosis, Kind, Level, Step
from .failure import Failure, GradientError, NonFiniteGradientError, Stop, levels_of
from .findings.finding import Finding, Framework
from .frame import Frame, Owner, Span, Stack, blamed_frame, short_path, user_frame
from .graph import Gradients, Graph, Node, Site, ancestry, failed_order
from .history import History, Moment
from .value import (
    Absent,
    ArrayType,
    Value,
    brief,
    describe,
    is_array,
    is_legible,
    register_array,
    summarize,
)

__all__ = [
    "FORMAT",
    "Absent",
    "ArrayType",
    "Backend",
    "BackendPackage",
    "Culprit",
    "Diagnosis",
    "Failure",
    "Finding",
    "Frame",
    "Framework",
    "GradientError",
    "Gradients",
    "Graph",
    "History",
    "Holder",
    "Kind",
    "Level",
    "Membership",
    "Moment",
    "Node",
    "NonFiniteGradientError",
    "Owner",
    "Site",
    "Span",
    "Stack",
    "Step",
    "Stop",
    "TrainingRun",
    "Value",
    "ValueHistory",
    "ancestry",
    "blamed_frame",
    "brief",
    "describe",
    "failed_order",
    "is_array",
    "is_legible",
    "levels_of",
    "register_array",
    "short_path",
    "summarize",
    "user_frame",
]
