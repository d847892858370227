"""The primitives whose every bit numpy gives too. That spares compiling each for each shape."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .arrays import to_host


def _broadcast(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(x: np.ndarray, new_sizes: Any, dimensions: Any, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return np.array(x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))])


def _window(shape: Any, starts: Any, sizes: Any) -> tuple[slice, ...]:
    triples = zip(starts, shape, sizes, strict=True)
    firsts = [min(max(int(start), 0), length - size) for start, length, size in triples]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _updated(x: np.ndarray, update: np.ndarray, *starts: Any) -> np.ndarray:
    result = np.array(x)
    result[_window(x.shape, starts, update.shape)] = update
    return result


def _select(which: np.ndarray, *cases: np.ndarray) -> Any:
    return np.where(which, cases[1], cases[0]) if which.dtype == bool and cases[1:] else None


def _convert(x: np.ndarray, new_dtype: Any, **_: Any) -> Any:
    is_exact = x.dtype == new_dtype or (x.dtype == bool and new_dtype in _PLAIN)
    return x.astype(new_dtype, copy=False) if is_exact else None


def _pad(x: np.ndarray, value: np.ndarray, padding_config: Any) -> Any:
    if not x.ndim or any(low < 0 or high < 0 or between for low, high, between in padding_config):
        return None
    return np.pad(x, [sides[:2] for sides in padding_config], constant_values=value)


def _split(x: np.ndarray, sizes: Any, axis: int) -> list[np.ndarray]:
    return [np.array(part) for part in np.split(x, np.cumsum(sizes[:-1], dtype=int), axis)]


#: They round nothing. One that gives None leaves the op to JAX.
_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "stop_gradient": lambda x: x,
    "slice": _slice,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "dynamic_slice": lambda x, *at, slice_sizes: np.array(x[_window(x.shape, at, slice_sizes)]),
    "dynamic_update_slice": _updated,
    "select_n": _select,
    "convert_element_type": _convert,
    "copy": lambda x: x,
    "pad": _pad,
    "split": _split,
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "unstack": lambda x, axis: [np.array(part) for part in np.moveaxis(x, axis, 0)],
    "reduce_or": lambda x, axes, **_: x.any(tuple(axes)) if x.dtype == bool else None,
    "reduce_and": lambda x, axes, **_: x.all(tuple(axes)) if x.dtype == bool else None,
}
_TESTS: dict[str, Any] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "is_finite": np.isfinite,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
}
#: IEEE 754 fixes their results.
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}
#: For floats, these would differ in the sign of a zero.
_OF_INTEGERS = {"max": np.maximum, "min": np.minimum}
#: Above this, compiling an op takes less time than numpy's several passes over the elements.
_MOST_ELEMENTS = 2**16
_PLAIN = frozenset(map(np.dtype, ("bool", "int32", "int64", "uint32", "float32", "float64")))


def with_numpy(name: str, params: dict[str, Any], operands: Sequence[Any]) -> list[Any] | None:
    """The results, or None if JAX has to compute it."""
    function = (
        _MOVES.get(name) or _TESTS.get(name) or _ARITHMETIC.get(name) or _OF_INTEGERS.get(name)
    )
    if function is None or not all(isinstance(getattr(x, "dtype", 0), np.dtype) for x in operands):
        return None
    hosts = [to_host(each) for each in operands]
    if name in _MOVES:
        result = function(*hosts, **params)
        return result if result is None or type(result) is list else [np.asarray(result)]
    dtype = hosts[0].dtype
    if dtype not in _PLAIN or any(x.dtype != dtype for x in hosts) or any(params.values()):
        return None
    if max(x.size for x in hosts) > _MOST_ELEMENTS or (name in _OF_INTEGERS and dtype.kind == "f"):
        return None
    with np.errstate(all="ignore"):
        result = np.asarray(function(*hosts))
        if result.dtype.kind != "f":
            return [result]
        # Whether a result too small to be normal becomes zero depends on the device.
        is_subnormal = (np.abs(result) < np.finfo(dtype).tiny) & (result != 0)
    return None if is_subnormal.any() else [result]
