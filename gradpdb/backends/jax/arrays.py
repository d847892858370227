"""Read JAX arrays: for the model, on the host, and quickly for NaN and inf."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import private

_FLOAT32 = np.dtype(np.float32)
_inexact: dict[Any, bool] = {}


def is_inexact(dtype: Any) -> bool:
    if dtype not in _inexact:
        _inexact[dtype] = bool(jax.dtypes.issubdtype(dtype, jnp.inexact))
    return _inexact[dtype]


def is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def to_host(array: Any) -> np.ndarray:
    """A jaxpr's literal is a Python number that carries its dtype."""
    return np.asarray(array, getattr(array, "dtype", None))


def floats(array: Any) -> np.ndarray | None:
    """The elements of what can hold NaN, in a dtype that numpy computes with. Else None."""
    if isinstance(array, (float, complex)):
        return np.asarray(array)
    dtype = getattr(array, "dtype", None)
    if dtype is None or not isinstance(dtype, np.dtype) or not is_inexact(dtype):
        return None
    if isinstance(array, private.Tracer) or not hasattr(array, "__array__"):
        return None
    if type(array) is private.ArrayImpl and (array.is_deleted() or not array.is_fully_addressable):
        return None
    host = np.asarray(array)
    return host if host.dtype.isbuiltin == 1 else host.astype(np.float32)


def on_host(array: Any) -> bool:
    """Whether numpy can read the array where it lies."""
    sharding = array.sharding
    if sharding not in _host_shardings:
        if len(_host_shardings) > 1000:
            _host_shardings.clear()
        devices = sharding.device_set
        _host_shardings[sharding] = len(devices) == 1 and next(iter(devices)).platform == "cpu"
    return _host_shardings[sharding]


_host_shardings: dict[Any, bool] = {}


@jax.jit
def _finite_on_device(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def all_finite(leaves: Iterable[Any]) -> bool:
    """The check that every healthy call pays for: one read of each result, and no copy."""
    pending = []
    for leaf in leaves:
        if type(leaf) is not private.ArrayImpl:
            if (host := floats(leaf)) is not None and not np.isfinite(host).all():
                return False
        elif not is_inexact(leaf.dtype):
            continue
        elif on_host(leaf):
            if not is_finite(np.asarray(leaf)):
                return False
        elif leaf.is_fully_addressable:
            pending.append(_finite_on_device(leaf))
    return all(pending)


def is_finite(host: np.ndarray) -> bool:
    # A sum of squares needs no temporary. It can overflow, so only "finite" is final.
    if host.dtype is _FLOAT32 and host.flags.c_contiguous and np.vdot(host, host) < np.inf:
        return True
    return bool(np.isfinite(host).all())


class ArrayReader:
    """The model's `ArrayType` for `jax.Array`."""

    def layout(self, array: Any) -> tuple[str, tuple[int, ...]]:
        return str(array.dtype), tuple(array.shape)

    def to_numpy(self, array: Any) -> np.ndarray | None:
        if type(array) is not private.ArrayImpl or array.is_deleted():
            return None
        if is_inexact(array.dtype) or not array.is_fully_addressable:
            return floats(array)
        host = np.asarray(array)
        return host if host.dtype.kind in "biu" else host.astype(np.int32)
