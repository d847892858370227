"""Failures of the graph itself, and of the functions that its nodes run."""

from dataclasses import dataclass
from typing import Literal

from .finding import Event, Symptom

# ---- A saved tensor was modified in place


@dataclass(eq=False, kw_only=True)
class Modified(Symptom):
    """A node found that a tensor which it had saved was modified."""

    node_name: str


@dataclass(eq=False, kw_only=True)
class Saved(Event):
    """The op kept something for its backward."""

    #: If it is known which tensor matters: a weight's name, or else a dtype and shape.
    name: str | None = None
    layout: str | None = None


@dataclass(eq=False, kw_only=True)
class Overwrote(Event):
    """The op wrote in place to what an earlier one had saved."""

    saved: Saved


@dataclass(eq=False, kw_only=True)
class WrongVersion(Event):
    """The node checked the version of what it had saved."""

    node_name: str
    expected: int
    found: int


# ---- A graph was used after a backward call had freed it


@dataclass(eq=False, kw_only=True)
class AlreadyFreed(Symptom):
    """A backward pass reached a node whose saved tensors were gone."""


@dataclass(eq=False, kw_only=True)
class Freed(Event):
    """A call used the graph up."""

    function: Literal["backward", "grad"]


@dataclass(eq=False, kw_only=True)
class NeededAgain(Event):
    """A second backward call went through the same graph."""


@dataclass(eq=False, kw_only=True)
class MadeCarrier(Event):
    """The op made the tensor that kept the old graph within reach."""

    variable: str | None


@dataclass(eq=False, kw_only=True)
class Reused(Event):
    """The op was the first to use that tensor after its graph was freed."""

    variable: str | None
    freed: Freed


# ---- The graph does not reach what it should

HowCut = Literal[
    "rewrap", "parameter", "item", "gradient", "detach", "integer", "no-grad", "checkpoint"
]


@dataclass(eq=False, kw_only=True)
class Disconnected(Symptom):
    """A backward call refused a tensor that is not joined to the others."""

    #: The output or an input requires no gradient; or both do, and the input is unused.
    which: Literal["output", "input", "unused"]
    #: Of the unused input, if it is known.
    name: str | None = None


@dataclass(eq=False, kw_only=True)
class Cut(Event):
    """The op gave a value that no longer leads back into the graph."""

    how: HowCut


@dataclass(eq=False, kw_only=True)
class CameBack(Event):
    """The value that had left the graph became a tensor again."""


@dataclass(eq=False, kw_only=True)
class Refused(Event):
    """The backward call that raised because of the cut."""


# ---- A backward function raised, or the user's predicate fired


@dataclass(eq=False, kw_only=True)
class BackwardRaised(Symptom):
    """An exception in a backward function or a hook. Both fields are None if it was not seen."""

    error_type: str | None = None
    node_label: str | None = None


@dataclass(eq=False, kw_only=True)
class CheckFired(Symptom):
    """The predicate that was given as `check=` returned true."""

    node_label: str


@dataclass(eq=False, kw_only=True)
class MadeNode(Event):
    """The op made a node, or the op's derivative did when it was itself recorded."""

    node_name: str
    by_derivative: bool = False


@dataclass(eq=False, kw_only=True)
class UsedLeaf(Event):
    """The op was the first in this graph to use the leaf whose node failed."""

    leaf: str | None


@dataclass(eq=False, kw_only=True)
class Raised(Event):
    """The exception itself: in a function of the program's, or else in the op's derivative."""

    error_type: str
    message: str
    function: str | None = None


@dataclass(eq=False, kw_only=True)
class Checked(Event):
    """The predicate was shown the gradients of the op's node."""


@dataclass(eq=False, kw_only=True)
class WrongShape(Event):
    """The op's derivative gave a gradient that does not fit its operand."""

    gradient: str
    operand: str


@dataclass(eq=False, kw_only=True)
class Drifted(Event):
    """From this op on, the gradient's norm changed by many orders of magnitude."""

    nodes: int
    first: float
    last: float
