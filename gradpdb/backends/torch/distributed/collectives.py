"""Notice the collectives inside a backward pass, and the errors of those that broke."""

import re
from functools import partial
from typing import Any

import torch

from ....model.findings import values as v
from ....runtime.faults import contained
from ..compat import autodiff, c10d, dynamo, messages
from ..record import node_stacks
from ..record.links import Link
from ..record.recording import recording

_COMMUNICATING_NODE = re.compile("c10d|AllToAll|AllGather|ReduceScatter")


class _NodesWithCollectives(set[int]):
    """The serial numbers of the nodes whose backward used a collective, in the current pass."""


def watch(nodes: list[Any]) -> list[Any]:
    """No op is seen during a backward pass, but process groups count their collectives."""
    handles = []
    for node in nodes:
        if (token := node_stacks.token_of(node)) is None:
            continue
        if isinstance(node, autodiff.PythonNode):
            count = [0]
            handles.append(node.register_prehook(partial(_before, count)))
            handles.append(node.register_hook(partial(_after, count, token.serial)))
        elif type(node).__name__ == "CppFunction" and _COMMUNICATING_NODE.search(node.name()):
            recording.feature(_NodesWithCollectives).add(token.serial)
    return handles


def _before(count: list[int], grad_out: Any) -> None:
    with contained("counting collectives"):
        count[0] = c10d.collectives_so_far()


def _after(count: list[int], serial: int, grad_in: Any, grad_out: Any) -> None:
    with contained("counting collectives"):
        if c10d.collectives_so_far() != count[0]:
            recording.feature(_NodesWithCollectives).add(serial)


def disown(links: list[Link]) -> None:
    """At the end of a pass: a node that talked to other ranks may only have been told its NaN."""
    for birth in (link.birth for link in links):
        if (
            birth.what is v.Derivative
            and birth.anchor.token
            and birth.anchor.token.serial in recording.feature(_NodesWithCollectives)
        ):
            birth.what = v.Received
    recording.feature(_NodesWithCollectives).clear()


def is_broken(error: BaseException) -> bool:
    """Whether this is what a collective raises when another rank does not take part."""
    if not isinstance(error, RuntimeError) or not torch.distributed.is_available():
        return False
    is_from_gloo = messages.GLOO_CONNECTION in messages.text_of(error)
    return is_from_gloo or isinstance(error, torch.distributed.DistError)


dynamo.hide(_before)
dynamo.hide(_after)
