"""The history that a non-finite element carries with it: a chain of links back to its birth."""

import cmath
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor, UntypedStorage

from ....frames import Snapshot
from ....model.findings import values as v
from ..tensors import INF, NAN, dtype_name, first_index, kinds_of_number
from .tokens import OpaqueCall, Token

_LONGEST_CHAIN = 8
_MOST_OPTIONS = 8


@dataclass
class LoadedBatch:
    """One tensor of a batch that a `DataLoader` gave."""

    #: Fetches the whole batch again, and gives this tensor of it. None if it was recorded.
    fetch_again: Callable[[], object] | None
    dataset: object
    #: The dataset indices of its bad rows, and where those rows are along which axis.
    samples: tuple[int, ...]
    rows: tuple[int, ...]
    axis: int | None


@dataclass
class Anchor:
    """What leads from a link back to the graph or the program. It holds no node and no tensor."""

    #: For a forward op: the serial numbers among which its node is.
    serials: range = range(0)
    #: For an event of a backward pass: the token of its node.
    token: Token | None = None
    #: For a value out of compiled code: that call, and which of its outputs the value is in.
    region: OpaqueCall | None = None
    output: int | None = None
    #: For a value that was found: the memory that it was found in.
    memory: "weakref.ref[UntypedStorage] | None" = None
    #: For a weight that was bad before a replay: its name.
    weight: str = ""
    batch: LoadedBatch | None = None


@dataclass
class BadElement:
    """The first bad element that a link is about, and the numbers that met there."""

    index: tuple[int, ...] | None = None
    shape: tuple[int, ...] = ()
    value: v.Number | None = None
    dtype: str = ""
    #: A forward op's operands; or the two terms of a sum that overflowed.
    operands: tuple[v.Number | None, ...] = ()
    #: The gradient that a node, or an optimizer, was given.
    incoming: v.Number | None = None
    #: What the node had saved, by name.
    saved: dict[str, v.Number | None] = field(default_factory=dict)


@dataclass
class KeptValues:
    """An op's tensors, held as snapshots hold them, to be shown at the prompt."""

    by_name: dict[str, object] = field(default_factory=dict)
    #: Keeps the large ones among them whole, whatever the budget.
    pinned: list[object] = field(default_factory=list)


@dataclass(eq=False)
class Link:
    """One event in a bad value's life. It may outlive the graph."""

    #: The event of the model that it becomes if a finding is made of it.
    what: type[v.BadValue]
    op: str
    snapshot: Snapshot | None
    #: The sorts of bad value that came out, as bits of `tensors.NAN` and `tensors.INF`.
    kinds: int
    previous: "Link | None" = None
    anchor: Anchor = field(default_factory=Anchor)
    element: BadElement = field(default_factory=BadElement)
    kept: KeptValues = field(default_factory=KeptValues)
    #: For `Finding.facts`.
    facts: set[str] = field(default_factory=set)
    #: Where the evidence does not tell which of several histories it was: those.
    options: "tuple[Link, ...]" = ()
    #: It stands for all the gradients of a step that a scaler is going to skip, unexamined.
    is_scaler_overflow: bool = False
    order: int = field(default_factory=itertools.count().__next__)

    def chain(self) -> list["Link"]:
        """From the birth to this link."""
        return [*self.previous.chain(), self] if self.previous else [self]

    @property
    def birth(self) -> "Link":
        return self.previous.birth if self.previous else self

    @property
    def innocent(self) -> bool:
        """Written on purpose, and not yet turned into anything else."""
        if self.previous is None:
            return self.what is v.Written
        return self.what in (v.Used, v.Stored) and self.previous.innocent

    def can_grow(self, what: type[v.BadValue]) -> bool:
        chain = self.chain()
        return len(chain) < _LONGEST_CHAIN and all(link.what is not what for link in chain)

    def locate(self, tensor: Tensor | None, mask: Tensor | None) -> "Link":
        """Note the first element of the tensor that the mask selects."""
        if tensor is not None and mask is not None:
            index = first_index(mask)
            value = tensor[index].item()
            self.element.index, self.element.value = index, value
            self.element.shape = tuple(tensor.shape)
            self.element.dtype = dtype_name(tensor.dtype)
            self.kinds = NAN if cmath.isnan(value) else kinds_of_number(value) or INF
        return self


def urgency(link: Link) -> tuple[bool, bool, int]:
    """Where several histories meet in one element, the least of these is the one to tell."""
    return link.innocent, not link.kinds & NAN, link.birth.order


def either(links: Sequence[Link]) -> Link:
    """One link for several that cannot be told apart."""
    ordered = sorted(links, key=urgency)
    flat = [each for link in ordered for each in link.options or (link,)]
    guilty = [link for link in flat if not link.innocent] or flat[:1]
    if len(guilty) == 1:
        return guilty[0]
    return Link(v.Unexplained, "", None, guilty[0].kinds, options=tuple(guilty[:_MOST_OPTIONS]))
