"""Note which samples of its dataset a `DataLoader` has put into the bad rows of a batch.

A healthy batch costs a queue of index lists, and one question: whether any memory has a taint.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor

from .... import frames
from ....model.findings import values as v
from ....runtime import session
from ....runtime.faults import contained, hide_own_frames
from ....runtime.patching import patch
from ..compat import loaders
from ..provenance import reading, taint
from ..record import node_stacks
from ..record.holding import evidence
from ..record.links import Anchor, Link, LoadedBatch
from ..record.recording import recording
from ..record.taints import Part
from ..tensors import bad_mask, floats, quiet

_DEEPEST = 4


class Drawn(weakref.WeakKeyDictionary[Any, deque[Any]]):
    """For each iterator, the indices of the batches that it has yet to give."""


def install(undo: ExitStack) -> None:
    follow(undo, recording.feature(Drawn), _given)


def _given(iterator: Any, indices: Any, batch: object) -> None:
    if recording.sizes.is_on and (samples := _samples_of(iterator, indices)):
        recording.sizes.note_batch(list(tensors_in(batch)), samples)
    if recording.storages.any_tainted() or recording.checks.waiting:
        note(iterator, indices, batch, loaders.has_workers(iterator), node_stacks.capture())


def _samples_of(iterator: Any, indices: Any) -> tuple[int, ...]:
    """Empty if they are no numbers, or may be those of another batch."""
    samples = list(indices) if loaders.makes_batches(iterator) else [indices]
    are_numbers = all(hasattr(type(each), "__index__") for each in samples)
    return tuple(map(int, samples)) if are_numbers and loaders.keeps_order(iterator) else ()


def follow(undo: ExitStack, drawn: Drawn, given: Callable[[Any, Any, object], None]) -> None:
    """Call `given` with each iterator's batches, and their indices."""
    if not loaders.HAS_LOADER_HOOKS:
        return
    cls = loaders.Iterator
    draw, reset, give = getattr(cls, loaders.NEXT_INDEX), getattr(cls, loaders.RESET), cls.__next__

    def noting_draw(iterator: Any) -> Any:
        try:
            indices = draw(iterator)
        except BaseException as error:
            hide_own_frames(error)
            raise
        # Workers that started before recording did have batches under way whose indices are lost.
        if not loaders.has_workers(iterator):
            drawn[iterator] = deque([indices])
        elif iterator in drawn:
            drawn[iterator].append(indices)
        return indices

    def noting_reset(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        drawn[iterator] = deque()
        return reset(iterator, *args, **kwargs)

    @functools.wraps(give)
    def noting_next(iterator: Any) -> Any:
        try:
            batch = give(iterator)
        except BaseException as error:
            hide_own_frames(error)
            raise
        finally:
            queue = drawn.get(iterator)
            indices = queue.popleft() if queue else None
        if indices is not None and not session.pauses:
            with contained("noting a batch"), quiet():
                given(iterator, indices, batch)
        return batch

    patch(undo, cls, loaders.NEXT_INDEX, noting_draw)
    patch(undo, cls, loaders.RESET, noting_reset)
    patch(undo, cls, "__next__", noting_next)


def note(
    iterator: Any,
    indices: Any,
    batch: object,
    is_unrecorded: bool,
    snapshot: frames.Snapshot | None,
) -> None:
    if not (samples := _samples_of(iterator, indices)):
        return
    fetch = loaders.fetcher_of(iterator, indices) if is_unrecorded else None
    dataset = loaders.dataset_of(iterator)
    is_stacked = loaders.makes_batches(iterator)

    def stain(_: list[float]) -> None:
        for number, tensor in enumerate(tensors_in(batch)):
            if taint.guilty_links_of(tensor):
                again = fetch and functools.partial(_fetch_one, fetch, number)
                whole = LoadedBatch(again, dataset, samples, (), None)
                _stain(tensor, whole, is_stacked, snapshot)

    reading.when_read([], stain)


def _stain(
    tensor: Tensor,
    whole: LoadedBatch,
    is_stacked: bool,
    snapshot: frames.Snapshot | None,
) -> None:
    samples = whole.samples
    axes = [axis for axis, size in enumerate(tensor.shape) if size == len(samples)]
    if is_stacked and (not axes or (axes[0] != 0 and len(axes) > 1)):
        return  # the samples were joined in some way of the program's own
    axis = axes[0] if is_stacked else None
    parts = []
    for link, mask in taint.parts_of(tensor):
        if not link.innocent and link.can_grow(v.Fetched):
            bad = bad_mask(tensor) if mask is None else mask
            by_row = bad[None] if axis is None else bad.movedim(axis, 0)
            rows = tuple(by_row.reshape(len(by_row), -1).any(1).nonzero()[:, 0].tolist())
            bad_samples = tuple(sorted({samples[row] for row in rows}))
            batch = replace(whole, samples=bad_samples, rows=rows, axis=axis)
            lasting = None if snapshot is None else snapshot.lasting()
            link = Link(v.Fetched, "DataLoader", lasting, link.kinds, link, Anchor(batch=batch))
            link.kept.by_name = {"rows": evidence(rows_of(tensor, batch))}
        parts.append(Part(link, mask))
    taint.stain_whole(tensor, parts)


def rows_of(tensor: Tensor, batch: LoadedBatch) -> Tensor:
    """The rows that were bad."""
    return tensor if batch.axis is None else tensor.movedim(batch.axis, 0)[list(batch.rows)]


def _fetch_one(fetch: Callable[[], object], number: int) -> Tensor | None:
    tensors = list(tensors_in(fetch()))
    return tensors[number] if number < len(tensors) else None


frames.mark_root(_fetch_one.__code__)


def tensors_in(value: object, depth: int = _DEEPEST) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if floats(value) is value:
            yield value
    elif depth and not isinstance(value, str | bytes):
        members = value.values() if isinstance(value, Mapping) else value
        if not isinstance(value, Mapping | list | tuple):
            members = frames.attributes_of(value, 32).values()
        for member in members:  # type: ignore[attr-defined]
            yield from tensors_in(member, depth - 1)
