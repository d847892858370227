"""What backends and front ends share. Nothing here knows a framework or a terminal."""

from .backend import Backend
from .diagnosis import FORMAT, Clue, Culprit, Diagnosis, Kind, Level, Step
from .failure import Failure, NonFiniteGradientError, Stop, levels_of
from .frame import Frame, Owner, Span, Stack, blamed_frame, short_path, user_frame
from .graph import Gradients, Graph, Node, Site, ancestry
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
    "Clue",
    "Culprit",
    "Diagnosis",
    "Failure",
    "Frame",
    "Gradients",
    "Graph",
    "Kind",
    "Level",
    "Node",
    "NonFiniteGradientError",
    "Owner",
    "Site",
    "Span",
    "Stack",
    "Step",
    "Stop",
    "Value",
    "ancestry",
    "blamed_frame",
    "brief",
    "describe",
    "is_array",
    "is_legible",
    "levels_of",
    "register_array",
    "short_path",
    "summarize",
    "user_frame",
]
