"""The few elements of a large tensor that an op reads or writes, so that only those are checked."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import memory
from . import ops

#: They read some elements of their first operand, and copy them.
GATHERS = frozenset(("index", "index_select", "embedding", "gather", "take"))
#: A tensor with fewer elements is simply read whole; so is one of which more is gathered.
_LARGE, _SMALL_PART = 1 << 15, 1 / 8


class Touched(NamedTuple):
    """Some elements of a tensor."""

    #: Gives a copy of them, from a tensor of that shape.
    read: Callable[[Tensor], Tensor]
    #: Puts such a copy back.
    write: Callable[[Tensor, Tensor], object]


def is_small_part(count: int, whole: torch.Size) -> bool:
    return whole.numel() >= _LARGE and count <= whole.numel() * _SMALL_PART


def by_write(op: ops.Op, args: Any) -> Touched | None:
    """What a write in place will touch, if it goes by indices. Call it under `quiet`."""
    target = args[0]
    if not op.writes_self or target.numel() < _LARGE:
        return None
    if op.name in ("index_put", "index_put_impl"):
        indices = [each for each in args[1] if each is not None]
        if not all(each.dtype in (torch.int32, torch.int64) for each in indices):
            return None  # a mask is as large as the tensor, and its count would need a host read
        return _at(tuple(slice(None) if each is None else each for each in args[1]))
    if op.name in ("index_copy", "index_add", "index_fill", "index_reduce"):
        return _at((*[slice(None)] * (args[1] % target.dim()), args[2].reshape(-1).long()))
    if op.name in ("scatter", "scatter_add", "scatter_reduce"):
        dim, index = args[1], args[2]
        return Touched(lambda t: t.gather(dim, index), lambda t, old: t.scatter_(dim, index, old))
    return by_sparse(args[1]) if op.name in ("add", "sub") else None


def by_sparse(update: object) -> Touched | None:
    """What adding a sparse tensor touches."""
    if not isinstance(update, Tensor) or not update.is_sparse or update.numel() < _LARGE:
        return None
    return _at(tuple(memory.sparse_indices(update)))


def _at(index: tuple[Any, ...]) -> Touched:
    return Touched(lambda t: t[index], lambda t, old: t.__setitem__(index, old))
