"""Compile with little optimisation, where compiling takes far longer than running."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import jax

#: These halve the time to compile. Ops on small arrays run no slower for them, since their time
#: goes into starting each op.
_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
}
#: No optimisation changes a bit of these: they round as IEEE 754 says, or call LAPACK, or only
#: move and compare. Sums and transcendental functions are not among them.
_EXACT = frozenset(
    """abs argmax argmin clamp convert_element_type div gather lu lu_pivots_to_permutation max min
    nextafter reduce_max reduce_min rem rev scatter select_n sign sort sqrt
    triangular_solve""".split()  # noqa: SIM905
)
_MOST_ELEMENTS = 4096


@cache
def options() -> dict[str, Any]:
    """Those that this version of XLA knows."""
    known = {}
    for name, value in _OPTIONS.items() if jax.default_backend() == "cpu" else ():
        with suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0).lower().compile({name: value})
            known[name] = value
    return known


def one_op(primitive: Any, params: dict[str, Any], operands: Any) -> Callable[..., Any] | None:
    """A function for the op, or None if it is to be compiled as usual."""
    is_small = all(getattr(each, "size", 1) <= _MOST_ELEMENTS for each in operands)
    if primitive.name in _EXACT and is_small and options():
        return _compiled(primitive, **params)
    return None


@lru_cache(1024)
def _compiled(primitive: Any, **params: Any) -> Callable[..., Any]:
    def one_op(*operands: Any) -> Any:
        return primitive.bind(*operands, **params)

    return jax.jit(one_op, compiler_options=options())
