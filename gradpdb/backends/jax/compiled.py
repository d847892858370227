"""Compile a loop's body so that any stretch of its iterations can be run, with no effects.

The jaxpr is staged anew and not just called, to leave out prints, notes and shardings.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import hasty, private
from .arrays import floats, to_host
from .jaxprs import CALLS, UNCHANGING, callee, is_passed_over, op_file, size_of
from .primitives import on_one_device

Arrays = Sequence[Any]

#: A NaN with bits that no op gives by itself. Moving it keeps them, and so as a rule does
#: arithmetic: after many iterations it still shows as one that was written or passed in.
_TAGS: dict[Any, Any] = {
    np.dtype(np.float32): np.uint32(0x7FC0_5A5A),
    np.dtype(np.float64): np.uint64(0x7FF8_0B4B_4000_0000),
}
#: A body of many ops on small arrays takes longer to compile than to run.
_MANY_OPS, _FEW_BYTES = 500, 1024


def tagged(array: Any, where: Any) -> Any:
    """A copy of the array with those elements, which are NaN, tagged."""
    if (tag := _TAGS.get(getattr(array, "dtype", None))) is None or not np.any(where):
        return array
    copy = np.array(to_host(array))
    copy.view(tag.dtype)[where] = tag
    return copy


def is_tagged(host: np.ndarray) -> Any:
    if (tag := _TAGS.get(host.dtype)) is None:
        return np.False_
    bits, negated = host.view(tag.dtype), np.negative(tag.view(host.dtype)).view(tag.dtype)
    return (bits == tag) | (bits == negated)


def _literal(value: Any, internal: bool) -> Any:
    host = None if internal else floats(value)
    return value if host is None else tagged(value, np.isnan(host))


def _stage(closed: Any, internal: bool, *inputs: Any) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    consts = getattr(closed, "consts", ())
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *inputs), strict=True))

    def read(atom: Any) -> Any:
        return _literal(atom.val, internal) if type(atom) is private.Literal else values[atom]

    for eqn in jaxpr.eqns:
        if not is_passed_over(eqn):
            results = _apply(eqn.primitive, eqn.params, [*map(read, eqn.invars)], internal)
            values.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _apply(primitive: Any, params: dict[str, Any], operands: list[Any], internal: bool) -> Arrays:
    name = primitive.name
    if name in UNCHANGING:
        return operands
    if name in CALLS:
        jaxpr, operands = callee(name, params, operands)
        return _stage(jaxpr, bool(op_file(jaxpr)) if name == "jit" else internal, *operands)
    if name == "cond":
        branches = [partial(_stage, each, internal) for each in params["branches"]]
        return lax.switch(operands[0], branches, *operands[1:])  # type: ignore[no-any-return]
    if name == "while":
        fixed = params["cond_nconsts"] + params["body_nconsts"]
        goes_on, step = _while_parts(params, operands[:fixed], internal)
        return lax.while_loop(goes_on, step, operands[fixed:])  # type: ignore[no-any-return]
    if name == "scan":
        fixed, carried = private.scan_sizes(params)

        def body(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            results = _stage(params["jaxpr"], internal, *operands[:fixed], *carry, *row)
            return results[:carried], results[carried:]

        carry, rows = operands[fixed : fixed + carried], operands[fixed + carried :]
        carry, columns = lax.scan(body, carry, rows, params["length"], params["reverse"])
        return [*carry, *columns]
    primitive, params = on_one_device(primitive, params)
    results = primitive.bind(*operands, **params)
    return results if primitive.multiple_results else [results]  # type: ignore[no-any-return]


def _while_parts(params: dict[str, Any], consts: Arrays, internal: bool) -> tuple[Any, Any]:
    tested, fixed = consts[: params["cond_nconsts"]], consts[params["cond_nconsts"] :]

    def going(carry: list[Any]) -> Any:
        return _stage(params["cond_jaxpr"], internal, *tested, *carry)[0]

    def step(carry: list[Any]) -> list[Any]:
        results = _stage(params["body_jaxpr"], internal, *fixed, *carry)
        if not params["cond_jaxpr"].out_avals[0].shape:
            return results
        mask = going(carry)  # under vmap, an element that has finished keeps its carry
        return [
            lax.select(lax.broadcast_in_dim(mask, old.shape, range(mask.ndim)), new, old)
            for old, new in zip(carry, results, strict=True)
        ]

    return (lambda carry: jnp.any(going(carry))), step


def scan_stretch(params: dict[str, Any], internal: bool, size: int) -> Callable[..., Any]:
    """Takes `size` rows, and runs those from `start` to `stop`. Gives the carry and `size` rows."""
    jaxpr, (_, carried) = params["jaxpr"], private.scan_sizes(params)

    def advance(consts: Arrays, carry: Arrays, rows: Arrays, start: Any, stop: Any) -> Any:
        def body(at: Any, state: Any) -> Any:
            row = [lax.dynamic_index_in_dim(each, at, keepdims=False) for each in rows]
            results = _stage(jaxpr, internal, *consts, *state[0], *row)
            pairs = zip(state[1], results[carried:], strict=True)
            return results[:carried], [lax.dynamic_update_index_in_dim(*p, at, 0) for p in pairs]

        columns = [jnp.zeros((size, *a.shape), a.dtype) for a in jaxpr.out_avals[carried:]]
        return lax.fori_loop(start, stop, body, (list(carry), columns))

    return jax.jit(advance)


def while_stretch(params: dict[str, Any], internal: bool) -> Callable[..., Any]:
    """Runs `most` iterations, unless the loop ends sooner. Gives their number and the carry."""

    def advance(consts: Arrays, carry: Arrays, most: Any) -> Any:
        goes_on, step = _while_parts(params, consts, internal)
        return lax.while_loop(
            lambda state: (state[0] < most) & goes_on(state[1]),
            lambda state: (state[0] + 1, step(state[1])),
            (jnp.zeros_like(most), list(carry)),
        )

    size = size_of(params["body_jaxpr"])
    is_like_a_solver = size.ops > _MANY_OPS and size.bytes < size.ops * _FEW_BYTES
    return jax.jit(advance, compiler_options=hasty.options() if is_like_a_solver else None)
