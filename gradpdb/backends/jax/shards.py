"""What `shard_map` and its collectives do, on the host."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...model.findings.doubts import CannotRerunError, Obstacle
from . import private
from .arrays import to_host

COLLECTIVES = frozenset(
    {
        *("psum", "psum_invariant", "pmax", "pmin", "ppermute", "reduce_scatter"),
        *("all_gather", "all_gather_invariant", "all_to_all"),
    }
)
_REDUCERS: dict[str, Any] = {"pmax": np.maximum, "pmin": np.minimum}


def _names(axes: Any) -> tuple[Any, ...]:
    return () if axes is None else tuple(axes) if isinstance(axes, (tuple, list)) else (axes,)


class Shard(NamedTuple):
    """One device's place in the mesh."""

    coordinates: dict[Any, int]
    sizes: dict[Any, int]

    def rank(self, axes: Any) -> int:
        """Its number among the shards that differ from it only along these axes."""
        rank = 0
        for name in _names(axes):
            if name not in self.sizes:
                raise CannotRerunError(Obstacle.OUTER_AXIS, repr(name))
            rank = rank * self.sizes[name] + self.coordinates[name]
        return rank

    def block(self, spec: Any, shape: Sequence[int]) -> tuple[slice, ...]:
        """Its part of an array of this shape."""
        if spec.unreduced:
            raise CannotRerunError(Obstacle.UNREDUCED)
        block = []
        for axes, length in zip(spec, shape, strict=False):
            names = [name for name in _names(axes) if name in self.sizes]
            size = length // math.prod(self.sizes[name] for name in names)
            start = self.rank(names) * size
            block.append(slice(start, start + size))
        return tuple(block)

    def whole(self, spec: Any, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the array of which it has a part of this shape."""
        counts = [math.prod(self.sizes.get(name, 1) for name in _names(axes)) for axes in spec]
        counts += [1] * len(shape)
        return tuple(length * count for length, count in zip(shape, counts, strict=False))


def shards_of(params: dict[str, Any]) -> list[Shard]:
    manual = private.manual_axes(params)
    sizes = {name: size for name, size in params["mesh"].shape.items() if name in manual}
    return [Shard(dict(zip(sizes, at, strict=True)), sizes) for at in np.ndindex(*sizes.values())]


def assemble(shards: list[Shard], spec: Any, shape: tuple[int, ...], *parts: Any) -> list[Any]:
    whole = np.empty(shape + parts[0].shape[len(shape) :], parts[0].dtype)
    for shard, part in reversed(list(zip(shards, parts, strict=True))):  # of copies, the first
        whole[shard.block(spec, shape)] = part
    return [whole]


def collective(
    name: str, params: dict[str, Any], shard: Shard, shards: list[Shard]
) -> tuple[list[int], Callable[..., list[Any]]]:
    """The shards that take part with this one, and its result as a function of their operands."""
    axes = _names(params["axes"] if "axes" in params else params["axis_name"])
    named = [axis for axis in axes if not isinstance(axis, int)]
    others = [axis for axis in shard.sizes if axis not in named]
    group = [i for i, each in enumerate(shards) if each.rank(others) == shard.rank(others)]
    group.sort(key=lambda i: shards[i].rank(named))
    rank = shard.rank(named)
    for ranks in params.get("axis_index_groups") or ():
        if rank in ranks:
            group, rank = [group[each] for each in ranks], list(ranks).index(rank)
            break

    def piece(part: Any, axis: int) -> Any:
        return np.split(part, len(group), axis)[rank]

    def result(*parts: Any) -> Any:
        if name.startswith("all_gather"):
            join: Any = np.concatenate if params["tiled"] else np.stack
            return join(parts, params["all_gather_dimension"])
        if name == "all_to_all":
            pieces = [piece(part, params["split_axis"]) for part in parts]
            return np.concatenate(pieces, params["concat_axis"])
        if name == "ppermute":
            sent = (parts[source] for source, target in params["perm"] if target == rank)
            return next(sent, np.zeros_like(parts[0]))
        positional = tuple(axis + 1 for axis in axes if isinstance(axis, int))
        stacked = np.stack(parts)
        total = _REDUCERS.get(name, np.add).reduce(stacked, (0, *positional), stacked.dtype)
        if name != "reduce_scatter":
            return total
        mine = piece(total, params["scatter_dimension"])
        return mine if params["tiled"] else mine.squeeze(params["scatter_dimension"])

    def evaluate(*parts: Any) -> list[Any]:
        with np.errstate(all="ignore"):
            return [np.asarray(result(*map(to_host, parts)))]

    return group, evaluate
