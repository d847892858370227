"""Run a call a second time, op by op, and leave the program as it was."""

import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from ...model.findings.doubts import CannotRerunError, Obstacle
from ...runtime.patching import patch
from . import private
from .interpreter import (
    PASTED,
    SKIPPED,
    STEPPED_INTO,
    Interpreter,
    inside,
    refuse_effects,
)
from .marks import Marker, Marks, call_program
from .notes import note_p
from .primitives import evaluator, local
from .tape import Tape, TapeValue, Where

#: "cached" interprets the jaxprs that were compiled. The others trace the program anew, for the
#: Python variables of each line, and with "traced" for the arrays too.
Detail = Literal["cached", "python", "traced"]

_one_at_a_time = threading.RLock()

_pasted_p = private.Primitive(PASTED)
_pasted_p.multiple_results = True
_pasted_p.def_abstract_eval(lambda *avals, jaxpr: jaxpr.out_avals)


class Run(NamedTuple):
    """A finished second run: its tape, and what it returned."""

    tape: Tape
    output: Any
    value_of: Callable[[Any], TapeValue]
    detail: Detail


@contextmanager
def one_device() -> Iterator[None]:
    """The context in which a tape's ops are evaluated."""
    with (
        private.use_abstract_mesh(private.NO_ABSTRACT_MESH),
        private.use_concrete_mesh(private.NO_CONCRETE_MESH),
    ):
        yield


class _Muted:
    """A stream that drops what this thread writes, and nothing of the other threads'."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)


@contextmanager
def unobserved() -> Iterator[None]:
    """Drop what the program prints, pass its breakpoints, and put its global generators back."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        patch(undo, sys, "stdout", _Muted(sys.stdout))
        patch(undo, sys, "stderr", _Muted(sys.stderr))
        patch(undo, sys, "breakpointhook", lambda *args, **kwargs: None)
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        yield


class _Stepper(private.EvalTrace):  # type: ignore[name-defined,misc]
    """The trace below all others. Python code that branches on values runs under it as usual."""

    def __init__(self, marks: Marks) -> None:
        super().__init__()
        self.interpreter = Interpreter(Tape(), marks)
        self._marks = marks
        self._cache_key = private.cache_key.value
        self._meshes: list[Any] = []

    def process_primitive(self, primitive: Any, args: Any, params: dict[str, Any], /) -> Any:
        if primitive.name in SKIPPED:
            return []
        refuse_effects(primitive.name)
        source = private.current_source()
        where = inside(Where(self._marks.of(source.traceback)), source.name_stack)
        # Under the program's own cache key, so that each op is compiled once for all runs.
        key = private.cache_key.swap_local(self._cache_key)
        self._marks.evaluating = True
        try:
            with private.set_current_trace(private.eval_trace):
                results = self._evaluate(primitive, list(args), params, where)
        finally:
            self._marks.evaluating = False
            private.cache_key.set_local(key)
        return results if primitive.multiple_results else results[0]

    def _evaluate(
        self, primitive: Any, args: list[Any], params: dict[str, Any], where: Where
    ) -> Sequence[Any]:
        interpreter = self.interpreter
        inputs = [interpreter.value_of(arg, where) for arg in args]
        if primitive is note_p:
            interpreter.tape.note(inputs[0], (), **params)
            return []
        if primitive.name in STEPPED_INTO:
            with one_device():
                outputs = interpreter.run(primitive, params, inputs, where)
            types = primitive.abstract_eval(*map(jax.typeof, args), **params)[0]
            self._meshes += [getattr(getattr(a, "sharding", None), "mesh", None) for a in args]
            results = [self._typed(v.data, aval) for v, aval in zip(outputs, types, strict=True)]
        else:
            results = primitive.impl(*args, **params)
            results = results if primitive.multiple_results else [results]
            if primitive.name in ("device_put", "stage", "reshard", "sharding_constraint"):
                outputs = inputs
            else:
                evaluate, data = evaluator(primitive, params), [local(each) for each in results]
                outputs = interpreter.tape.add(primitive.name, inputs, where, evaluate, data)
        for result, value in zip(results, outputs, strict=True):
            interpreter.remember(result, value)
        return results

    def _typed(self, data: Any, aval: Any) -> Any:
        """An array of the type that the program expects back."""
        if aval.dtype == jax.dtypes.float0:
            return data
        if not isinstance(data, jax.Array) or jax.typeof(data).weak_type != aval.weak_type:
            with one_device():
                data = private.convert(jax.device_put(data), aval.dtype, aval.weak_type)
        if aval.sharding.mesh.explicit_axes:
            for mesh in (private.concrete_mesh(), *self._meshes):
                if isinstance(mesh, jax.sharding.Mesh) and mesh.abstract_mesh == aval.sharding.mesh:
                    return jax.device_put(data, jax.NamedSharding(mesh, aval.sharding.spec))
        return data

    def process_call(self, primitive: Any, function: Any, args: Any, params: Any, /) -> Any:
        with private.set_current_trace(self):
            return function.call_wrapped(*args)

    def process_custom_jvp_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        return self.process_call(primitive, function, rest[-1], {})

    process_custom_vjp_call = process_custom_jvp_call

    def process_shard_map(self, primitive: Any, function: Any, args: Any, **params: Any) -> Any:
        """Trace the body, so that each shard can run it."""
        trees = []

        def staged(*operands: Any) -> list[Any]:
            trace, types = private.trace_context.trace, [jax.typeof(x) for x in operands]
            with private.set_current_trace(self):
                if private.HAS_SUBFUNS:
                    everything = {**params, "subfuns": (function,)}
                    trees.append(primitive.bind_with_trace(trace, operands, types, everything))
                else:
                    trees.append(primitive.bind_with_trace(trace, (function, *operands), params))
            return list(trees[0])

        self._meshes.append(params["mesh"])
        closed = jax.make_jaxpr(staged)(*args)
        results = self.process_primitive(_pasted_p, args, {"jaxpr": closed})
        return trees[0].update(results) if hasattr(trees[0], "update") else results


def _note_results(undo: ExitStack, stepper: _Stepper, traced: bool) -> None:
    """Tell the tape what each differentiated function returned."""

    def noting(differentiate: Callable[..., Any], roles: tuple[str, ...]) -> Callable[..., Any]:
        def differentiated(*args: Any, **kwargs: Any) -> Any:
            results = differentiate(*args, **kwargs)
            trace = private.trace_context.trace
            ours = trace is stepper or (traced and threading.get_ident() == thread)
            if ours and (roles[-1] == "tangent" or private.is_differentiating(sys._getframe(1))):
                for role, tree in zip(roles, results, strict=False):
                    for leaf in jax.tree.leaves(tree if len(roles) > 1 else list(tree)):
                        if isinstance(leaf, jax.Array):
                            label = "loss" if role == "primal" and not leaf.ndim else role
                            note_p.bind(leaf, label=label, axes=())
            return results

        return differentiated

    thread = threading.get_ident()
    patch(undo, private.ad, "linearize", noting(private.ad.linearize, ("primal",)))
    patch(undo, private.api, "_jvp", noting(private.api._jvp, ("primal", "tangent")))


def rerun(function: Callable[[], Any], detail: Detail) -> Run:
    if not private.SECOND_RUN.usable():
        raise CannotRerunError(Obstacle.PRIVATE_NAME, private.SECOND_RUN.missing or "")
    if detail != "cached" and not private.VARIABLES.usable():
        raise CannotRerunError(Obstacle.PRIVATE_NAME, private.VARIABLES.missing or "")
    private.NESTED_POSITIONS.usable()
    with _one_at_a_time, unobserved(), jax.check_tracer_leaks(False), ExitStack() as undo:
        marks = Marks() if detail == "cached" else Marker(undo, notes=detail == "traced")
        stepper = _Stepper(marks)
        _note_results(undo, stepper, detail != "cached")
        if detail != "cached":  # a jaxpr from the cache has no marks
            undo.callback(private.cache_key.set_local, private.cache_key.swap_local(object()))
        with private.set_current_trace(stepper):
            output = call_program(function)
    return Run(stepper.interpreter.tape, output, stepper.interpreter.value_of, detail)
