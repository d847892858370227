"""Which nodes need a hook from the start of a backward pass.

A derivative such as that of `mm` or `tanh` gives finite numbers as long as its gradient and the
forward values are of ordinary size. So while everything has been ordinary, only a sample of those
nodes is checked, to notice a gradient that grows. At the first sign, all nodes get their hooks.
"""

from typing import Any

from ... import frames
from . import history, ops, private, storages, tokens
from .tokens import Token

#: One bounded node in this many is checked.
_SAMPLE = 8
_TAME, _BOUNDED, _SINGULAR = 1, 2, 3

_sorts: dict[type, int] = {}
#: How many hooks the process had registered when the last pass ended.
_hooks_seen = -1


def all_is_ordinary() -> bool:
    """No bad or huge value lately, no float16, and no new hook that might spoil a gradient."""
    return (
        private.hooks_registered() == _hooks_seen
        and history.unusual_at < frames.store.passes - 1
        and not (history.saw_half or storages.any_tainted())
    )


def pass_ended(hooks_before: int, keeps_graph: bool) -> None:
    """Our own hooks do not count. New ones of the program's do, until a graph has been freed."""
    global _hooks_seen
    if hooks_before == _hooks_seen or not keeps_graph:
        _hooks_seen = private.hooks_registered()


def clear() -> None:
    global _hooks_seen
    _hooks_seen = -1


def split(nodes: list[Any], made: list[Any]) -> tuple[list[Any], list[Any]]:
    """The nodes to check and those to leave alone. `made` has the token of each."""
    checked: list[Any] = []
    resting: list[Any] = []
    countdown = 1
    for node, token in zip(nodes, made, strict=True):
        sort = _sorts.get(type(node)) or _sort_of(node)
        if sort == _BOUNDED and (token.call is None or not _is_from_singular(node)):
            countdown = (countdown - 1) % _SAMPLE
            sort = _TAME if countdown else _SINGULAR
        (resting if sort == _TAME else checked).append(node)
    return checked, resting


def _sort_of(node: Any) -> int:
    name = node.name()
    if isinstance(node, private.PythonNode) or type(node).__name__ != name.rpartition(":")[2]:
        return _SINGULAR  # many kinds of node share this type
    op = ops.forward_name(name).removesuffix("_backward")
    tame = type(node) is private.AccumulateGrad or op in ops.TAME
    sort = _sorts[type(node)] = (
        _TAME if tame else _BOUNDED if op in ops.BOUNDED_SLOPE else _SINGULAR
    )
    return sort


def _is_from_singular(node: Any) -> bool:
    """What a derivative formula saved was not checked, and may be infinite if the formula is."""
    while (node := tokens.parent_of(node)) is not None:
        if (_sorts.get(type(node)) or _sort_of(node)) == _SINGULAR:
            return True
    return False


def are_recorded(made: list[Any]) -> bool:
    """Whether the ops behind all these tokens were checked as they ran."""
    return all(type(token) is Token and token.snapshot is not None for token in made)
