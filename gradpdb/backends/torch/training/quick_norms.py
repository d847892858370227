"""Read one optimizer's gradient norms on the CPU, in as few calls as can be.

In a step of a few milliseconds the calls cost more than the arithmetic. A dot product is the
cheapest that torch has, and the smallest gradients are joined so that one serves for them all.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate, compress
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from ..compat import memory
from ..tensors import are_strided, quiet

#: Gradients are joined if there are this many. The history keeps the copy, so it must be short.
_FEWEST_JOINED, _MOST_JOINED_ELEMENTS = 8, 16_384
#: To copy one with more elements costs more than to read it alone.
_LONGEST_JOINED = 4096
_grad, _item, _ravel, _dot = attrgetter("grad"), Tensor.item, Tensor.ravel, torch.dot


class QuickNorms:
    """For as long as there are as many parameters, and those in the same places have a gradient."""

    def __init__(self, keys: list[int], gradients: list[Any]) -> None:
        self._count, self._is_absent = len(keys), [each is None for each in gradients]
        self._absent = [None] * sum(self._is_absent)
        self._is_joined = _are_joined(gradients)
        pairs = zip(self._is_absent, self._is_joined, strict=True)
        self._is_alone = [not (is_absent or is_joined) for is_absent, is_joined in pairs]
        #: In the order of `GradientNorms`.
        self.keys = [*compress(keys, self._is_alone), *compress(keys, self._is_joined)]
        self.lengths = [each.numel() for each in compress(gradients, self._is_joined)]
        self._length, self._joins_all = sum(self.lengths), all(self._is_joined)

    def read(self, parameters: list[Tensor]) -> "GradientNorms | None":
        """None if they are no longer such as it was made for. Call it under `quiet`."""
        gradients = list(map(_grad, parameters))
        if len(gradients) != self._count:
            return None
        if self._absent and any(map(is_not, compress(gradients, self._is_absent), self._absent)):
            return None
        try:
            if self._joins_all:  # a tiny model, whose step is the one that feels each call
                joined = memory.joined(gradients)
                squares = [joined.dot(joined).item()]
            else:
                joined, squares = self._read_in_parts(gradients)
        except (RuntimeError, TypeError):  # one has gone, has become sparse, or has moved
            return None
        if joined is not None and joined.numel() != self._length:
            return None
        return GradientNorms(self, squares, joined)

    def _read_in_parts(self, gradients: list[Any]) -> tuple[Tensor | None, list[Any]]:
        vectors, joined = list(map(_ravel, compress(gradients, self._is_alone))), None
        if self._length:
            vectors.append(joined := memory.joined(list(compress(gradients, self._is_joined))))
        return joined, list(map(_item, map(_dot, vectors, vectors)))


def _are_joined(gradients: list[Any]) -> list[bool]:
    sizes = sorted((each.numel(), n) for n, each in enumerate(gradients) if each is not None)
    totals = accumulate(size for size, _ in sizes)
    joined = {
        place
        for (size, place), total in zip(sizes, totals, strict=True)
        if 0 < size <= _LONGEST_JOINED and total <= _MOST_JOINED_ELEMENTS
    }
    return [len(joined) >= _FEWEST_JOINED and n in joined for n in range(len(gradients))]


def quick_norms_for(keys: list[int], gradients: list[Any]) -> QuickNorms | None:
    """None unless the gradients are plain ones on the CPU. Call it under `quiet`."""
    given = [each for each in gradients if each is not None]
    if not (given and are_strided(given) and all(each.is_cpu for each in given)):
        return None
    dtypes = {each.dtype for each in given}
    return QuickNorms(keys, gradients) if dtypes <= {torch.float32, torch.float64} else None


class GradientNorms(Mapping[int, float]):
    """By the id of each parameter. Only the total is worked out until one is asked for."""

    __slots__ = ("_found", "_parts", "total")

    def __init__(self, reader: QuickNorms, squares: list[Any], joined: Tensor | None) -> None:
        self._parts: Any = reader, squares, joined
        self.total = math.sqrt(sum(squares))

    @property
    def _by_key(self) -> dict[int, float]:
        if self._parts is not None:
            reader, squares, joined = self._parts
            if joined is not None:
                with quiet():
                    parts = joined.split(reader.lengths)
                    squares = [*squares[:-1], *map(_item, map(_dot, parts, parts))]
            self._found = dict(zip(reader.keys, map(math.sqrt, squares), strict=True))
            self._parts = None
        return self._found

    def __getitem__(self, key: int) -> float:
        return self._by_key[key]

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_key)

    def __len__(self) -> int:
        return len(self._by_key)
