"""From a call with a non-finite result to a `Failure`, or to the verdict that it is none."""

import sys
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from inspect import unwrap
from typing import Any

import jax
import numpy as np

from ... import frames
from ...model import Failure, Kind, Site, Stack, Stop
from ...runtime.faults import say_once
from ...runtime.options import Options
from . import earlier, private
from .arrays import floats
from .blame import Finding, UndecidedError, bad_elements, judge
from .calls import Call, Leaf, badness
from .interpreter import inside
from .rerun import Run, one_device, rerun, unobserved
from .story import CARRY_ON, called_at, graph_of, tell
from .tape import CannotRerunError, Where
from .walk import find_made, trace

#: Calls that end without a raise may be run again for this many ops, then ever more rarely.
PATIENCE = 20_000
_CHEAPEST_RUN = 200


@dataclass
class _Habit:
    """Calls of one function with NaN or inf in the same inputs and results."""

    ops: int = 0
    skipped: int = 0
    #: What tracing again said of a cached run that could not decide.
    is_healthy: bool = False

    def due(self) -> bool:
        if self.ops < PATIENCE:
            return True
        self.skipped += 1
        return self.skipped > 1 and self.skipped.bit_count() == 1


@dataclass
class _Memory:
    habits: dict[object, _Habit] = field(default_factory=lambda: defaultdict(_Habit))
    #: The origin of the last failure that the program was allowed to carry on from.
    origin: earlier.Origin | None = None


_memories: "weakref.WeakKeyDictionary[Any, _Memory]" = weakref.WeakKeyDictionary()
_differentiating: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


def forget() -> None:
    _memories.clear()


def _memory(function: Any) -> _Memory:
    try:  # by code: a closure or a lambda is a new function at each step
        return _memories.setdefault(getattr(unwrap(function), "__code__", function), _Memory())
    except TypeError:
        return _memories.setdefault(type(function), _Memory())


def differentiates(jaxpr: Any) -> bool:
    if jaxpr not in _differentiating:
        _differentiating[jaxpr] = any(
            inside(Where(), eqn.source_info.name_stack).differentiated for eqn in jaxpr.eqns
        ) or any(map(differentiates, private.subjaxprs(jaxpr)))
    return _differentiating[jaxpr]


def _call_stack() -> Stack:
    stack = frames.stack_of_frame(sys._getframe())
    while stack and stack[-1].owner == "framework":
        stack = stack[:-1]
    return stack


def examine(call: Call, output: Any, options: Options) -> Failure | None:
    leaves = call.results(output)
    found = [badness(leaf.array) for leaf in leaves]
    inputs = [array for _, array in call.inputs()]
    memory = _memory(call.function)
    failure = None
    suspect = any(options.fails(nan, False) for nan, _ in found)
    if not suspect and any(options.fails(*each) for each in found):
        suspect = call.jaxpr is None or differentiates(call.jaxpr())
    if suspect:
        habit = memory.habits[(*found, *map(badness, inputs))]
        if habit.due():
            failure = _diagnose(call, leaves, options, habit)
        if failure and not options.keep_going:
            habit.ops = 0  # a program that catches the error must get the next one too
            return failure
    if failure and (birth := _as_birth(failure)):
        memory.origin = earlier.Origin("made", lambda: birth)
    for number, (leaf, bad) in enumerate(zip(leaves, found, strict=True)):
        if any(bad):
            origin = memory.origin if failure else earlier.inherited(leaf.array, inputs, call.name)
            if origin is None and not suspect:
                where = earlier.here("made", call.name)
                origin = earlier.Origin("made", partial(_birth, call, number, where))
            if origin := origin or memory.origin:
                earlier.remember(leaf.array, origin)
    return failure


def _birth(call: Call, number: int, where: earlier.Origin) -> earlier.Birth | None:
    """The op that made the inf which an earlier call returned. None if it was a literal."""
    outer = where.birth()
    with suppress(Exception):
        run = rerun(call.again, "traced")
        leaf = call.results(run.output)[number]
        with one_device():
            find_made(run.tape)
            element = next(bad_elements(run.value_of(leaf.array)))
            if outer and element.is_made:
                finding = Finding("forward-nonfinite", trace(element), leaf, element)
                return _as_birth(tell(finding, run, call, outer.stack))
    return None


def _as_birth(failure: Failure) -> earlier.Birth | None:
    culprit = failure.diagnosis.culprit
    if failure.culprit is None or culprit is None:
        return None
    return earlier.Birth(failure.culprit.stack, culprit.op, culprit.position)


def _diagnose(call: Call, leaves: list[Leaf], options: Options, habit: _Habit) -> Failure | None:
    def attempt(detail: Any) -> Run:
        run = rerun(call.again, detail)
        habit.ops += max(len(run.tape.ops), _CHEAPEST_RUN)
        return run

    def verdict(run: Run) -> Failure | None:
        with one_device():
            finding = judge(run, call, options)
            return tell(finding, run, call, _call_stack()) if finding else None

    def traced_again(like: list[Leaf], exactly: bool) -> Run | None:
        for detail in ("traced", "python"):
            # The user's code runs here: whatever it raises, there is a plainer way left.
            with suppress(Exception):
                run = attempt(detail)
                return run if _repeats(like, call.results(run.output), exactly) else None
        return None

    # An eager call runs its Python code again in any case. A compiled one is first replayed from
    # its jaxpr, so that a healthy program is not traced again.
    if call.split and (run := traced_again(leaves, exactly=False)):
        return verdict(run)
    try:
        cached = attempt("cached")
    except Exception as error:
        habit.ops = PATIENCE
        return _not_rerun(call, leaves, options, error)
    replayed = call.results(cached.output)
    if not _repeats(leaves, replayed, exactly=False):
        return _not_repeated(call, leaves, replayed, options)
    if call.split:
        return verdict(cached)
    try:
        with one_device():
            if judge(cached, call, options) is None:
                return None
        decided = True
    except UndecidedError:
        decided = False
    if decided or not habit.is_healthy:
        run = traced_again(replayed, exactly=True)
        if run and (run.detail == "traced" or decided) and (failure := verdict(run)):
            return failure
    habit.is_healthy |= not decided
    return verdict(cached) if decided else None


def _repeats(first: list[Leaf], second: list[Leaf], exactly: bool) -> bool:
    """Whether two runs failed alike. A new trace sees today's globals, so it may differ."""
    if len(first) != len(second):
        return False
    pairs = [(floats(a.array), floats(b.array)) for a, b in zip(first, second, strict=True)]
    if any(getattr(a, "shape", None) != getattr(b, "shape", None) for a, b in pairs):
        return False
    known = [(a, b) for a, b in pairs if a is not None and b is not None]
    with np.errstate(all="ignore"):
        if exactly:
            return all(np.allclose(a, b, rtol=1e-2, atol=1e-4, equal_nan=True) for a, b in known)
        return any((~np.isfinite(a) & ~np.isfinite(b)).any() for a, b in known)


def _unexplained(call: Call, leaves: list[Leaf], options: Options, why: str, hint: str) -> Failure:
    leaf = next(leaf for leaf in leaves if options.fails(*badness(leaf.array)))
    what = f"{leaf.label} holds {'NaN' if badness(leaf.array)[0] else 'inf'}"
    kind: Kind = "backward-nonfinite" if leaf.role == "gradient" else "forward-nonfinite"
    stack = _call_stack()
    summary = f"{what}{called_at(stack)}, but {why}"
    trail = [Stop("", what, Site(stack))]
    return Failure.build("jax", kind, summary, trail=trail, hint=hint or None, remarks=[CARRY_ON])


def _not_rerun(
    call: Call, leaves: list[Leaf], options: Options, error: Exception
) -> Failure | None:
    if any(getattr(array, "is_deleted", bool)() for _, array in call.inputs()):
        reason = "it was jitted before recording began, and its donated arguments are gone"
    elif isinstance(error, CannotRerunError):
        reason = str(error)
    else:
        reason = f"that raised {type(error).__name__}: {str(error).strip().splitlines()[:1]}"
    why = f"{call.name} could not be run again op by op: {reason}"
    if any(leaf.role == "gradient" and options.fails(*badness(leaf.array)) for leaf in leaves):
        return _unexplained(call, leaves, options, why, "")
    say_once(f"{call.name} returned NaN or inf, maybe on purpose; {why}")
    return None


def _not_repeated(
    call: Call, leaves: list[Leaf], replayed: list[Leaf], options: Options
) -> Failure:
    with unobserved():
        steady = call.jaxpr is not None or _repeats(leaves, call.results(call.again()), False)
        jax.effects_barrier()
    if steady and not any(any(badness(leaf.array)) for leaf in replayed):
        why = "the unoptimised run is finite, so no line is to blame"
        hint = (
            "the compiler fuses and reorders ops, which changes rounding: clamp what must not "
            "cross zero before a sqrt, log or division."
        )
    else:
        why = "running it again gave another result, so no line can be named"
        hint = "make the function pure: pass random keys and changing state as arguments."
    return _unexplained(call, leaves, options, why, hint)


def filtered(call: Call, options: Options) -> Failure | None:
    """Ask the user's predicate about each node of the backward pass."""
    if options.predicate is None or (call.jaxpr and not differentiates(call.jaxpr())):
        return None
    try:
        run = rerun(call.again, "traced")
    except CannotRerunError as error:
        say_once(f"check= is not applied to {call.name}: {error}")
        return None
    stack = _call_stack()
    graph = graph_of(run, call, stack)
    for node in graph.differentiated():
        if (grads := graph.grads(node)) and options.predicate(node, *grads):
            site = Site(graph.stack(node), node)
            what = f"the check fired on the gradients of {node.name}"
            return Failure.build(
                "jax",
                "filter",
                what,
                culprit=site,
                op=node.name,
                trail=[Stop(node.name, what, site)],
                graph=graph,
                node=node,
                call=stack,
            )
    return None
