"""Say which index was out of range, where JAX has filled a result with NaN for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...model.findings.values import OutOfRange
from .tape import Index


def _first(indices: Any, size: int) -> OutOfRange | None:
    outside = np.asarray(indices)[(np.asarray(indices) < -size) | (np.asarray(indices) >= size)]
    return OutOfRange(int(outside[0]), size) if outside.size else None


def in_call(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> OutOfRange | None:
    """For an eager call of one of `jnp`'s functions."""
    if op not in ("take", "take_along_axis") or len(args) < 2:
        return None
    axis = args[2] if len(args) > 2 else kwargs.get("axis", None if op == "take" else -1)
    return _first(args[1], np.size(args[0], axis))


def in_gather(
    params: dict[str, Any], shape: Index, indices: np.ndarray, at: Index, wraps: bool
) -> OutOfRange | None:
    """For one element of a `gather` from an array of this shape.

    With `wraps`, the size has been added to each negative index on its way here.
    """
    numbers = params["dimension_numbers"]
    starts = indices[tuple(i for axis, i in enumerate(at) if axis not in numbers.offset_dims)]
    for start, axis in zip(map(int, starts), numbers.start_index_map, strict=True):
        size = shape[axis]
        if not 0 <= start <= size - params["slice_sizes"][axis]:
            return OutOfRange(start - size if wraps and start < 0 else start, size)
    return None
