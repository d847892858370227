"""Choose which history of a non-finite value to tell, and which link in it is to blame."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ....explain import rules
from ....model import Kind
from ....model.findings import values as v
from ....model.findings.doubts import Gap, LeafHasHooks, MissingEvidence
from ....model.findings.finding import Event
from ....model.findings.remarks import ScaleExhausted
from ..backward.graph import TorchGraph
from ..compat import autodiff, training
from ..detect.symptoms import AnomalyRaised, BadValues
from ..record import node_stacks, ops
from ..record.links import Link
from ..record.recording import recording
from ..record.taints import BadTensor
from ..tensors import INF, NAN, bad_number
from .events import event_of, range_of
from .places import Verdict, at_node, finding_in, site_of

_DROPPING = ("where", "masked_fill", "masked_select", "index", "nansum", "nan_to_num", "index_put")
_LINE_SEARCH = inspect.getfile(torch.optim.LBFGS)
_MOST_NAMED = 3
_MOST_OPTIONS = 4
#: How many nodes after a derivative a mask is looked for, and among how many at each remove.
_FARTHEST_MASK, _WIDEST_SEARCH = 6, 64
#: A gradient this large had all but overflowed before the node that finished the job.
_EXPLODED = 1e30


def of_values(symptom: BadValues) -> Verdict:
    graph, first = symptom.graph, symptom.tensors[0]
    kind: Kind = "forward-nonfinite" if symptom.place in ("loss", "value") else "backward-nonfinite"
    considered = symptom.tensors if symptom.place == "gradient" else [first]
    links = [part.link for each in considered for part in each.parts]
    told = min(links, key=partial(_precedence, kind), default=None)
    reached = [each for each in considered if _has_birth_of(each, told)] or considered
    arrival = v.Arrival(
        place=symptom.place, value=bad_number(reached[0].kinds), site=site_of(symptom.noticed_at)
    )
    if symptom.place == "gradient":
        arrival.targets = tuple(_targets(graph, reached, symptom.accumulated))
        if arrival.site is not None and type(reached[0].node) is autodiff.AccumulateGrad:
            arrival.site.node = graph.node(reached[0].node)
    elif symptom.place == "loss" and first.tensor is not None and first.tensor.numel() > 1:
        arrival.place = "output"
    if told is not None:
        verdict = _tell(graph, kind, arrival, told)
    elif symptom.place == "gradient" and (hooks := autodiff.leaf_hooks(reached[0].owner)):
        code = getattr(hooks[0], "__code__", None)
        doubt = LeafHasHooks((code.co_filename, code.co_firstlineno) if code else None)
        verdict = Verdict(finding_in(graph, kind, arrival, doubt=doubt))
    else:
        verdict = Verdict(
            finding_in(graph, kind, arrival, doubt=MissingEvidence(Gap.NO_OP_MADE_IT))
        )
    remarks = (ScaleExhausted(),) if symptom.scale_exhausted else ()
    order = verdict.finding.order or (_order(graph) if kind == "backward-nonfinite" else None)
    return verdict._replace(finding=replace(verdict.finding, remarks=remarks, order=order))


def of_anomaly(symptom: AnomalyRaised) -> Verdict:
    arrival = v.Arrival(place="gradient", value=bad_number(NAN), site=site_of(symptom.graph.call))
    arrival.noticed_by, arrival.node_name = "detect_anomaly", symptom.node.name()
    return _tell(symptom.graph, "backward-nonfinite", arrival, symptom.gradient.parts[0].link)


def of_history(graph: TorchGraph, links: list[Link], arrival: v.Arrival) -> Verdict:
    """For a value that arrived somewhere other than in a backward call."""
    last = first_to_tell(links)
    # A bad gradient that an optimizer has stored in the weights is a forward value from then on.
    whats = {link.what for link in last.chain()}
    is_gradient = bool(whats & {v.Derivative, v.Summed, v.Hooked}) and v.Stored not in whats
    return _tell(graph, "backward-nonfinite" if is_gradient else "forward-nonfinite", arrival, last)


def first_to_tell(links: list[Link]) -> Link:
    return min(links, key=lambda link: (link.innocent, _precedence("forward-nonfinite", link)))


def _targets(graph: TorchGraph, reached: list[BadTensor], accumulated: bool) -> Iterator[v.Target]:
    distinct = {id(each.owner): each for each in reached}.values()
    for number, each in enumerate(distinct):
        # The rest are only counted, and finding a name takes a search of the stack.
        name = graph.name_of(each.owner, each.node) if number < _MOST_NAMED else None
        yield v.Target(name, "attribute" if accumulated else "gradient")


def _has_birth_of(tensor: BadTensor, link: Link | None) -> bool:
    return link is not None and any(part.link.birth is link.birth for part in tensor.parts)


def _precedence(kind: Kind, link: Link) -> tuple[bool, int]:
    """Of several faults that all arrived, tell the one that is known and came first."""
    culprit = _culprit(kind, link)
    return culprit is None, (culprit or link).order


def _culprit(kind: Kind, last: Link) -> Link | None:
    chain = last.chain()
    if chain[0].options:  # it may have been any of several: they must all blame the same line
        culprits = [_culprit(kind, option) for option in chain[0].options]
        lines = {each and each.snapshot and each.snapshot.origin() for each in culprits}
        return culprits[0] if len(lines) == 1 else None
    whats = [link.what for link in chain]
    loss_is_finite = kind == "backward-nonfinite" and v.Derivative in whats
    position = rules.culprit_position(whats, loss_is_finite)
    return None if position is None else chain[position]


def _tell(graph: TorchGraph, kind: Kind, arrival: v.Arrival, last: Link) -> Verdict:
    culprit, chain = _culprit(kind, last), last.chain()
    if options := chain[0].options:
        candidates = [_culprit(kind, each) or each for each in options[:_MOST_OPTIONS]]
        chain[:1] = [culprit] if culprit else candidates
    nodes = {link: graph.find(link) for link in chain}
    event_at = {link: event_of(graph, link, nodes[link]) for link in chain}
    events: list[Event] = []
    for link, event in event_at.items():
        events.append(event)
        if (mask := _masking_node(graph, link, nodes[link])) is not None:
            events.append(v.Masked(**at_node(graph, mask)))
    first = next((link for link in chain if link.what in (v.Derivative, v.Summed, v.Hooked)), None)
    failing = None if first is None else nodes[first]
    fields: dict[str, Any] = {"doubt": MissingEvidence(Gap.NOT_KEPT)}
    if culprit is not None:
        failing = nodes[culprit] if failing is None else failing
        facts = frozenset(_facts(culprit, event_at))
        fields = {
            "culprit": event_at[culprit],
            "facts": facts,
            "losses": _losses(graph, culprit),
        }
    if kind == "backward-nonfinite":
        fields["order"] = _order(graph, first, failing)
    finding = finding_in(graph, kind, arrival, failing, events=tuple(events), **fields)
    return Verdict(finding, last, culprit)


def _order(graph: TorchGraph, first: Link | None = None, node: Any = None) -> int | None:
    """Which derivative failed. `first` is the earliest link in a backward pass, at `node`."""
    if node is not None and graph.has_seen(node):
        return graph.failed_order(node)
    if first is not None and first.anchor.token is not None:
        return first.anchor.token.order + 1
    nodes = graph.everything()
    return 1 if nodes and not any(map(node_stacks.order_of, nodes)) else None


def _losses(graph: TorchGraph, culprit: Link) -> tuple[float, ...]:
    """None inside an optimizer that calls a closure: a line search tries steps that it rejects."""
    stacks = (each for stack in (graph.call, culprit.snapshot) for each in stack or ())
    in_search = any(each.info.code.co_filename == _LINE_SEARCH for each in stacks)
    return () if in_search else tuple(recording.history.losses)


def _facts(culprit: Link, event_at: dict[Link, v.BadValue]) -> Iterator[str]:
    """What the hints want to know, beyond what the events show."""
    yield from culprit.facts
    if recording.history.weights_jumped():
        yield "weights-jumped"
    birth = next(iter(event_at))
    for link, event in event_at.items():
        if isinstance(event, v.Derivative) and event.higher:
            yield "higher-order"
        if "times-mask" in link.facts and not birth.innocent:
            yield "masked"
    if birth.what is v.Derivative:
        given = range_of(x for name, x in birth.kept.by_name.items() if name.startswith("grad_out"))
        if given is not None and max(map(abs, given)) > _EXPLODED:
            yield "exploding"
    if birth.innocent and birth.kinds & INF and "logsumexp" in event_at[culprit].op:
        yield "masked-row"
    if culprit.op.startswith("nll_loss") and culprit.what is v.Made and culprit.kinds & NAN:
        yield "no-targets"
    # Transformers sums the losses, and divides by the number of targets itself.
    if "after-nll_loss_forward" in culprit.facts and culprit.element.operands == (0, 0):
        yield "no-targets"
    if (
        birth.innocent
        and "cross_entropy" in training.functionals_running(culprit.snapshot)
        and culprit.op == "sum"
    ):
        yield "smoothed-mask"


def _masking_node(graph: TorchGraph, link: Link, node: Any) -> Any:
    """The later op that left a derivative's bad element out, so that its gradient was 0."""
    incoming = link.element.incoming
    if link.what is not v.Derivative or node is None or node_stacks.written_node(node) is not node:
        return None
    if incoming != 0 and (incoming is not None or link.previous is None):
        return None
    for user in graph.users(node):  # a product with something that needs no gradient
        constant = any(each is None for each, _ in user.next_functions)
        if incoming == 0 and user.name() == "MulBackward0" and constant:
            return user
    near = [node]
    for _ in range(_FARTHEST_MASK):
        near = [user for each in near for user in graph.users(each)][:_WIDEST_SEARCH]
        for user in near:
            if ops.forward_name(user.name()) in _DROPPING:
                return user
    return None
