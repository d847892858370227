"""What is known of one training run. It outlasts the recordings that watch mode makes of it."""

import weakref
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....frames import Snapshot
from ....model import Finding, Gradients
from ..blame.growth import Usual
from ..blame.no_gradient import Cause
from ..detect import no_gradient
from ..detect.loss_terms import Terms
from ..detect.spike import Norms
from ..detect.wrong_gradient import Mistake
from ..record.recording import recording
from .ledger import Ledger
from .quick_norms import QuickNorms


@dataclass(eq=False)
class Hunger:
    """The parameters of one optimizer that have had no gradient so far, by id."""

    optimizer: str
    updates: int = 0
    starving: set[int] | None = None
    causes: dict[int, Cause] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    #: Its latest update.
    place: Snapshot | None = None

    def is_open(self) -> bool:
        """Whether its first updates may yet end in a failure."""
        return self.updates < no_gradient.UPDATES and self.starving != set()


@dataclass(eq=False)
class Course:
    """One optimizer's updates."""

    hunger: Hunger
    norms: Norms = field(default_factory=Norms)
    #: The ids of its parameters.
    parameters: list[int] = field(default_factory=list)
    #: The norms over those as the last backward calls left them, before any clipping.
    unclipped: deque[float] = field(default_factory=lambda: deque(maxlen=15))
    #: Such a norm that is far out, and its cause, until the update shows whether it is a spike.
    suspect: tuple[float, Finding] | None = None
    #: In a replay: the first run has shown that there is a spike.
    has_spiked: bool = False
    #: In watch mode, if its gradients allow it.
    quick_norms: QuickNorms | None = None


class Disagreement(NamedTuple):
    """A custom backward that was caught out, until its pass has ended."""

    node: Any
    function: Any
    mistake: Mistake
    #: Which call from its line this was.
    call: int
    gradients: Gradients


class Training:
    """With `is_sampled`, watch mode picks the steps to record, and judges the updates itself."""

    def __init__(self, is_sampled: bool = False) -> None:
        self.is_sampled = is_sampled
        self.ledger = Ledger()
        self.courses: weakref.WeakKeyDictionary[Any, Course] = weakref.WeakKeyDictionary()
        #: Those that have a proven cause, for when the run ends early. Their optimizer may be gone.
        self.unfinished: deque[Hunger] = deque(maxlen=8)
        #: The stacks in which names are looked up: the last backward call's, and a forward op's.
        self.stacks: list[Snapshot | None] = []
        #: Names that watch mode knows without a stack, by id.
        self.names: dict[int, str] = {}
        #: The backward calls since the last update; or before it, if none has come since.
        self.calls_in_step, self.has_updated = 0, False
        #: Whether a graph has had compiled or unrecorded nodes.
        self.has_unseen_ops = False
        self.terms: Terms = ()
        #: By the id of a leaf whose gradient is exactly zero: the line, if one has been looked for.
        self.zeroed: dict[int, Cause | None] = {}
        self.has_new_zeros = False
        #: The ids of the biases in graphs of which the program has taken a derivative to train on.
        self.differentiated: set[int] = set()
        self.usual = Usual()
        #: How many backward calls each line has made, and how often each has applied a function.
        self.calls_from: Counter[Any] = Counter()
        self.next_check: dict[Any, int] = {}
        #: What the check of a custom function has found in the running backward call.
        self.disagreement: Disagreement | None = None

    def is_undecided(self) -> bool:
        """Whether the no-gradient check is still following some optimizer's first updates."""
        return any(c.hunger.updates and c.hunger.is_open() for c in self.courses.values())

    def course_of(self, optimizer: Any) -> Course:
        if (course := self.courses.get(optimizer)) is None:
            course = self.courses[optimizer] = Course(Hunger(type(optimizer).__name__))
        return course


class _Current:
    """The recording's own run, unless watch mode has put its in place."""

    def __init__(self) -> None:
        self.own = Training()
        self.lent: Training | None = None

    def clear(self) -> None:
        self.own = Training()


_current = recording.feature(_Current)


def current() -> Training:
    return _current.lent or _current.own


class using:
    """A block in which `current` gives this one. Each watched step is one, so it is lean."""

    def __init__(self, training: Training) -> None:
        self._training = training

    def __enter__(self) -> None:
        self._before, _current.lent = _current.lent, self._training

    def __exit__(self, *details: object) -> None:
        _current.lent = self._before
