"""Run a call a second time, op by op, and leave the program as it was."""

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, Literal, NamedTuple

import jax

from ...model.findings.doubts import CannotRerunError, Obstacle
from ...runtime.patching import patch
from . import private
from .interpreter import RECOMPUTED, CallbackRaisedError, Interpreter, inside, refuse_effects
from .isolation import no_full_collections, one_device, unobserved
from .jaxprs import PASTED, SKIPPED, STEPPED_INTO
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
    #: For one that had no output, because a callback raised.
    stop: CallbackRaisedError | None = None


class _Stepper(private.EvalTrace):  # type: ignore[misc]
    """The trace below all others. Python code that branches on values runs under it as usual."""

    def __init__(self, marks: Marks, every_iteration: bool) -> None:
        super().__init__()
        self.interpreter = Interpreter(Tape(), marks, every_iteration)
        self._marks = marks
        self._cache_key = private.cache_key.value
        self._meshes: list[Any] = []

    def process_primitive(self, primitive: Any, args: Any, params: dict[str, Any], /) -> Any:
        if primitive.name in SKIPPED:
            return []
        refuse_effects(primitive.name)
        source = private.current_source()
        mark, order = self._marks.of(source.traceback)
        where = inside(Where(mark, order=order), source.name_stack)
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

    def process_map(self, primitive: Any, *rest: Any) -> None:
        """Were an old JAX's `pmap` just run, its results would look like bad data."""
        refuse_effects(primitive.name)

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


def _is_in_backward_rule() -> bool:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not call_program.__code__:
        if frame.f_code.co_name == private.BACKWARD_RULE:
            return True
        frame = frame.f_back
    return False


def _note_results(undo: ExitStack, stepper: _Stepper, traced: bool) -> None:
    """Tell the tape what each differentiated function returned."""

    def noting(differentiate: Callable[..., Any], roles: tuple[str, ...]) -> Callable[..., Any]:
        def differentiated(*args: Any, **kwargs: Any) -> Any:
            # What a backward rule computes in order to differentiate it is a forward pass again.
            with jax.named_scope(RECOMPUTED) if _is_in_backward_rule() else nullcontext():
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


def rerun(
    function: Callable[[], Any],
    detail: Detail,
    *,
    every_iteration: bool = False,
    may_stop: bool = False,
) -> Run:
    """Long loops run compiled, unless `every_iteration`. With `may_stop`, a callback may raise."""
    if not private.SECOND_RUN.usable():
        raise CannotRerunError(Obstacle.PRIVATE_NAME, private.SECOND_RUN.missing or "")
    if detail != "cached" and not private.VARIABLES.usable():
        raise CannotRerunError(Obstacle.PRIVATE_NAME, private.VARIABLES.missing or "")
    private.NESTED_POSITIONS.usable()
    private.ORDERS.usable()
    output = stop = None
    with _one_at_a_time, unobserved(), jax.check_tracer_leaks(False), ExitStack() as undo:
        undo.enter_context(no_full_collections())
        marks = Marks() if detail == "cached" else Marker(undo, notes=detail == "traced")
        stepper = _Stepper(marks, every_iteration)
        _note_results(undo, stepper, detail != "cached")
        if detail != "cached":  # a jaxpr from the cache has no marks
            undo.callback(private.cache_key.set_local, private.cache_key.swap_local(object()))
        try:
            with private.set_current_trace(stepper):
                output = call_program(function)
        except CallbackRaisedError as error:
            if not may_stop:
                raise
            stop = error
    return Run(stepper.interpreter.tape, output, stepper.interpreter.value_of, detail, stop)
