"""The result of blame: a symptom, the chain of events behind it, and the context."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..diagnosis import Kind
from ..frame import Stack
from ..graph import Graph, Node, Site


class Framework(NamedTuple):
    """How sentences and hints speak of a framework."""

    #: As the report's `framework` key has it.
    name: str
    #: What its users call the module of array functions, such as `jnp`.
    array_module: str
    #: Whether those functions have numpy's names and arguments.
    numpy_names: bool


class LoopIndex(NamedTuple):
    """One round of a loop or a map that has no Python frame, such as iteration 3 of a `scan`."""

    #: "iteration", "batch index" or "shard".
    unit: str
    number: int


@dataclass(eq=False, kw_only=True)
class Event:
    """Something that happened at one place in the program: one step of the trail."""

    #: The forward op's plain name, such as `sqrt`.
    op: str = ""
    #: None if the place was not recorded.
    site: Site | None = None


@dataclass(eq=False, kw_only=True)
class Symptom:
    """What went wrong in the end, and so needs explaining."""

    #: Where it was noticed. The node, if any, is the leaf or the root at which a value arrived.
    site: Site | None = None


@dataclass(frozen=True)
class Doubt:
    """The reason why no line is blamed."""


@dataclass(frozen=True)
class Remark:
    """Something more that the user should know."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Finding:
    """Whatever adds context to one, such as a replay or a rank, uses `dataclasses.replace`."""

    framework: Framework
    kind: Kind
    symptom: Symptom
    #: In the order of the story, which as a rule begins with the cause.
    events: tuple[Event, ...] = ()
    #: The event to blame; if None, `doubt` says why.
    culprit: Event | None = None
    doubt: Doubt | None = None
    #: What else was observed at the culprit. `gradpdb.explain.hints` lists what it understands.
    facts: frozenset[str] = frozenset()
    #: The losses of the last backward passes, oldest first.
    losses: tuple[float, ...] = ()
    #: The culprit's place in loops and maps that have no Python frames, outermost first.
    position: tuple[LoopIndex, ...] = ()

    graph: Graph | None = None
    #: The node that failed.
    node: Node | None = None
    #: Which derivative failed: 1 for a plain gradient. If None, the order of `node` plus one.
    order: int | None = None
    #: The stack of the backward call; with `stopped`, of wherever the failure was noticed.
    call: Stack = ()
    stopped: bool = False
    #: For an exception in a backward function or hook: its frames, the raising one last.
    raised: Stack = ()

    #: In watch mode, the number of the training step.
    step: int | None = None
    #: In a job of several ranks: this one, and the other one whose diagnosis has the cause.
    rank: int | None = None
    born_on: int | None = None
    remarks: tuple[Remark, ...] = ()
    #: The setting that would let the program go on past such a failure, if it is not in use.
    way_on: Literal["keep-going", "skip"] | None = None

    def sites(self) -> set[Site]:
        """Every place that the trail will name."""
        sites = [self.symptom.site, *(each.site for each in self.events)]
        return {site for site in sites if site is not None}
