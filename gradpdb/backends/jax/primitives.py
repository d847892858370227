"""Evaluate one primitive, away from any mesh or device that the program had it on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from .arrays import is_key, to_host


def evaluator(primitive: Any, params: dict[str, Any]) -> Callable[..., Sequence[Any]]:
    if primitive.name == "add_any":  # in some versions, its own rule refuses a literal
        primitive = jax.lax.add_p
    if "sharding" in params or "out_sharding" in params:
        params = {k: None if k in ("sharding", "out_sharding") else v for k, v in params.items()}
    return partial(_evaluate, primitive, params)


def _broadcast(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(x: np.ndarray, new_sizes: Any, dimensions: Any, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


#: Half of a typical program. They round nothing, and numpy spares compiling each for each shape.
_WITH_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "stop_gradient": lambda x: x,
}


def _evaluate(primitive: Any, params: dict[str, Any], *operands: Any) -> Sequence[Any]:
    if primitive.name in _WITH_NUMPY and not is_key(operands[0]):
        return [_WITH_NUMPY[primitive.name](to_host(operands[0]), **params)]
    results = primitive.impl(*operands, **params)
    return results if primitive.multiple_results else [results]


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
