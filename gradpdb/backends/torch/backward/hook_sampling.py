"""Which nodes need a hook from the start of a backward pass.

A derivative such as that of `mm` or `tanh` gives finite numbers as long as its gradient and the
forward values are of ordinary size. So while everything has been ordinary, only a sample of those
nodes is checked, to notice a gradient that grows. At the first sign, all nodes get their hooks.

On an accelerator no sign comes in time. There, only the derivatives of views go without.
"""

from itertools import compress, repeat
from typing import Any

from .... import frames
from ..compat import autodiff
from ..record import node_stacks, ops
from ..record.recording import recording
from ..record.tokens import Token

#: One bounded node in this many is checked.
_SAMPLE = 8
#: A derivative cannot enlarge a gradient; or can, by a bounded factor; or may be infinite.
_TAME, _BOUNDED, _SINGULAR = 1, 2, 3

#: Each gives a new tensor with the elements of its gradient, and needs nothing that it has saved.
_VIEWS = frozenset(
    map(autodiff.node_class, ("T", "Transpose", "Permute", "View", "UnsafeView", "Unsqueeze"))
)
#: Their forward ops spread any bad element of an operand to the result, and they save the most.
_SPREADING = frozenset(
    map(
        autodiff.node_class, ("Convolution", "NativeBatchNorm", "CudnnBatchNorm", "NativeLayerNorm")
    )
)

#: A cache, by the class of node.
_sorts: dict[type, int] = {}


class _HookCount:
    """How many hooks the process had registered when the last pass ended."""

    seen = -1

    def clear(self) -> None:
        self.seen = -1


def has_no_new_hooks() -> bool:
    return autodiff.hooks_registered() == recording.feature(_HookCount).seen


def all_is_ordinary() -> bool:
    """No bad or huge value lately, no float16, and no new hook that might spoil a gradient."""
    return (
        has_no_new_hooks()
        and recording.history.unusual_at < frames.store.passes - 1
        and not (recording.history.saw_half or recording.storages.any_tainted())
    )


def pass_ended(hooks_before: int, keeps_graph: bool) -> None:
    """Our own hooks do not count. New ones of the program's do, until a graph has been freed."""
    count = recording.feature(_HookCount)
    if hooks_before == count.seen or not keeps_graph:
        count.seen = autodiff.hooks_registered()


def split(nodes: list[Any], made: list[Any]) -> tuple[list[Any], list[Any]]:
    """The nodes to check and those to leave alone. `made` has the token of each."""
    checked: list[Any] = []
    resting: list[Any] = []
    parents: dict[Any, bool] = {}
    countdown = 1
    for node, token, sort in zip(nodes, made, map(_sorts.get, map(type, nodes)), strict=True):
        if sort == _TAME:
            resting.append(node)
            continue
        sort = sort or _sort_of(node)
        if sort == _BOUNDED and (token.call is None or not _is_from_singular(node, parents)):
            countdown = (countdown - 1) % _SAMPLE
            sort = _TAME if countdown else _SINGULAR
        (resting if sort == _TAME else checked).append(node)
    return checked, resting


def views_among(nodes: list[Any]) -> set[Any]:
    return set(compress(nodes, map(_VIEWS.__contains__, map(type, nodes))))


def told_by_results(nodes: list[Any], made: list[Any]) -> list[Any]:
    """Those whose forward ops are in the history of spoiled results, if they saved a bad value."""
    calls = recording.history.calls
    since = calls[-2] if len(calls) > 1 else -1  # that history goes back a little further
    pairs = compress(zip(nodes, made, strict=True), map(_SPREADING.__contains__, map(type, nodes)))
    return [
        node
        for node, token in pairs
        if isinstance(token, Token) and token.serial > since and token.snapshot is not None
        if token.call is None and token.region is None
    ]


def _sort_of(node: Any) -> int:
    if (op := ops.built_in_name(node)) is None:
        return _SINGULAR
    tame = type(node) is autodiff.AccumulateGrad or op in ops.TAME
    sort = _sorts[type(node)] = (
        _TAME if tame else _BOUNDED if op in ops.BOUNDED_SLOPE else _SINGULAR
    )
    return sort


def _is_from_singular(node: Any, known: dict[Any, bool]) -> bool:
    """What a derivative formula saved was not checked, and may be infinite if the formula is."""
    parent = node_stacks.parent_of(node)
    if parent is None:
        return False
    if parent not in known:  # one formula makes many nodes
        sort = _sorts.get(type(parent)) or _sort_of(parent)
        known[parent] = sort == _SINGULAR or _is_from_singular(parent, known)
    return known[parent]


def are_recorded(made: list[Any]) -> bool:
    """Whether the ops behind all these tokens were checked as they ran."""
    return all(map(getattr, made, repeat("snapshot"), repeat(None)))
