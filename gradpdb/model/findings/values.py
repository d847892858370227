"""The life of one non-finite element, and the symptom that it ends in."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..graph import Site
from .finding import Event, Symptom

Number = float | complex


@dataclass(eq=False, kw_only=True)
class BadValue(Event):
    """An event in which an element is NaN or inf."""

    value: Number
    #: Of the element; empty for a scalar, or where it is not known.
    index: tuple[int, ...] = ()
    #: Of the array that the index is into.
    shape: tuple[int, ...] = ()
    #: Where attention has folded the heads into the first axis: how many there are.
    heads: int | None = None
    dtype: str = ""
    #: The op's operands at that element, if it works element by element. None for one not kept.
    operands: tuple[Number | None, ...] = ()
    #: The op that did the work, where that is only a part of `op`, as `exp` is of `softmax`.
    part: str | None = None
    #: The op that did the work, where that belongs to the formula for the derivative of `op`.
    formula: str | None = None
    #: Which derivative of `op` the value belongs to, if to any.
    order: int = 1


# ---- Births in the forward pass


class OutOfRange(NamedTuple):
    """An index, and the size of the axis that has no such element."""

    index: int  # type: ignore[assignment]
    size: int


@dataclass(eq=False, kw_only=True)
class Made(BadValue):
    """The op made it from finite operands."""

    #: The least and the greatest of those operands, where they do not line up with the result.
    between: tuple[float, float] | None = None
    #: Whether an operand had no elements.
    from_nothing: bool = False
    #: Whether the op's own code puts this value in, for operands outside its domain.
    out_of_domain: bool = False
    #: For an op that fills in NaN for an index that is out of range.
    out_of_range: OutOfRange | None = None
    #: Whether that was before the call that failed.
    earlier: bool = False
    #: For an op of plain numpy, which no framework traced: numpy's warning.
    numpy_said: str | None = None


@dataclass(eq=False, kw_only=True)
class MaybeMade(BadValue):
    """The op gave it, but its operands were not kept and may have been bad already."""


@dataclass(eq=False, kw_only=True)
class Written(BadValue):
    """The program wrote it on purpose, as a mask or a placeholder."""

    name: str | None = None


@dataclass(eq=False, kw_only=True)
class Entered(BadValue):
    """It was in data that came into the framework here."""

    name: str | None = None


@dataclass(eq=False, kw_only=True)
class Found(BadValue):
    """It was in data whose entry was not seen; this op was the first to use it."""

    name: str | None = None


@dataclass(eq=False, kw_only=True)
class Uninitialised(BadValue):
    """It lay in memory that nothing had written to."""


@dataclass(eq=False, kw_only=True)
class Updated(BadValue):
    """An optimizer wrote it into a parameter."""

    gradient: Number | None = None


@dataclass(eq=False, kw_only=True)
class Opaque(BadValue):
    """It came out of compiled or native code."""


@dataclass(eq=False, kw_only=True)
class Received(BadValue):
    """It came out of a collective. That is a birth, unless this rank had put it in."""


@dataclass(eq=False, kw_only=True)
class BadWeight(BadValue):
    """It was in a weight before the step that was run again."""

    name: str


# ---- Births in the backward pass


@dataclass(eq=False, kw_only=True)
class Derivative(BadValue):
    """The op's derivative was given a finite gradient, and gave this."""

    #: The gradient that it was given, at that element.
    incoming: Number | None = None
    #: If it is a derivative of the op's derivative: the node that computed it.
    higher: str | None = None


@dataclass(eq=False, kw_only=True)
class Summed(BadValue):
    """The op's finite gradient made a sum of gradients overflow. `operands` are the terms."""


@dataclass(eq=False, kw_only=True)
class Hooked(BadValue):
    """A hook on the op's result was given a finite gradient, and gave this."""


@dataclass(eq=False, kw_only=True)
class Seeded(BadValue):
    """It was in the gradient that the backward call was handed."""

    #: What the framework calls that input, where it has a name.
    name: str | None = None


@dataclass(eq=False, kw_only=True)
class Unexplained(BadValue):
    """It was in a gradient, and no birth was seen."""

    #: Whether it was on its way into the op's derivative, and not a result of the backward call.
    at_node: bool = False


# ---- What becomes of it


@dataclass(eq=False, kw_only=True)
class Turned(BadValue):
    """The op, or its derivative, was given an inf and gave NaN."""

    in_derivative: bool = False
    #: Whether it did so by multiplying the inf by zero.
    times_zero: bool = False
    #: Whether it was a softmax of a row that is -inf throughout.
    masked_row: bool = False


@dataclass(eq=False, kw_only=True)
class Used(BadValue):
    """The first op to compute with a mask or with bad data, beyond moving it about."""

    name: str | None = None


@dataclass(eq=False, kw_only=True)
class Stored(BadValue):
    """The op wrote it into another tensor."""


@dataclass(eq=False, kw_only=True)
class Fetched(BadValue):
    """A data loader gave it, in the rows that these indices of its dataset fill."""

    samples: tuple[int, ...] = ()


@dataclass(eq=False, kw_only=True)
class Returned(BadValue):
    """It had left the framework, into a file or numpy, and came back here."""


@dataclass(eq=False, kw_only=True)
class Masked(Event):
    """The op left the element out of the loss, which does not keep it out of the gradient."""


@dataclass(eq=False, kw_only=True)
class InRule(Event):
    """The op has a derivative rule of the program's own, in which the events before it happened."""


@dataclass(eq=False, kw_only=True)
class Iteration(Event):
    """The round of a traced loop, whose name is `op`, in which the next event happened."""

    number: int
    #: The loop's own line; `site` is the entry of its body.
    loop: Site
    arguments: dict[str, Any] = field(default_factory=dict)


# ---- The symptom


class Target(NamedTuple):
    """An array in which a bad value arrived."""

    #: Such as `w`, `encoder.0.weight` or `step(...)[1]`. None for an input that has no name.
    name: str | None
    #: The `.grad` of what is named, its gradient as a call returned it, or the thing itself.
    part: Literal["attribute", "gradient", "itself"]


@dataclass(eq=False, kw_only=True)
class Arrival(Symptom):
    """A NaN or an inf arrived where it is a fault."""

    place: Literal[
        "loss",
        "output",  # a value with several elements that was differentiated
        "gradient",
        "inner gradient",  # a gradient that an outer `grad` was to differentiate
        "value",  # of forward mode
        "tangent",
        "result",  # of a function that differentiates nothing
        "exception",  # it made an op or a check raise
        "exit",  # it made the program exit with a status other than 0
        "departure",  # it left the framework, which `--check output` forbids
        "question",  # the user asked about it
    ]
    value: Number
    #: The arrays that hold it. For a loss, those that it spoiled in turn.
    targets: tuple[Target, ...] = ()
    #: For a result: the function's name.
    function: str = ""
    #: For an exception, its class; for an exit, the status; for a departure, the way out.
    detail: str = ""
    #: What noticed it, if not the check at the end of the call.
    noticed_by: Literal["detect_anomaly", "optimizer"] | None = None
    #: For `detect_anomaly`: the node at which it stopped.
    node_name: str = ""
