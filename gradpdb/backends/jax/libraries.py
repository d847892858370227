"""What is known of the insides of libraries, to speak of a program as its author would.

Diffrax, Optimistix and Lineax are built on Equinox. If any of this no longer fits, a position or a
name is less telling, or a library's way with NaN is judged as any other code's.
"""

import gc
import os
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import jax
import numpy as np

from . import private
from .tape import Mark

_EQUINOX = f"-packages{os.sep}equinox{os.sep}"
_OPTAX = f"{os.sep}optax{os.sep}"
_ODEINT = os.path.join(private.DIRECTORY, "experimental", "ode.py")
_EQUINOX_LAYERS = os.path.join("equinox", "nn", "")
_LOOPS = os.path.join("equinox", "internal", "_loop", "")
#: Where a library passes a derivative rule of the user's on to JAX.
_RULE_WRAPPERS = (
    os.path.join("equinox", "_ad.py"),
    os.path.join("flax", "core", "lift.py"),
    os.path.join("flax", "linen", "transforms.py"),
    os.path.join("flax", "nnx", "transforms", "autodiff.py"),
)
#: Classes, each with its package.
_PACKAGING = (
    *(("Variable", "flax.nnx"), ("NodeStates", "flax.nnx"), ("AxisMetadata", "flax.core")),
    ("OptimizerState", "jax.example_libraries"),  # NumPyro's optimizers keep the parameters in it
)
#: The variable that counts the forward steps, in a frame for which `counts_steps` holds.
STEP = "step"


def is_plumbing(code: CodeType) -> bool:
    """Equinox's transformations hand whole models around. Noting those would double the tracing."""
    return _EQUINOX in code.co_filename and _EQUINOX_LAYERS not in code.co_filename


def worth_noting(code: CodeType, variables: dict[str, Any]) -> dict[str, Any]:
    if not is_plumbing(code):
        return variables
    name = STEP if counts_steps(code) else "self" if wraps_rules(code) else None
    return {name: variables[name]} if name in variables else {}


def is_loop_code(code: CodeType) -> bool:
    return _LOOPS in code.co_filename


def is_loop_machinery(mark: Mark | None) -> bool:
    """Whether a loop or a branch is one of those of which Equinox builds a differentiable while.

    Their iterations are not the steps of that while: they nest, or recompute from checkpoints.
    """
    return bool(mark and mark.shots and is_loop_code(mark.shots[-1].code))


def is_plain_loop(mark: Mark | None) -> bool:
    """Whether it is the one loop of that machinery whose iterations are the steps themselves."""
    return bool(mark and is_loop_machinery(mark) and mark.shots[-1].code.co_name == "while_loop")


def counts_steps(code: CodeType) -> bool:
    return code.co_name == "new_body_fun" and is_loop_code(code)


def solves_backwards(mark: Mark | None) -> bool:
    """Whether the op was written under the backward rule of Diffrax's `BacksolveAdjoint`."""
    return any(_is_diffrax(s.code, "_loop_backsolve_bwd") for s in (mark.shots if mark else ()))


def is_odeint(code: CodeType) -> bool:
    return code.co_filename == _ODEINT


def is_odeint_loop(params: dict[str, Any]) -> bool:
    """Whether a `while` is the one over the steps of `jax.experimental.ode.odeint`."""
    return bool(params["cond_jaxpr"].jaxpr.debug_info.func_filename == _ODEINT)


def orients_time(code: CodeType) -> bool:
    """Whether this frame's `t` is the time as its solve's caller counts it."""
    return _is_diffrax(code, "WrapTerm.vf", "WrapTerm.vf_prod")


def takes_a_step(code: CodeType) -> bool:
    """Whether this frame's `state` has the `tprev` and `tnext` of a step."""
    return _is_diffrax(code, "loop.<locals>.body_fun_aux")


def allocates_results(mark: Mark) -> bool:
    """Whether it fills a solution with inf, which stays wherever the solve saves nothing."""
    return any(_is_diffrax(s.code, "diffeqsolve.<locals>._allocate_output") for s in mark.shots)


def _is_diffrax(code: CodeType, *names: str) -> bool:
    return code.co_qualname in names and f"{os.sep}diffrax{os.sep}" in code.co_filename


def wraps_rules(code: CodeType) -> bool:
    return code.co_filename.endswith(_RULE_WRAPPERS)


def wrapped_name(variables: dict[str, Any]) -> str | None:
    """From a frame for which `wraps_rules` holds, the name of the function that has the rule."""
    return getattr(getattr(variables.get("self"), "fn", None), "__name__", None)


def wraps_results(file: str) -> bool:
    """Whether this is a `jit` of a library's, which returns the user's result in a tuple."""
    return file.endswith(os.path.join("equinox", "_jit.py")) or returns_arguments(file)


def returns_arguments(file: str) -> bool:
    """Whether that tuple begins with the arguments as the call has left them."""
    return file.endswith(os.path.join("flax", "nnx", "transforms", "compilation.py"))


def is_guard(code: CodeType) -> bool:
    return code.co_qualname.startswith("apply_if_finite.") and _OPTAX in code.co_filename


def is_in_guard(mark: Mark) -> bool:
    """Whether the op was written under the `update` of `optax.apply_if_finite`."""
    return any(is_guard(shot.code) for shot in mark.shots)


def is_guard_running() -> bool:
    frame: Any = sys._getframe()
    while frame is not None and not is_guard(frame.f_code):
        frame = frame.f_back
    return frame is not None


def may_have_guard() -> bool:
    return hasattr(sys.modules.get("optax"), "ApplyIfFiniteState")


def has_guard() -> bool:
    """Whether the state of such a guard exists. This searches the heap, to need no patch."""
    cls = sys.modules["optax"].ApplyIfFiniteState
    states = (each for each in gc.get_referrers(cls) if type(each) is cls)
    counts = (leaf for each in states for leaf in jax.tree.leaves(each.notfinite_count))
    return any(type(each) in (private.ArrayImpl, np.ndarray) for each in counts)


def repeatable(function: Any, call: Callable[[], Any]) -> Callable[[], Any]:
    """To be asked before the first call. The function that `nnx.grad` makes uses up a queue."""
    if type(function).__name__ != "GradFn" or not hasattr(function, "nondiff_states"):
        return call
    queued = list(function.nondiff_states)

    def again() -> Any:
        function.nondiff_states.clear()
        function.nondiff_states.extend(queued)
        return call()

    return again


def workspaces(tree: Any) -> tuple[str, ...]:
    """The paths of what solvers have left of their trials: a rejected one may be NaN there."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=_is_solution)
    return tuple(f"{jax.tree_util.keystr(path)}.state" for path, x in nodes if _is_solution(x))


def _is_solution(node: Any) -> bool:
    return type(node).__name__ == "Solution" and type(node).__module__.startswith("optimistix")


def is_packaging(node: Any) -> bool:
    """Whether it is a library's pytree node that the user does not write in a path."""
    return any(
        (cls.__name__, cls.__module__.rpartition(".")[0]) in _PACKAGING
        for cls in type(node).__mro__
    )


def contents(packaging: Any) -> list[Any]:
    """The pytrees in it, in the order of its leaves. Empty if it only boxes arrays."""
    if type(packaging).__name__ == "OptimizerState":
        return [packaging.tree_def.unflatten(packaging.packed_state)]
    return (
        list(getattr(packaging, "states", ())) if type(packaging).__name__ == "NodeStates" else []
    )
