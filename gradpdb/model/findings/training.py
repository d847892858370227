"""Failures that raise nothing: no gradient, a wrong one, or one that is far too large."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from .doubts import Line
from .finding import Doubt, Event, Remark, Symptom
from .values import Number

# ---- Parameters get no gradient


@dataclass(eq=False, kw_only=True)
class Starved(Symptom):
    """Trainable parameters got no gradient, or one that is exactly zero."""

    #: Those that the finding explains.
    names: tuple[str, ...]
    #: Those that starve too, for other reasons.
    others: tuple[str, ...] = ()
    noticed_by: Literal["optimizer", "ddp", "question"]
    #: For an optimizer: its class, and how many updates it has made.
    optimizer: str = ""
    updates: int = 0


@dataclass(eq=False, kw_only=True)
class Zeroed(Event):
    """A gradient that was not zero reached the op, and none of it went on to the parameters."""

    #: The op's slope is zero; or its other factor is; or the gradients of a value's uses add up
    #: to zero; or a custom backward returned None.
    how: Literal["flat", "product", "cancelled", "none"]


@dataclass(eq=False, kw_only=True)
class Replaced(Event):
    """A module was given a new parameter or child, and the optimizer kept the old."""


@dataclass(eq=False, kw_only=True)
class Cleared(Event):
    """The gradients were erased between the backward call and the update."""


@dataclass(frozen=True)
class Unfed(Doubt):
    """No line took the gradient away, or none was seen to."""

    reason: Literal["unused", "unreached", "no-backward", "removed", "unseen"]


@dataclass(frozen=True)
class AlsoStarved(Remark):
    """Other parameters get no gradient either."""

    names: tuple[str, ...]
    line: Line


@dataclass(frozen=True)
class NotOptimised(Remark):
    """These do get gradients, and no optimizer that has made an update holds them."""

    names: tuple[str, ...]


# ---- A custom backward disagrees with its forward


@dataclass(eq=False, kw_only=True)
class Disagreed(Symptom):
    """The gradient that a custom function gave for one input is not its forward's derivative."""

    function: str
    input: str
    how: Literal["sign", "factor", "order", "transposed", "missing", "other"]
    #: For a factor, that factor; else the error, as a share of the larger of the two.
    amount: float
    #: For the order: the input under which the right gradient was returned.
    other_input: str = ""
    #: Which call from this line it was, counted from 1. None if the user asked.
    call: int | None = None


@dataclass(eq=False, kw_only=True)
class Applied(Event):
    """The line called the function's `apply`."""


@dataclass(eq=False, kw_only=True)
class Returned(Event):
    """Its backward returned the gradient."""

    #: Along one direction of the input: the slope by the backward, and by the forward itself.
    claimed: float
    measured: float


class Unfaulted(Enum):
    """How a check of a custom function ends when it finds nothing wrong."""

    AGREES = auto()
    IDENTITY = auto()
    STEPS = auto()
    NOT_CUSTOM = auto()
    NOT_REPEATABLE = auto()
    NOT_MEASURABLE = auto()
    TOO_LARGE = auto()


# ---- The gradients are far larger than lately


@dataclass(eq=False, kw_only=True)
class Spiked(Symptom):
    """The norm over an optimizer's gradients, beside its recent median."""

    optimizer: str = ""
    update: int = 0
    norm: float = 0.0
    usual: float = 0.0
    #: The parameter with the largest gradient.
    parameter: str | None = None


@dataclass(eq=False, kw_only=True)
class Grew(Event):
    """Something at this op was many times what it had been in earlier steps."""

    #: The op's result, its derivative, or an operand that no recorded op made.
    what: Literal["value", "derivative", "given"]
    factor: float
    #: Whether the op is new in this step, so that `factor` compares it with its own operands.
    is_new: bool = False
    #: The largest element, and for a derivative what the op had saved at that place.
    index: tuple[int, ...] | None = None
    value: Number | None = None
    operands: tuple[Number, ...] = ()
    #: The rows that stand out from the others, and their indices in the dataset.
    rows: tuple[int, ...] = ()
    samples: tuple[int, ...] = ()


@dataclass(frozen=True)
class NoneStandsOut(Doubt):
    """No single line accounts for a spike."""

    reason: Literal["spread", "weights", "compiled", "unmeasured"]
    #: For weights that grew: their name.
    name: str = ""
