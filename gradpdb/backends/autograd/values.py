"""Read autograd's values: scalars, arrays, and lists, tuples and dicts of them.

An element is addressed by its position in the flattened value. Nothing here trips `np.seterr`.
"""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...frames import SMALL, freed, store
from ...model import Absent, brief, describe
from .internals import SparseObject, box_types, densify, unbox

_NUMBERS = (float, complex, int, np.number, np.bool_)
_MOST_ITEMS = 100_000
_DEEPEST = 8


class Large:
    """An array that is kept within the budget, or for as long as autograd itself keeps it."""

    __slots__ = ("dtype", "kept", "shape")

    def __init__(self, array: np.ndarray) -> None:
        self.dtype, self.shape = array.dtype, array.shape
        self.kept = store.budget.keep(array, array.nbytes)


def keep(value: Any) -> Any:
    value = unbox(value)
    return Large(value) if type(value) is np.ndarray and value.nbytes > SMALL else value


def recall(kept: Any) -> Any:
    """What `keep` was given, or the `Large` itself if the array is gone."""
    if type(kept) is Large:
        array = kept.kept.get()
        return kept if array is None else array
    return plain(kept)


def shown(kept: Any) -> Any:
    value = recall(kept)
    return freed(describe(value.dtype.name, value.shape)) if type(value) is Large else value


def plain(value: Any, depth: int = _DEEPEST) -> Any:
    """The value without boxes, in containers too, and with a sparse gradient filled in."""
    value = unbox(value)
    cls = type(value)
    if cls is SparseObject:
        with np.errstate(all="ignore"):
            return densify(value)
    if depth and cls in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
        items = list(value.values() if cls is dict else value)
        if any(type(item) in box_types or type(item) in (list, tuple, dict) for item in items):
            new = [plain(item, depth - 1) for item in items]
            if any(a is not b for a, b in zip(items, new, strict=True)):
                return dict(zip(value, new, strict=True)) if cls is dict else cls(new)
    return value


def _square(array: np.ndarray) -> float:
    """`vdot` is the quickest full read, and it reports no floating-point error."""
    elements = array.ravel("K")
    return float(np.vdot(elements, elements).real)


def finite(value: Any) -> bool:
    if type(value) is np.ndarray:
        return (
            value.dtype.kind not in "fc"
            or math.isfinite(_square(value))
            or bool(np.isfinite(value).all())
        )
    if isinstance(value, float):
        return math.isfinite(value)
    return math.isfinite(norm(value))


def norm(value: Any) -> float:
    """The 2-norm of all elements: NaN or inf only if an element is."""
    if type(value) is np.ndarray:
        if value.dtype.kind not in "fc":
            return 0.0
        square = _square(value)
        exact = (1e-290 if value.dtype.char in "dD" else 1e-30) < square < math.inf
        return math.sqrt(square) if exact else _scaled_norm(value)
    if isinstance(value, float):
        return abs(float(value))
    if type(value) in box_types:
        return norm(unbox(value))
    if isinstance(value, (complex, np.inexact)):
        return norm(np.asarray(value))
    if isinstance(value, (list, tuple, dict)):
        parts = [norm(item) for item in (value.values() if isinstance(value, dict) else value)]
        sound = all(map(math.isfinite, parts))
        return min(math.hypot(*parts), sys.float_info.max) if sound else sum(parts)
    return 0.0


def _scaled_norm(array: np.ndarray) -> float:
    if not np.count_nonzero(array):
        return 0.0
    with np.errstate(all="ignore"):
        if not np.isfinite(array).all():
            return math.nan if np.isnan(array).any() else math.inf
        sizes = np.abs(array).astype(np.float64)
        largest = float(sizes.max())
        sizes = sizes / largest
        total = largest * math.sqrt(np.vdot(sizes, sizes))
    return total if total < math.inf else sys.float_info.max


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each array or number inside a value, with the keys that lead to it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(unbox(item), (*path, key))
    elif isinstance(value, (list, tuple)):
        for key, item in enumerate(value):
            yield from leaves(unbox(item), (*path, key))
    elif _is_leaf(value):
        yield path, value


def _is_leaf(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return isinstance(value, _NUMBERS) or type(value) is Large


def filled(leaf: Any) -> np.ndarray:
    """A leaf as an array. One that is gone was finite, so any finite number stands in for it."""
    if type(leaf) is Large:
        return np.broadcast_to(np.asarray(0.7).astype(leaf.dtype), leaf.shape)
    array = np.asarray(leaf)
    return np.zeros(()) if array.dtype.hasobject else array  # an int beyond 64 bits


def flat(value: Any) -> np.ndarray:
    parts = [filled(leaf).reshape(-1) for _, leaf in leaves(value)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.zeros(0)])


def unflat(like: Any, elements: np.ndarray) -> Any:
    """The inverse of `flat`. Leaves that are not floating point stay as they are in `like`."""
    position = 0

    def build(value: Any) -> Any:
        nonlocal position
        if isinstance(value, dict):
            return {key: build(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(build, value))
        if not _is_leaf(value):
            return value
        old = filled(value)
        new = elements[position : position + old.size].reshape(old.shape)
        position += old.size
        if old.dtype.kind not in "fc":
            return value
        return (new if old.dtype.kind == "c" else new.real).astype(old.dtype)

    return build(like)


def find(value: Any, element: int) -> tuple[tuple[Any, ...], Any, tuple[int, ...]]:
    """The keys of the leaf that holds an element, that leaf, and the index inside it."""
    for path, leaf in leaves(value):
        array = filled(leaf)
        if element < array.size:
            return path, leaf, tuple(map(int, np.unravel_index(element, array.shape)))
        element -= array.size
    raise IndexError(element)


def number_at(value: Any, element: int) -> Any:
    """An element as a Python number, or None if its array is gone."""
    _, leaf, index = find(value, element)
    return None if type(leaf) is Large else filled(leaf)[index].item()


def address(value: Any, element: int) -> tuple[str, tuple[int, ...]]:
    """The keys that lead to the element's array, such as `['w']`, and its index there."""
    path, _, index = find(value, element)
    return "".join(f"[{brief(key)}]" for key in path), tuple(map(int, index))


def is_small(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.nbytes <= SMALL
    return isinstance(value, _NUMBERS)


NOT_KEPT = Absent("not kept: a large gradient that was finite")
