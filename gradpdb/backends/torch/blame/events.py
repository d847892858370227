"""Turn a recorded link into an event of the model."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from .... import frames
from ....model import Site, summarize
from ....model.findings import values as v
from ..backward.graph import TorchGraph
from ..record import node_stacks, ops
from ..record.links import Link
from ..tensors import bad_number
from .places import op_of, spoken

#: For ops that save only their result: the operand that gave it.
_INVERSES: dict[str, Callable[[v.Number], v.Number]] = {
    "sqrt": lambda result: result * result,
    "rsqrt": lambda result: 1 / (result * result),
    "reciprocal": lambda result: 1 / result,
}


def event_of(graph: TorchGraph, link: Link, node: Any) -> v.BadValue:
    """`node` is the real one at which the link happened, if the graph has it."""
    if link.what is v.BadWeight:
        return v.BadWeight(op="weights", value=bad_number(link.kinds), name=link.anchor.weight)
    element, in_backward = link.element, link.anchor.token is not None
    if in_backward:
        op = ops.forward_name(link.op) if node is None else op_of(node)
    else:
        op = spoken(link.op, link.snapshot)
    event = link.what(
        op=op,
        site=_site(graph, link, node),
        value=bad_number(link.kinds),
        index=element.index or (),
        shape=element.shape,
        heads=_folded_heads(link),
        dtype=element.dtype,
        operands=_operands(link),
    )
    match event:
        case v.Made():
            event.out_of_domain = link.op == "scalar_tensor"
            event.from_nothing = "empty" in link.facts
            event.between = range_of(x for name, x in link.kept.by_name.items() if name != "result")
        case v.Derivative():
            event.incoming = element.incoming
            if node is not None and node_stacks.written_node(node) is not node:
                event.higher, event.order = link.op, node_stacks.order_of(node) + 1
        case v.Turned():
            event.in_derivative, event.times_zero = in_backward, 0 in element.saved.values()
            event.masked_row = "masked-row" in link.facts
        case v.Fetched() if link.anchor.batch is not None:
            event.samples = link.anchor.batch.samples
        case v.Updated():
            event.gradient = element.incoming
        case v.Unexplained():
            event.at_node = in_backward
    return event


def range_of(held: Iterable[object]) -> tuple[float, float] | None:
    """The least and the greatest finite element of some held tensors."""
    summaries = filter(None, (summarize(frames.thawed(each)) for each in held))
    ends = [end for each in summaries for end in (each.low, each.high) if end is not None]
    return (min(ends), max(ends)) if ends else None


def _folded_heads(link: Link) -> int | None:
    """`nn.MultiheadAttention` computes its weights as [batch * heads, queries, keys]."""
    modules = link.snapshot.modules() if link.snapshot else []
    if not modules or not isinstance(modules[-1], nn.MultiheadAttention):
        return None
    heads, shape = modules[-1].num_heads, link.element.shape
    is_folded = len(shape) == 3 and shape[0] % heads == 0 and "linear" not in link.op
    return heads if is_folded else None


def _site(graph: TorchGraph, link: Link, node: Any) -> Site | None:
    if link.snapshot is None:
        return None
    written = None if node is None else node_stacks.written_node(node)
    # What a derivative's node had is shown at its own level, not under its ancestor's line.
    kept = link.kept.by_name if written is node else {}
    return Site(
        frames.thaw(link.snapshot),
        None if written is None else graph.node(written),
        {name: frames.thawed(value) for name, value in kept.items()},
        graph.module_at(link.snapshot),
    )


def _operands(link: Link) -> tuple[v.Number | None, ...]:
    """Those of the forward op. For a derivative, they are among what its node had saved."""
    if link.anchor.token is None or link.what is v.Summed:
        return link.element.operands
    op = ops.forward_name(link.op)
    saved = {name: value for name, value in link.element.saved.items() if value is not None}
    if op in _INVERSES and "result" in saved:
        try:
            return (_INVERSES[op](saved["result"]),) if link.previous is None else ()
        except (ZeroDivisionError, OverflowError):
            return ()
    names = sorted(saved, key=lambda name: name != "self") if ops.is_pointwise(op) else []
    return tuple(saved[name] for name in names if name != "result")
