"""Read one optimizer's gradient norms on the CPU, in as few calls as can be.

In a step of a few milliseconds the calls cost more than the arithmetic. A dot product is the
cheapest that torch has, and biases and the like are joined so that one serves for them all.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import compress
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from ..tensors import are_strided, quiet

#: Vectors are joined if there are this many. The history keeps the copies, so they must be short.
_FEWEST_JOINED, _MOST_JOINED_ELEMENTS = 8, 16_384
_grad, _item, _ravel, _dot = attrgetter("grad"), Tensor.item, Tensor.ravel, torch.dot


class QuickNorms:
    """For as long as there are as many parameters, and those in the same places have a gradient."""

    def __init__(self, keys: list[int], gradients: list[Any]) -> None:
        self._count, self._is_absent = len(keys), [each is None for each in gradients]
        self._absent = [None] * sum(self._is_absent)
        is_vector = [each is not None and each.ndim == 1 for each in gradients]
        self.lengths = list(map(len, compress(gradients, is_vector)))
        if len(self.lengths) < _FEWEST_JOINED or sum(self.lengths) > _MOST_JOINED_ELEMENTS:
            is_vector, self.lengths = [False] * len(gradients), []
        self._length, self._is_joined = sum(self.lengths), is_vector
        pairs = zip(gradients, is_vector, strict=True)
        ranks = [None if each is None or is_joined else each.ndim for each, is_joined in pairs]
        self._is_flat = [each == 1 for each in ranks]
        self._is_shaped = [each not in (None, 1) for each in ranks]
        #: In the order of `GradientNorms`.
        self.keys = [
            key
            for are in (self._is_flat, self._is_shaped, is_vector)
            for key in compress(keys, are)
        ]

    def read(self, parameters: list[Tensor]) -> "GradientNorms | None":
        """None if they are no longer such as it was made for. Call it under `quiet`."""
        gradients = list(map(_grad, parameters))
        if len(gradients) != self._count:
            return None
        if self._absent and any(map(is_not, compress(gradients, self._is_absent), self._absent)):
            return None
        try:
            vectors = list(compress(gradients, self._is_flat))
            vectors += map(_ravel, compress(gradients, self._is_shaped))
            if self._length:
                vectors.append(torch.cat(list(compress(gradients, self._is_joined))))
            squares = list(map(_item, map(_dot, vectors, vectors)))
        except (RuntimeError, TypeError):  # one has gone, has become sparse, or has moved
            return None
        joined = vectors[-1] if self._length else None
        if joined is not None and joined.numel() != self._length:
            return None
        return GradientNorms(self, squares, joined)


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
