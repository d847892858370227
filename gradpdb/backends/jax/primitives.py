"""Evaluate one primitive, away from any mesh or device that the program had it on."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from . import hasty
from .arrays import is_key, to_host
from .with_numpy import with_numpy


def on_one_device(primitive: Any, params: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if primitive.name == "add_any":  # in some versions, its own rule refuses a literal
        primitive = jax.lax.add_p
    if "sharding" in params or "out_sharding" in params:
        params = {k: None if k in ("sharding", "out_sharding") else v for k, v in params.items()}
    return primitive, params


def evaluator(primitive: Any, params: dict[str, Any]) -> Callable[..., Sequence[Any]]:
    return partial(_evaluate, *on_one_device(primitive, params))


def _evaluate(primitive: Any, params: dict[str, Any], *operands: Any) -> Sequence[Any]:
    if is_foreign(primitive):  # its code expects JAX's arrays
        operands = tuple(map(as_operand, operands))
    elif (by_numpy := with_numpy(primitive.name, params, operands)) is not None:
        return by_numpy
    if not is_foreign(primitive) and (function := hasty.one_op(primitive, params, operands)):
        results = function(*operands)
    else:
        results = primitive.impl(*operands, **params)
    return results if primitive.multiple_results else [results]


@functools.cache
def is_foreign(primitive: Any) -> bool:
    """Whether a library has defined it, by a Python function that computes with JAX."""
    function = primitive.impl
    while isinstance(function, partial):
        function = function.func
    return (getattr(function, "__module__", None) or "jax").partition(".")[0] != "jax"


def as_operand(data: Any) -> Any:
    if isinstance(data, jax.Array) or not hasattr(data, "dtype") or data.dtype == jax.dtypes.float0:
        return data
    return jax.device_put(to_host(data))


def opened(primitive: Any, params: dict[str, Any], operands: Sequence[Any]) -> Any:
    """The jaxpr of what a foreign primitive computes. None if its code cannot be traced."""
    try:
        return jax.make_jaxpr(partial(primitive.impl, **params))(*map(as_operand, operands))
    except Exception:
        return None


def local(array: Any) -> Any:
    """The array, tied to no device or mesh."""
    if isinstance(array, jax.Array) and array.committed:
        return moved(lambda whole: [whole], array)[0]
    return array


def moved(move: Callable[..., Sequence[Any]], *arrays: Any) -> Sequence[Any]:
    """Apply a numpy function that only moves elements along the leading axes."""
    if not (arrays and is_key(arrays[-1])):
        return [np.asarray(result) for result in move(*map(to_host, arrays))]
    results = move(*(np.asarray(jax.random.key_data(array)) for array in arrays))
    kind = jax.random.key_impl(arrays[-1])
    return [jax.random.wrap_key_data(result, impl=kind) for result in results]
