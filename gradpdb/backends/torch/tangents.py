"""Forward mode makes no nodes and has no backward call: its results are checked as they leave."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ... import frames
from ...runtime import session
from ...runtime.faults import contained
from . import blame, checks, private, regions, taint
from .arrivals import Arrival
from .passes import Pass
from .tensors import INF, NAN, all_kinds_of, floats, quiet


def install(undo: ExitStack) -> None:
    for owner, name in (private.JVP, private.UNPACK_DUAL):
        regions.patch_outside(undo, owner, name, _checked(getattr(owner, name)))


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        results = function(*args, **kwargs)
        # torch unpacks duals all the time; only the program's own call takes a result out.
        internal = function.__name__ == "unpack_dual" and (
            frames.owner_of(sys._getframe(1).f_code.co_filename) == "framework"
        )
        if internal or session.pauses or session.ignoring() or private.is_compiling():
            return results
        failure = None
        with contained("checking a tangent"):
            failure = _judge(results[0], results[1])
        if failure is not None:
            session.arrived(failure)
        return results

    return checked


def _judge(primals: Any, tangents: Any) -> Any:
    if tangents is None or not session.options().checks_values:
        return None
    checks.flush()
    with quiet():
        values = [each for each in _bad(primals) if not all(p.link.innocent for p in each.parts)]
        slopes = [] if values else _bad(tangents)
        if not values and not slopes:
            return None
        run = Pass((), (), keeps_graph=True, makes_graph=False, inputs=(), accumulates=False)
        return blame.bad_forward_mode(run, values, slopes)


def _bad(tree: Any) -> list[Arrival]:
    fails, found = session.options().fails, []
    for tensor in map(floats, private.tree_leaves(tree)):
        kinds = 0 if tensor is None else all_kinds_of(tensor)
        if tensor is not None and fails(bool(kinds & NAN), bool(kinds & INF)):
            found.append(Arrival(None, tensor, kinds, taint.parts_of(tensor)))
    return found
