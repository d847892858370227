"""From a call with a non-finite result to a `Finding`, or to the verdict that it is none."""

import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from inspect import unwrap
from typing import Any

import jax
import numpy as np

from ...explain import obstacle_words
from ...model import Finding, Site
from ...model.findings import doubts
from ...model.findings.doubts import CannotRerunError, Obstacle
from ...model.findings.graphs import Checked, CheckFired
from ...model.findings.values import Made
from ...runtime.faults import report_fault, say_once
from ...runtime.options import Options
from . import FRAMEWORK, earlier, jaxprs, libraries, private, progress
from .arrays import floats
from .blame import BadResult, UndecidedError, bad_elements, judge
from .calls import CheckedCall, Leaf, badness, program_stack
from .events import finding_of, graph_of
from .interpreter import inside
from .isolation import one_device, unobserved
from .marks import read_traceback
from .rerun import Run, rerun
from .tape import Where
from .unexplained import not_rerun, obstacle_of, without_culprit
from .walk import find_made, is_made, trace

#: Calls that end without a raise may be run again for this many ops, then ever more rarely.
PATIENCE = 20_000
_CHEAPEST_RUN = 200
_TOO_LARGE = (Obstacle.TOO_MANY_OPS, Obstacle.TOO_MANY_GIGABYTES, Obstacle.NO_TEMPORARY_FILE)
_COMPARED_AT_ONCE = 2**20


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
    """What has been learned about one function's calls."""

    habits: dict[object, _Habit] = field(default_factory=lambda: defaultdict(_Habit))
    #: The origin of the last failure that the program was allowed to carry on from.
    origin: earlier.Origin | None = None
    #: Whether a failure of it has been postponed.
    has_waited: bool = False


_memories: "weakref.WeakKeyDictionary[Any, _Memory]" = weakref.WeakKeyDictionary()
_differentiating: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


def forget() -> None:
    _memories.clear()


def memory_of(function: Any) -> _Memory:
    try:  # by code: a closure or a lambda is a new function at each step
        return _memories.setdefault(getattr(unwrap(function), "__code__", function), _Memory())
    except TypeError:
        return _memories.setdefault(type(function), _Memory())


def differentiates(jaxpr: Any) -> bool:
    if jaxpr not in _differentiating:
        _differentiating[jaxpr] = any(
            inside(Where(), eqn.source_info.name_stack).differentiated
            or any(map(differentiates, private.inner_jaxprs(eqn.params)))
            for eqn in jaxpr.eqns
        )
    return _differentiating[jaxpr]


def examine(call: CheckedCall, output: Any, options: Options) -> Finding | None:
    leaves = call.results(output)
    found = [badness(leaf.array) for leaf in leaves]
    inputs = [array for _, array in call.inputs()]
    memory = memory_of(call.function)
    finding = None
    suspect = any(options.fails(nan, False) for nan, _ in found)
    if not suspect and any(options.fails(*each) for each in found):
        suspect = call.jaxpr is None or differentiates(call.jaxpr())
    if suspect:
        habit = memory.habits[(*found, *map(badness, inputs))]
        if habit.due():
            finding = _diagnose(call, output, options, habit)
        if finding and not options.keep_going:
            habit.ops = 0  # a program that catches the error must get the next one too
            return finding
    if finding and (birth := as_birth(finding)):
        memory.origin = earlier.Origin("made", lambda: birth)
    for number, (leaf, bad) in enumerate(zip(leaves, found, strict=True)):
        if any(bad):
            origin = memory.origin if finding else earlier.inherited(leaf.array, inputs, call.name)
            if origin is None and not suspect:
                where = earlier.here("made", call.name)
                origin = earlier.Origin("made", partial(_birth, call, number, where))
            if origin := origin or memory.origin:
                earlier.remember(leaf.array, origin)
    return finding


def _birth(call: CheckedCall, number: int, where: earlier.Origin) -> earlier.EarlierBirth | None:
    """The op that made the inf which an earlier call returned. None if it was a literal."""
    outer = where.birth()
    with suppress(Exception):
        run = rerun(call.again, "traced")
        leaf = call.results(run.output)[number]
        with one_device():
            find_made(run.tape)
            element = next(bad_elements(run.value_of(leaf.array)))
            if outer and is_made(way := trace(element)):
                call.stack = outer.stack
                result = BadResult("forward-nonfinite", way, leaf, element)
                return as_birth(finding_of(result, run, call))
    return None


def as_birth(finding: Finding) -> earlier.EarlierBirth | None:
    culprit = finding.culprit
    if culprit is None or culprit.site is None:
        return None
    outside = culprit.out_of_range if isinstance(culprit, Made) else None
    birth = earlier.EarlierBirth(culprit.site.stack, culprit.op, finding.position)
    return birth._replace(out_of_range=outside)


def _diagnose(call: CheckedCall, output: Any, options: Options, habit: _Habit) -> Finding | None:
    """Whatever goes wrong in here, the bad result is not dropped."""
    if not call.stack:  # one that was postponed has that of its own moment
        call.take_names_from(program_stack())
    leaves = call.results(output)
    try:
        with progress.announced(call.name):
            return _run_again(call, leaves, options, habit)
    except CannotRerunError as error:
        why = error
    except Exception as error:
        report_fault("diagnosing a JAX call", error)
        why = CannotRerunError(Obstacle.UNKNOWN)
    habit.ops = PATIENCE
    return not_rerun(call, leaves, options, why)


def _run_again(
    call: CheckedCall, leaves: list[Leaf], options: Options, habit: _Habit
) -> Finding | None:
    def attempt(detail: Any) -> Run:
        run = rerun(call.again, detail)
        habit.ops += max(len(run.tape.ops) + run.tape.iterations, _CHEAPEST_RUN)
        return run

    def verdict(run: Run) -> Finding | None:
        with one_device():
            result = judge(run, call, options)
            return finding_of(result, run, call) if result else None

    def traced_again(like: list[Leaf], exactly: bool) -> Run | None:
        for detail in ("traced", "python"):
            try:
                run = attempt(detail)
                return run if _repeats(like, call.results(run.output), exactly) else None
            except Exception as error:  # the user's code runs here, and a plainer way is left
                if call.split and obstacle_of(error).obstacle in _TOO_LARGE:
                    raise
        return None

    if any(getattr(array, "is_deleted", bool)() for _, array in call.inputs()):
        raise CannotRerunError(
            Obstacle.DONATION_KEPT if options.keep_donation else Obstacle.DONATED
        )
    # An eager call runs its Python code again in any case. A compiled one is first replayed from
    # its jaxpr, so that a healthy program is not traced again.
    if call.split and (run := traced_again(leaves, exactly=False)):
        return verdict(run)
    # But each run of a solver compiles its loops, so there the first run is made to serve for both.
    if not habit.ops and _has_solver(call):
        run = traced_again(leaves, exactly=True)
        if run and run.detail == "traced":
            habit.is_healthy = (finding := verdict(run)) is None
            return finding
    try:
        cached = attempt("cached")
    except Exception as error:
        raise obstacle_of(error) from None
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
        cached.tape.storage.shrink()
        run = traced_again(replayed, exactly=True)
        if run and (run.detail == "traced" or decided) and (finding := verdict(run)):
            return finding
    habit.is_healthy |= not decided
    return verdict(cached) if decided else None


def _has_solver(call: CheckedCall) -> bool:
    eqns = jaxprs.equations(call.jaxpr()) if call.jaxpr else ()
    loops = (eqn.source_info.traceback for eqn in eqns if eqn.primitive.name in ("while", "scan"))
    return any(libraries.is_loop_machinery(read_traceback(each)) for each in loops if each)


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
            return all(_is_close(a.reshape(-1), b.reshape(-1)) for a, b in known)
        return any((~np.isfinite(a) & ~np.isfinite(b)).any() for a, b in known)


def _is_close(a: np.ndarray, b: np.ndarray) -> bool:
    parts = (slice(at, at + _COMPARED_AT_ONCE) for at in range(0, a.size, _COMPARED_AT_ONCE))
    return all(
        np.allclose(a[part], b[part], rtol=1e-2, atol=1e-4, equal_nan=True) for part in parts
    )


def _not_repeated(
    call: CheckedCall, leaves: list[Leaf], replayed: list[Leaf], options: Options
) -> Finding:
    with unobserved():
        steady = call.jaxpr is not None or _repeats(leaves, call.results(call.again()), False)
        jax.effects_barrier()
    is_finite = steady and not any(any(badness(leaf.array)) for leaf in replayed)
    doubt = doubts.OnlyWhenOptimised() if is_finite else doubts.Impure()
    return without_culprit(call, leaves, options, doubt)


def filtered(call: CheckedCall, options: Options) -> Finding | None:
    """Ask the user's predicate about each node of the backward pass."""
    if options.predicate is None or (call.jaxpr and not differentiates(call.jaxpr())):
        return None
    try:
        run = rerun(call.again, "traced", every_iteration=True)
    except CannotRerunError as error:
        why = obstacle_words(error.obstacle, error.detail)
        say_once(f"check= is not applied to {call.name}: {why}")
        return None
    call.take_names_from(program_stack())
    graph = graph_of(run, call)
    for node in graph.differentiated():
        if (grads := graph.grads(node)) and options.predicate(node, *grads):
            checked = Checked(op=node.name, site=Site(graph.stack(node), node))
            return Finding(
                framework=FRAMEWORK,
                kind="filter",
                symptom=CheckFired(node_label=node.label),
                events=(checked,),
                culprit=checked,
                graph=graph,
                node=node,
                call=call.stack,
            )
    return None
