"""Which elements of an op's operands feed which elements of its result.

Following whole arrays would blame an op whose bad elements were masked or sliced away. Beyond
elementwise ops, the answer comes from running the op again with NaN as a dye. The user's own
primitives are never run again.
"""

from typing import Any, NamedTuple

import numpy as np

from . import internals, values
from .nodes import Recorded

_ELEMENTWISE = {"where", "clip", "nan_to_num", "real", "imag", "angle", "sinc", "astype"}


class OperandElement(NamedTuple):
    """One element of one operand, and its value."""

    argnum: int
    element: int
    number: Any


def is_elementwise(node: Recorded) -> bool:
    function = internals.raw_function(node.primitive)
    if isinstance(function, np.ufunc):
        return function.signature is None
    return node.name() in _ELEMENTWISE and internals.is_builtin(node.primitive)


def _as_array(operand: Any) -> np.ndarray | None:
    if isinstance(operand, (list, tuple)):
        operand = np.asarray(operand)
    return values.filled(operand) if next(values.leaves(operand), None) else None


def _shape(node: Recorded) -> tuple[int, ...] | None:
    result = node.result()
    return None if isinstance(result, (list, tuple, dict)) else values.filled(result).shape


def aligned(node: Recorded, element: int) -> list[OperandElement] | None:
    """For an op that may be elementwise: each operand's element under one of the result's."""
    shape = _shape(node)
    if shape is None:
        return None
    index = np.unravel_index(element, shape)
    found = []
    for argnum, operand in enumerate(node.operands()):
        if (array := _as_array(operand)) is None:
            continue
        if array.ndim > len(shape):
            return None
        pairs = list(zip(array.shape, shape[len(shape) - array.ndim :], strict=True))
        if any(own not in (1, whole) for own, whole in pairs):
            return None
        inner = zip(index[len(shape) - array.ndim :], array.shape, strict=True)
        at = int(np.ravel_multi_index([i % n for i, n in inner], array.shape)) if pairs else 0
        found.append(OperandElement(argnum, at, values.number_at(operand, at)))
    return found


def bad_sources(node: Recorded, element: int) -> list[OperandElement]:
    """Non-finite elements of the operands that feed one element of the result, likeliest first."""
    result = values.number_at(node.result(), element)
    guess = aligned(node, element) if is_elementwise(node) or not _can_rerun(node) else None
    if guess is not None and node.name() == "where" and len(guess) == 3:
        guess = [guess[1 if guess[0].number else 2]]
    found = [each for each in guess or () if _is_bad(node, each)]
    if guess is None or not (found or is_elementwise(node)):
        found = _search(node, element)
    return sorted(found, key=lambda each: (not np.isnan(each.number), each.number != result))


def _is_bad(node: Recorded, source: OperandElement) -> bool:
    maker = node.maker_of(source.argnum)
    sound = source.number is None or np.isfinite(source.number)
    return not sound and (maker is None or maker.bad)


def _search(node: Recorded, element: int) -> list[OperandElement]:
    """One source of each sort that there is: NaN, inf and -inf."""
    operands = node.operands()
    sound = {
        argnum for argnum, maker in zip(node.argnums, node.parents, strict=True) if not maker.bad
    }
    flats = {
        argnum: values.flat(operand)
        for argnum, operand in enumerate(operands)
        if argnum not in sound and not values.finite(operand)
    }
    if not flats:
        return []
    dye = _Dye(node, operands, flats)
    found = []
    for sort in (
        np.isnan,
        lambda x: np.isinf(x) & (x.real > 0),
        lambda x: np.isinf(x) & ~(x.real > 0),
    ):
        places = [(argnum, np.flatnonzero(sort(flat))) for argnum, flat in flats.items()]
        suspects = np.concatenate([np.stack([np.full_like(i, a), i], axis=1) for a, i in places])
        if not len(suspects) or not dye.reaches(suspects, element):
            continue
        while len(suspects) > 1:
            half = len(suspects) // 2
            suspects = suspects[:half] if dye.reaches(suspects[:half], element) else suspects[half:]
        argnum, at = map(int, suspects[0])
        found.append(OperandElement(argnum, at, flats[argnum][at].item()))
        if np.isnan(found[0].number):
            break  # a NaN operand explains the result, whatever else there is
    return found


def fed_by(node: Recorded, argnum: int, element: int) -> np.ndarray:
    """The elements of the result that one element of an operand feeds; all, if that is unknown."""
    operands = node.operands()
    size = values.flat(node.result()).size
    shape, array = _shape(node), None
    if not isinstance(operands[argnum], (list, tuple, dict)):
        array = _as_array(operands[argnum])
    if shape is not None and array is not None and is_elementwise(node):
        mark = np.zeros(array.size, bool)
        mark[element] = True
        return np.flatnonzero(np.broadcast_to(mark.reshape(array.shape), shape))
    flats = {
        each: values.flat(operand)
        for each, operand in enumerate(operands)
        if each == argnum or not values.finite(operand)
    }
    dyed = _Dye(node, operands, flats).spread(np.array([[argnum, element]]))
    if dyed is not None and dyed.any():
        return np.flatnonzero(dyed)
    order = np.arange(size)
    same = array is not None and array.shape == shape
    return np.roll(order, -element) if same else order


def _can_rerun(node: Recorded) -> bool:
    if not internals.is_builtin(node.primitive):
        return False
    given = (*(node.constants or ()), *(node.kwargs or {}).values())
    return not any(callable(each) and not isinstance(each, type) for each in given)


class _Dye:
    """Runs an op on finite operands, with NaN in chosen elements."""

    def __init__(self, node: Recorded, operands: list[Any], flats: dict[int, np.ndarray]) -> None:
        self.node, self.operands = node, operands
        self.clean = {argnum: np.where(np.isfinite(x), x, 0.7) for argnum, x in flats.items()}
        self.size = values.flat(node.result()).size
        self.base = self._run(np.zeros((0, 2), int)) if _can_rerun(node) else None

    def _run(self, places: np.ndarray) -> np.ndarray | None:
        # Copies throughout: some of autograd's own primitives write to an operand.
        args = [
            each if argnum in self.clean else _copy(each)
            for argnum, each in enumerate(self.operands)
        ]
        for argnum, clean in self.clean.items():
            elements = clean.copy()
            elements[places[places[:, 0] == argnum, 1]] = np.nan
            args[argnum] = values.unflat(self.operands[argnum], elements)
        kwargs = {key: value for key, value in (self.node.kwargs or {}).items() if key != "out"}
        try:
            result = internals.raw_function(self.node.primitive)(*args, **kwargs)
            dyed = np.isnan(values.flat(values.plain(result)))
        except Exception:  # the op refuses these operands, as linear algebra may
            return None
        return dyed if dyed.size == self.size else None

    def spread(self, places: np.ndarray) -> np.ndarray | None:
        """Which elements of the result took the dye; None if the op cannot tell."""
        dyed = None if self.base is None else self._run(places)
        return None if dyed is None or self.base is None else dyed & ~self.base

    def reaches(self, places: np.ndarray, element: int) -> bool:
        """True also when the op cannot tell."""
        dyed = self.spread(places)
        return dyed is None or self.base is None or bool(dyed[element] or self.base[element])


def _copy(operand: Any) -> Any:
    is_array = type(operand) in (np.ndarray, values.Large)
    return values.filled(operand).copy() if is_array else operand
