"""Which elements of a block of memory have which history."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .links import Link, either


class Part(NamedTuple):
    """The elements of a tensor that share a history. No mask means all its bad ones."""

    link: Link
    mask: Tensor | None = None


class BadTensor(NamedTuple):
    """A tensor with non-finite elements, in a place where that may be a fault."""

    #: The root, the leaf or the input of `grad` that it belongs to, and the node of that.
    owner: Any
    node: Any
    #: None if it is gone already.
    tensor: Tensor | None
    kinds: int
    #: Empty when no history explains it.
    parts: list[Part]


class Geometry(NamedTuple):
    """Which elements of a storage a tensor sees."""

    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def over(self, labels: Tensor) -> Tensor:
        return labels.as_strided(self.shape, self.stride, self.offset)


class Taint(NamedTuple):
    """The links of one storage. With several, `labels` says which each element has."""

    links: tuple[Link, ...]
    labels: Tensor | None = None

    def parts(self, geometry: Geometry, size: int, bad: Tensor | None) -> list[Part]:
        """Those of one view, whose bad elements are `bad` if that is known."""
        if len(self.links) == 1:
            return [Part(self.links[0], bad)]
        if self.labels is None or bad is None or not labels_fit(self.labels, geometry, size):
            return [Part(either(self.links), bad)]
        labels = geometry.over(self.labels)
        return [Part(self.links[n], bad & (labels == n)) for n in labels[bad].unique().tolist()]


def labels_fit(labels: Tensor, geometry: Geometry, size: int) -> bool:
    return labels.numel() == size // geometry.dtype.itemsize
