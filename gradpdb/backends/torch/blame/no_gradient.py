"""Parameters get no gradient: find the line that cut them off, zeroed it, or replaced them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .... import frames
from ....frames import Snapshot
from ....model import Finding, Site
from ....model.findings import training as t
from ....model.findings.doubts import Line
from ....model.findings.finding import Event, Remark
from ....model.findings.graphs import CameBack, Cut
from .. import FRAMEWORK
from ..backward.graph import TorchGraph
from ..record.history import TapeEntry
from . import cut
from .value_flow import TapeOp, ValueFlow

_CUTS = ("rewrap", "parameter", "item", "gradient", "detach", "integer", "no-grad", "checkpoint")
_ZEROS = ("flat", "cancelled", "none", "product")
#: Those with no line, by how much they say.
_DOUBTS = ("removed", "unreached", "no-backward", "unseen", "unused")
_MOST_REMARKS = 3


class Cause(NamedTuple):
    """Why one parameter got no gradient. It holds no graph, so it can be kept for a few steps."""

    #: One of the names above, "replaced" or "cleared".
    how: Any
    op: str = ""
    snapshot: Snapshot | None = None
    facts: frozenset[str] = frozenset()
    #: For a value that left torch: where it came back.
    came_back: Snapshot | None = None
    #: It is a bias, and the loss takes only differences of what it shifts, as a critic's does.
    is_harmless: bool = False

    def line(self) -> Line:
        return None if self.snapshot is None else self.snapshot.origin()

    def is_proven(self) -> bool:
        """Whether no later batch could have done better."""
        return self.how == "replaced" or self.how in _CUTS

    def rank(self) -> int:
        """The least is the most telling."""
        if self.is_proven():
            return 0
        return ("cleared", *_ZEROS, *_DOUBTS).index(self.how) + 1


def outside_the_graph(
    parameters: list[Tensor], entries: list[TapeEntry], calls: int
) -> dict[int, Cause]:
    """By id, for parameters that the last `calls` backward calls did not reach."""
    flow, causes = ValueFlow(entries), {}
    backwards = [step for step in flow.steps if step.op == "backward"][::-1][:calls]
    # First, since this also joins the values that left torch and came back.
    cuts = [flow.cuts_into([each.step for each in call.inputs]) for call in backwards]
    fed, waiting = flow.fed_by(parameters), set(map(id, parameters))
    for behind in cuts:
        seen: set[TapeOp] = set()
        for candidate in cut.ranked(flow, behind, fed, only=True):
            if lost := flow.leaves_behind(candidate.last, seen) & waiting:
                causes.update(dict.fromkeys(lost, _cut_by(candidate.step)))
                waiting -= lost
    used = flow.used_among(waiting)
    for identity in waiting:
        causes[identity] = Cause("unreached" if identity in used else "unused")
    return causes


def _cut_by(step: TapeOp) -> Cause:
    entry = cut.return_of(step)
    places = step.snapshot, None if entry is None else entry.snapshot
    lasting = [None if each is None else each.lasting() for each in places]
    if any(each.info.code.co_name == "__deepcopy__" for each in step.snapshot or ()):
        return Cause("replaced", "copy", lasting[0])
    return Cause(step.how, cut.op_of_cut(step), lasting[0], cut.facts_of(step), lasting[1])


def finding_of(
    causes: Mapping[str, Cause],
    symptom: t.Starved,
    noticed_at: Snapshot | None,
    unoptimised: tuple[str, ...] = (),
) -> Finding:
    """`causes` is by name. The finding tells of the most telling, and lists the others."""
    groups: dict[tuple[Any, ...], list[str]] = {}
    for name, each in sorted(causes.items(), key=lambda pair: pair[1].rank()):
        groups.setdefault((each.line(), each.how), []).append(name)
    names, *others = groups.values()
    cause, call = causes[names[0]], frames.thaw(noticed_at)
    symptom.names, symptom.others = tuple(names), tuple(n for group in others for n in group)
    symptom.site = Site(call) if call else None
    remarks: list[Remark] = [
        t.AlsoStarved(tuple(group), causes[group[0]].line()) for group in others[:_MOST_REMARKS]
    ]
    unoptimised = tuple(name for name in unoptimised if name not in causes)
    if unoptimised and cause.how in ("replaced", "unused"):
        remarks.append(t.NotOptimised(unoptimised))
    events = _events(cause)
    return Finding(
        framework=FRAMEWORK,
        kind="no-gradient",
        symptom=symptom,
        events=events,
        culprit=events[0] if events else None,
        doubt=None if events else t.Unfed(cause.how if cause.how in _DOUBTS else "unseen"),
        facts=cause.facts,
        call=call,
        stopped=True,
        remarks=tuple(remarks),
    )


def _events(cause: Cause) -> tuple[Event, ...]:
    if cause.snapshot is None or cause.line() is None:
        return ()
    site = Site(frames.thaw(cause.snapshot), module=TorchGraph([]).module_at(cause.snapshot))
    if cause.how in _ZEROS:
        return (t.Zeroed(op=cause.op, site=site, how=cause.how),)
    if cause.how not in _CUTS:
        return ((t.Replaced if cause.how == "replaced" else t.Cleared)(op=cause.op, site=site),)
    events: list[Event] = [Cut(op=cause.op, site=site, how=cause.how)]
    if cause.came_back is not None:
        events.append(CameBack(op="tensor", site=Site(frames.thaw(cause.came_back))))
    return tuple(events)
