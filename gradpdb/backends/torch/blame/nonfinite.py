"""Tell the story of a non-finite value from the chain of links that it carries."""

from typing import Any

from .... import frames
from ....model import Clue, Failure, Kind, Site, Stop, short_path, summarize
from .. import history, ops, private, tokens
from ..arrivals import Arrival
from ..passes import Pass
from ..taint import Link
from ..tensors import INF, NAN, kinds_of_number, word
from .common import call_stop, failure, op_of, spoken, where

_CARRY_ON = "If the program deals with bad gradients itself, use --keep-going or gradpdb.ignore()."
_DROPPING = ("where", "masked_fill", "masked_select", "index", "nansum", "nan_to_num", "index_put")
#: For ops that save only their result: the operand that gave it.
_INVERSES = {"sqrt": lambda r: r * r, "rsqrt": lambda r: 1 / (r * r), "reciprocal": lambda r: 1 / r}


def bad_loss(run: Pass, roots: list[Arrival]) -> Failure:
    root = roots[0]
    thing = "the loss" if root.tensor.numel() == 1 else "the value that backward was called on"
    end = call_stop(run, f"the {word(root.kinds)} reached {thing}")
    links = [part.link for part in root.parts]
    return _tell(run, "forward-nonfinite", f"{thing} is {word(root.kinds)}", links, end)


def bad_gradients(run: Pass, arrivals: list[Arrival]) -> Failure:
    graph = run.graph()
    links = [part.link for arrival in arrivals for part in arrival.parts]
    first = min(links, key=_precedence, default=None)
    reached = [each for each in arrivals if any(_same_fault(p.link, first) for p in each.parts)]
    reached = reached or arrivals
    names = []
    reached = list({id(each.target): each for each in reached}.values())
    for arrival in reached[:3]:
        edge = run.edge_of(arrival.target)
        name = graph.name_of(arrival.target, edge and edge[0])
        names.append(f"{name}.grad" if run.accumulates else f"the gradient of {name}")
    listed = ", ".join(names) + (f" and {len(reached) - 3} more" if len(reached) > 3 else "")
    kinds = reached[0].kinds
    end = call_stop(run, f"the {word(kinds)} reached {listed}")
    headline = f"a gradient became {word(kinds)}"
    if first is None and (hooks := private.leaf_hooks(reached[0].target)):
        code = getattr(hooks[0], "__code__", None)
        place = (
            f" (the first is at {short_path(code.co_filename)}:{code.co_firstlineno})"
            if code
            else ""
        )
        headline += f" after the graph had computed it finite; that leaf has hooks{place}"
        return failure(run, "backward-nonfinite", headline, [end], None, remarks=[_CARRY_ON])
    return _tell(run, "backward-nonfinite", headline, links, end)


def bad_forward_mode(run: Pass, values: list[Arrival], tangents: list[Arrival]) -> Failure:
    arrival = (values or tangents)[0]
    thing, bad = "the value" if values else "the tangent", word(arrival.kinds)
    end = call_stop(run, f"the {bad} reached {thing} that forward mode gave at {where(run.call)}")
    kind: Kind = "forward-nonfinite" if values else "backward-nonfinite"
    run.call = None  # there is no backward call to name
    return _tell(run, kind, f"{thing} is {bad}", [part.link for part in arrival.parts], end)


def anomaly(run: Pass, link: Link) -> Failure:
    """The program's own `detect_anomaly` raised."""
    end = call_stop(run, f"detect_anomaly stopped the pass at {run.failed.name()}")
    return _tell(run, "backward-nonfinite", "a gradient became NaN", [link], end)


def _precedence(link: Link) -> tuple[bool, int]:
    """Of several faults that all arrived, tell the one that is known and came first."""
    culprit = _culprit(link)
    return culprit is None, (culprit or link).order


def _same_fault(link: Link, other: Link | None) -> bool:
    return other is not None and link.chain()[0] is other.chain()[0]


def _culprit(last: Link) -> Link | None:
    chain = last.chain()
    birth = chain[0]

    def first(*whats: str) -> Link | None:
        return next((link for link in chain if link.what in whats), None)

    if birth.what == "either":
        options = [_culprit(option) for option in birth.options]
        places = {each and each.snapshot and each.snapshot.origin() for each in options}
        return options[0] if len(places) == 1 else None
    if birth.what == "literal":
        return first("turned", "derivative") or first("used") or birth
    if birth.what == "data" and first("derivative"):
        return first("used") or birth  # the loss left it out, so it is this use that is wrong
    if birth.what in ("unknown", "received") or "unsure" in birth.facts:
        return None
    return birth


def _tell(run: Pass, kind: Kind, headline: str, links: list[Link], end: Stop) -> Failure:
    remarks = [_CARRY_ON]
    if run.scale is not None and run.scale.item() <= 1:
        remarks.insert(0, "GradScaler's scale is down to 1, so this is no overflow of its making.")
    if not links:
        summary = f"{headline}; no recorded op made it, so where it came from is not known"
        return failure(run, kind, summary, [end], None, remarks=remarks)
    last = min(links, key=_precedence)
    culprit = _culprit(last)
    run.told, run.blamed = last, culprit
    chain = last.chain()
    if chain[0].what == "either":
        options = [culprit] if culprit else [_culprit(o) or o for o in chain[0].options[:4]]
        chain = [*options, *chain[1:]]
    graph = run.graph()
    nodes = {link: graph.find(link) or _in_nested(run, link) for link in chain}
    stops = {link: _stop(run, link, nodes[link]) for link in chain}
    trail = [*stops.values(), end]
    failing = next((nodes[k] for k in chain if k.what in ("derivative", "sum", "hook")), None)
    if culprit is None:
        summary = f"{headline}; the evidence that was kept does not show which line is to blame"
        return failure(run, kind, summary, trail, None, node=failing, remarks=remarks)
    node = nodes[culprit] if failing is None else failing
    summary = f"{headline}, {_beginning(culprit, chain[0], stops[culprit].op)}"
    clue = _clue(run, culprit, chain, nodes, stops[culprit].op)
    return failure(run, kind, summary, trail, stops[culprit], clue, node, remarks=remarks)


def _in_nested(run: Pass, link: Link) -> Any:
    for inner in run.nested:
        if (node := inner.graph().find(link) or _in_nested(inner, link)) is not None:
            run.graph().adopt(inner.graph())
            return node
    return None


def _beginning(culprit: Link, birth: Link, op: str) -> str:
    if birth.what in ("data", "found"):
        return "because of data that came in bad"
    if culprit.what == "uninitialised":
        return "because uninitialised memory was used"
    if culprit.what == "sum":
        return "when two finite gradients were added"
    return f"starting in {culprit.op if culprit.what == 'derivative' else op}"


def _stop(run: Pass, link: Link, node: Any) -> Stop:
    if link.token is None:
        op = spoken(link.op, link.snapshot)
    else:
        op = ops.forward_name(link.op) if node is None else op_of(node)
    site = None
    if link.snapshot is not None:
        written = None if node is None else run.graph().node(tokens.written_node(node))
        values = {name: frames.thawed(value) for name, value in link.values.items()}
        site = Site(frames.thaw(link.snapshot), written, values)
    higher = node is not None and tokens.written_node(node) is not node
    return Stop(op, _sentence(link, f"{op} at {where(link.snapshot)}", higher), site)


def _sentence(link: Link, op: str, higher: bool) -> str:
    bad = word(link.kinds)
    at = f" at {list(link.index)}" if link.index else ""
    place = where(link.snapshot)
    got = _numbers(_operands(link))
    match link.what:
        case "made" if link.op == "scalar_tensor":
            return f"{op} gave {bad}, its answer to operands outside its domain"
        case "made" if got:
            return f"{op} got {got}{at} and gave {bad} in {link.dtype}"
        case "made" if "empty" in link.facts:
            return f"{op} was given no elements, and gave {bad}"
        case "made" if "unsure" in link.facts:
            return f"{op} gave {bad}; its operands were not kept, and may have been bad already"
        case "made":
            return f"{op} gave {bad}{at} in {link.dtype}, from {_range(link)}"
        case "literal":
            return f"{bad} was written on purpose at {place}"
        case "data":
            return f"the data that entered torch at {place} already held {bad}{at}"
        case "found":
            return f"{op} was the first to use data that came in with {bad}{at}"
        case "uninitialised":
            return f"{op} gave uninitialised memory, which held {bad}"
        case "opaque":
            return f"{op} gave {bad}{at}, in code that gradpdb cannot see into"
        case "received" if link.previous is not None:
            return f"{op} passed that {bad} on to every rank"
        case "received":
            return f"{op} communicated with other ranks, and gave {bad}{at}"
        case "optimizer":
            given = (
                ""
                if link.incoming is None
                else f", where its gradient was {_numbers([link.incoming])}"
            )
            return f"{op} wrote {bad} into a parameter{at}{given}"
        case "derivative" if higher:
            return f"a higher derivative of {op} ({link.op}) gave {bad}{at}"
        case "derivative":
            return _derivative(link, op, got, at)
        case "sum":
            added = (
                f" ({' + '.join(_numbers([x]) for x in link.operands)})" if link.operands else ""
            )
            return f"{op} gave a finite gradient, whose sum with others{at} overflowed{added}"
        case "hook":
            return f"a hook on the result of {op} turned a finite gradient into {bad}{at}"
        case "seed":
            return f"the gradient handed to the backward call at {place} held {bad}{at}"
        case "turned" if link.token is not None:
            by = next((x for x in link.saved.values() if x == 0), None)
            how = "met that inf" if by is None else f"multiplied that inf by {_numbers([by])}"
            return f"the derivative of {op} {how}{at}, which gave NaN"
        case "turned" if "masked-row" in link.facts:
            return f"{op} got a row that is -inf throughout{at}, and gave NaN"
        case "turned":
            return f"{op} got {got or 'that inf'}{at} and gave NaN"
        case "unknown" if link.token is not None:
            return f"the gradient that reached {op} was {bad} already"
        case "used":
            return f"{op} used that {bad}"
        case "stored":
            return f"{op} wrote that {bad} into another tensor"
    return f"the backward call at {place} left {bad} in a gradient"


def _derivative(link: Link, op: str, got: str, at: str) -> str:
    bad = word(link.kinds)
    if link.previous is not None and not any(map(kinds_of_number, _operands(link))):
        got = ""  # the operand that matters was broadcast, and has no one element here
    start = f"{op} got {got}{at}; its gradient there is" if got else f"the gradient of {op}{at} is"
    zero = ", though the gradient that it was given is 0" if link.incoming == 0 else ""
    return f"{start} {bad}{zero}"


def _operands(link: Link) -> list[Any]:
    if link.token is None or link.what == "sum":
        return list(link.operands)
    saved = {name: value for name, value in link.saved.items() if value is not None}
    inverse = _INVERSES.get(ops.forward_name(link.op))
    if inverse is not None and "result" in saved and link.previous is None:
        try:
            return [inverse(saved["result"])]
        except (ZeroDivisionError, OverflowError):
            return []
    if not ops.is_pointwise(ops.forward_name(link.op)):
        return []
    return [saved[name] for name in sorted(saved, key=lambda n: n != "self") if name != "result"]


def _numbers(values: Any) -> str:
    def number(value: Any) -> str:
        if value is None:
            return "?"
        return repr(float(f"{value:.5g}")) if type(value) is float else str(value)

    return " and ".join(map(number, values)) if any(v is not None for v in values) else ""


def _range(link: Link) -> str:
    values = [summarize(frames.thawed(v)) for name, v in link.values.items() if name != "result"]
    ends = [x for each in values if each and each.low is not None for x in (each.low, each.high)]
    if not ends:
        return "finite operands"
    if min(ends) == max(ends):  # type: ignore[type-var]
        return f"finite operands, all {_numbers(ends[:1])}"
    return f"finite operands between {_numbers([min(ends)])} and {_numbers([max(ends)])}"  # type: ignore[type-var]


def _clue(run: Pass, culprit: Link, chain: list[Link], nodes: dict[Link, Any], op: str) -> Clue:
    facts = set(culprit.facts) | {chain[0].what, culprit.what}
    derivative = next((link for link in chain if link.what == "derivative"), None)
    if culprit.what == "sum" and culprit.dtype != "float16":
        facts.add("exploding")
    node = nodes[derivative] if derivative else None
    if node is not None and tokens.written_node(node) is not node:
        facts.add("higher-order")
    elif derivative and node is not None and _is_masked(run, derivative, node):
        facts.add("masked")
    if not chain[0].innocent and any("times-mask" in link.facts for link in chain):
        facts.add("masked")
    if derivative and derivative.previous is None and _was_given_huge(derivative):
        facts.add("exploding")
    if chain[0].innocent and chain[0].kinds & INF and "logsumexp" in op:
        facts.add("masked-row")
    if culprit.op.startswith("nll_loss") and culprit.what == "made" and culprit.kinds & NAN:
        facts.add("empty")  # every target is the one to ignore
    operands = _operands(culprit)
    known = all(type(x) in (int, float, bool) for x in operands) and "higher-order" not in facts
    return Clue(
        op=op.rstrip("_"),
        derivative=culprit.token is not None,
        operands=tuple(map(float, operands)) if known else (),
        result=culprit.result if type(culprit.result) is float else None,
        dtype=culprit.dtype,
        losses=tuple(history.losses),
        facts=frozenset(facts),
    )


def _was_given_huge(link: Link) -> bool:
    given = [frames.thawed(v) for name, v in link.values.items() if name.startswith("grad_out")]
    ends = [x for each in map(summarize, given) if each for x in (each.low, each.high) if x]
    return max(map(abs, ends), default=0) > 1e30


def _is_masked(run: Pass, link: Link, node: Any) -> bool:
    """Whether the bad element's gradient was 0 because a later op left that element out."""
    if link.incoming not in (0, None):
        return False
    near = [node]
    for user in run.graph().users(node):  # a product with something that needs no gradient
        constant = any(each is None for each, _ in user.next_functions)
        if link.incoming == 0 and user.name() == "MulBackward0" and constant:
            return True
    for _ in range(6):
        near = [user for each in near for user in run.graph().users(each)][:64]
        names = [ops.forward_name(user.name()) for user in near]
        if any(name in _DROPPING for name in names):
            return link.incoming == 0 or link.previous is not None
    return False
