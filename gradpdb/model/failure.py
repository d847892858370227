"""A diagnosis together with what the prompt needs to walk on from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .diagnosis import Culprit, Diagnosis, Kind, Level, Step
from .findings.finding import Finding
from .frame import Stack, blamed_frame
from .graph import Graph, Node, Site, ancestry
from .history import History
from .value import brief


class GradientError(RuntimeError):
    """What gradpdb raises when one of its checks fails."""

    __module__ = "gradpdb"


class NonFiniteGradientError(GradientError):
    """NaN or inf arrived in a gradient or a loss, or the user's own check fired."""

    __module__ = "gradpdb"


class Stop(NamedTuple):
    """A step of the trail as `explain` hands it in: the sentence, and where to stand for it."""

    op: str
    what: str
    site: Site | None = None


@dataclass(eq=False)
class Failure:
    """What every way out reads: the words, and the frames and the graph that they speak of."""

    diagnosis: Diagnosis
    graph: Graph | None = None
    #: Where the prompt opens. None when the culprit is not known.
    culprit: Site | None = None
    #: One for each step of the trail.
    sites: list[Site | None] = field(default_factory=list)
    #: The node that failed; `levels` starts here.
    node: Node | None = None
    #: The stack of the backward call.
    call: Stack = ()
    #: For an exception in a backward function or hook: its frames, the raising one last.
    raised: Stack = ()
    #: What the diagnosis was made from. None for a failure from a dump or from another process.
    finding: Finding | None = None
    #: In watch mode, while the prompt is open: the `mending.StoppedStep` that failed.
    waiting: Any = None
    #: The loss and the norms up to the failure; empty if none were measured.
    history: History = ()

    @property
    def born_on(self) -> int | None:
        """In a job of several ranks: the other rank whose diagnosis has the cause."""
        return None if self.finding is None else self.finding.born_on

    @classmethod
    def build(
        cls,
        framework: str,
        kind: Kind,
        summary: str,
        *,
        culprit: Site | None = None,
        op: str = "",
        position: list[int] | None = None,
        trail: Sequence[Stop] = (),
        hint: str | None = None,
        remarks: Sequence[str] = (),
        graph: Graph | None = None,
        node: Node | None = None,
        call: Stack = (),
        raised: Stack = (),
        samples: list[int] | None = None,
        order: int | None = None,
        parameters: list[str] | None = None,
    ) -> "Failure":
        """Derive the plain diagnosis from sentences and their sites."""
        frame = blamed_frame(culprit.stack) if culprit else None
        blame = None
        if culprit and frame:
            shown = {name: brief(value) for name, value in frame.locals.items()}
            module = culprit.node.module if culprit.node else culprit.module
            blame = Culprit(frame.file, frame.line, frame.function, op, shown, position, module)
        steps = [_step(stop) for stop in trail]
        levels = levels_of(graph, node) if graph and node else []
        if order is None and node and kind in ("backward-nonfinite", "backward-error", "filter"):
            order = node.order + 1
        parts = framework, kind, summary, blame, steps, levels, hint, list(remarks)
        diagnosis = Diagnosis(*parts, samples=samples, order=order, parameters=parameters)
        sites = [stop.site for stop in trail]
        return cls(diagnosis, graph, culprit if blame else None, sites, node, call, raised)

    def __reduce__(self) -> tuple[Any, ...]:
        # A failure rides on an exception, and exceptions cross processes; graphs cannot.
        return Failure, (self.diagnosis, None, None, [None] * len(self.sites))


def _step(stop: Stop) -> Step:
    frame = blamed_frame(stop.site.stack) if stop.site else None
    if frame is None:
        return Step(None, None, None, stop.op, stop.what)
    return Step(frame.file, frame.line, frame.function, stop.op, stop.what)


def levels_of(graph: Graph, node: Node) -> list[Level]:
    """Where a node and each of its ancestors were made."""
    levels = []
    for each in ancestry(graph, node):
        frame = blamed_frame(graph.stack(each))
        place = (frame.file, frame.line, frame.function) if frame else (None, None, None)
        levels.append(Level(each.name, *place))
    return levels
