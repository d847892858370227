"""Forward mode makes no nodes and has no backward call: its results are checked as they leave."""

from ....runtime import session
from ..backward.graph import TorchGraph
from ..compat import memory
from ..provenance import taint
from ..record import node_stacks
from ..record.recording import recording
from ..record.taints import BadTensor
from ..tensors import INF, NAN, all_kinds_of, floats, quiet
from .symptoms import BadValues


def symptom_of(primals: object, tangents: object) -> BadValues | None:
    """Each is a tensor, or a tree of them."""
    if tangents is None or not session.options().checks_values:
        return None
    recording.checks.flush()
    with quiet():
        if values := [b for b in _bad(primals) if not all(p.link.innocent for p in b.parts)]:
            return BadValues(TorchGraph([]), "value", values[:1], node_stacks.capture())
        if slopes := _bad(tangents):
            return BadValues(TorchGraph([]), "tangent", slopes[:1], node_stacks.capture())
    return None


def _bad(tree: object) -> list[BadTensor]:
    fails, found = session.options().fails, []
    for tensor in map(floats, memory.tree_leaves(tree)):
        kinds = 0 if tensor is None else all_kinds_of(tensor)
        if tensor is not None and fails(bool(kinds & NAN), bool(kinds & INF)):
            found.append(BadTensor(None, None, tensor, kinds, taint.parts_of(tensor)))
    return found
