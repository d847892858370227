"""A tensor was written to between being saved and being needed."""

import re
from typing import Any

from torch import Tensor

from .... import source
from ....model import Clue, Failure, Stop, brief
from .. import history, ops, optimizers, private, tokens
from ..history import Write
from ..passes import Pass
from .common import failure, made, node_stop, op_of, site_of, spoken, where


def explain(run: Pass, message: str) -> Failure:
    node = run.failed
    token = tokens.token_of(node)
    versions = re.search(r"is at version (\d+); expected version (\d+)", message)
    found = []
    if versions and token is not None:
        now, expected = map(int, versions.groups())
        found = [
            (write, tensor)
            for tensor in _suspects(node, now)
            if (write := _first_write(tensor, expected, token.serial)) is not None
        ]
    if not found:
        what = f"{made(node)} saved a tensor, which was then changed in place"
        summary = (
            f"a tensor that {node.name()} saved was modified in place; the write was not seen "
            "(it ran in a backward pass, in compiled or native code, or too long ago)"
        )
        return failure(run, "inplace", summary, [node_stop(run, node, what)], None)
    write, tensor = min(found, key=lambda pair: pair[0].serial)
    base = private.base_of(tensor)
    is_weight = base.is_leaf and base.requires_grad
    name = run.graph().name_of(base) if is_weight else f"a tensor ({brief(tensor)})"
    write = write._replace(op=spoken(write.op, write.snapshot))
    site = site_of(write.snapshot)
    own = run.graph().made_among(range(write.serial, write.serial + 3), write.snapshot)
    if (
        site is not None
        and own is not None
        and ops.forward_name(own.name()) in (write.op.rstrip("_"), "copy_slices")
    ):
        site.node = run.graph().node(own)
    culprit = Stop(
        write.op,
        f"{write.op} at {where(write.snapshot)} then wrote to it in place",
        site,
    )
    trail = [
        node_stop(run, node, f"{made(node)} saved {name} for its backward"),
        culprit,
        node_stop(run, node, f"{node.name()} needed version {expected} and found version {now}"),
    ]
    facts = {"weight"} if is_weight or write.op == optimizers.STEP else set()
    if (reused := _carried_over(run, node, write)) is not None:
        facts.add(reused)
    summary = f"{write.op} overwrote {name} that {op_of(node)} had saved for backward"
    return failure(run, "inplace", summary, trail, culprit, Clue(write.op, facts=frozenset(facts)))


def _suspects(node: Any, version: int) -> list[Tensor]:
    """The saved tensors that are at the version the error names."""
    saved = [each for each in private.Saved(node).tensors().values() if each is not None]
    dense = [each for each in saved if private.is_dense(each)]
    return [each for each in dense if private.version(each) == version] or dense


def _first_write(tensor: Tensor, version: int, serial: int) -> Write | None:
    """The write, made after the node, that took the tensor away from that version."""
    key = id(tensor.untyped_storage())
    writes = [w for w in history.writes_to(key) if w.serial >= serial and w.targets[key] == version]
    # Several can claim one version, because `.data` shares the memory and counts by itself: its
    # writes raise no error.
    counted = [
        w for w in writes if not (w.snapshot and source.writes_through(w.snapshot.place(), "data"))
    ]
    return next(iter(counted or writes), None)


def _carried_over(run: Pass, node: Any, write: Write) -> str | None:
    """If a backward call came between the save and the write: how the graph came back."""
    token = tokens.token_of(node)
    calls = [n for n in history.calls if token is not None and token.serial <= n <= write.serial]
    if not calls:
        return None
    # A state that is carried over is made, each step, by the very line that uses it.
    origins: dict[bool, set[Any]] = {True: set(), False: set()}
    for each in run.nodes:
        if (
            type(each) is not private.AccumulateGrad
            and (other := tokens.token_of(each)) is not None
        ):
            origins[other.serial > calls[0]].add(other.snapshot and other.snapshot.origin())
    origin = None if token is None else token.snapshot and token.snapshot.origin()
    return "carried-state" if origin in origins[True] else "between-backwards"
