"""While `--watch` records nothing: remember which samples each `DataLoader` gave last."""

import sys
import weakref
from contextlib import ExitStack
from typing import Any, NamedTuple

from .... import frames
from ....model.findings import values as v
from ....runtime.live_frames import frames_from
from ..forward import loaders
from ..provenance import taint
from ..record.links import Link
from ..record.taints import Part
from ..tensors import NEGATIVE, bad_mask, quiet
from .check import kinds_in


class _Batch(NamedTuple):
    """One that a loader gave."""

    indices: Any
    batch: object
    #: Where the program's calls stood when they asked for it, by the id of their code.
    asked_at: dict[int, int]


class Batches:
    """The last batch of each iterator that is still in use."""

    def __init__(self) -> None:
        self._drawn = loaders.Drawn()
        self._last: weakref.WeakKeyDictionary[Any, _Batch] = weakref.WeakKeyDictionary()

    def follow(self, undo: ExitStack) -> None:
        loaders.follow(undo, self._drawn, self._given)

    def _given(self, iterator: Any, indices: Any, batch: object) -> None:
        calls = {id(frame.f_code): frame.f_lasti for frame in frames_from(sys._getframe(1))}
        self._last[iterator] = _Batch(indices, batch, calls)

    def mark(self) -> None:
        """Under a replay's recording: bad values in those batches came from their data sets."""
        for iterator, (indices, batch, asked_at) in list(self._last.items()):
            with quiet():
                # A -inf may be a mask.
                kinds = {each: kinds_in(each) for each in loaders.tensors_in(batch)}
                if not (bad := [each for each in kinds if kinds[each] not in (0, NEGATIVE)]):
                    continue
                snapshot = _snapshot_at(asked_at)
                for tensor in bad:
                    link = Link(v.Found, "DataLoader", snapshot, 0).locate(tensor, bad_mask(tensor))
                    taint.stain_whole(tensor, [Part(link)])
                loaders.note(iterator, indices, batch, True, snapshot)


def _snapshot_at(asked_at: dict[int, int]) -> frames.Snapshot | None:
    """Of the innermost call that asked for the batch and is still running, as if it stood there."""
    for frame in frames_from(sys._getframe()):
        code = frame.f_code
        if id(code) in asked_at and frames.owner_of(code.co_filename) != "framework":
            if (snapshot := frames.store.capture(frame)) is not None:
                snapshot = snapshot.lasting()
                snapshot.lasti, snapshot.outer = asked_at[id(code)], None
            return snapshot
    return None
