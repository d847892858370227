"""Where each non-finite element came from, and how that passes through one op.

Every bad element carries a chain of links back to its birth. Following elements, not whole tensors,
is what keeps a NaN that is masked away from being blamed for one that is not.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..record.links import Link, either, urgency
from ..record.recording import recording
from ..record.storages import StorageRecord
from ..record.taints import Geometry, Part, Taint, labels_fit
from ..tensors import NAN, bad_mask, broadcasts, floats, kinds_of, widened

_MOST_LINKS = 32
_MOST_RERUNS = 6


def parts_of(tensor: Tensor, bad: Tensor | None = None) -> list[Part]:
    """The known histories of a tensor that has bad elements."""
    taint = recording.storages.taint_of(tensor)
    if taint is None:
        return []
    bad = bad_mask(tensor) if bad is None else bad
    return list(taint.parts(Geometry.of(tensor), tensor.untyped_storage().nbytes(), bad))


def links_of(value: object) -> list[Link]:
    """The histories of the bad elements that this very tensor has. Call it under `quiet`."""
    tensor = floats(value)
    if tensor is None or recording.storages.taint_of(tensor) is None or not kinds_of(tensor):
        return []
    return [part.link for part in parts_of(tensor)]


def guilty_links_of(value: object) -> list[Link]:
    """`links_of` without the deliberate ones. It reads no tensor that only has those."""
    tensor = floats(value)
    known = None if tensor is None else recording.storages.taint_of(tensor)
    if known is None or all(link.innocent for link in known.links):
        return []
    return [link for link in links_of(tensor) if not link.innocent]


def stain_whole(tensor: Tensor, parts: list[Part]) -> None:
    storage = tensor.untyped_storage()
    stain(recording.storages.record_of(storage), Geometry.of(tensor), storage.nbytes(), parts)


def stain(record: StorageRecord, geometry: Geometry, size: int, parts: list[Part]) -> None:
    """Give the elements of one view these histories; the rest of the storage keeps its own."""
    count = size // geometry.dtype.itemsize
    old: Taint | None = record.taint if geometry.shape.numel() < count else None
    links = list(dict.fromkeys([*(old.links if old else ()), *(part.link for part in parts)]))
    if all(link.innocent and link.kinds == links[0].kinds for link in links):
        links = links[:1]
    masks = [mask for _, mask in parts if mask is not None]
    storage = record()
    if len(links) == 1 or storage is None or (len(masks) < len(parts) > 1):
        recording.storages.set_taint(record, Taint((either(links),)))
        return
    labels = old.labels if old else None
    if labels is None or not labels_fit(labels, geometry, size):
        labels = torch.zeros(count, dtype=torch.uint8, device=storage.device)
    # Through indices, because a broadcast view cannot be written to.
    for link, mask in parts:
        view, mask = geometry.over(labels), None if mask is None else mask.to(labels.device)
        if 0 in geometry.stride:
            positions = geometry.over(torch.arange(count, device=labels.device))
            labels[positions if mask is None else positions[mask]] = links.index(link)
        elif mask is None:
            view.fill_(links.index(link))
        else:
            view.masked_fill_(mask, links.index(link))
    if len(links) > _MOST_LINKS:
        links, labels = _compact(links, labels)
    recording.storages.set_taint(record, Taint(tuple(links), labels))


def _compact(links: list[Link], labels: Tensor) -> tuple[list[Link], Tensor]:
    used, labels = labels.unique(return_inverse=True)
    links = [links[n] for n in used.tolist()]
    if len(links) > 4 * _MOST_LINKS:  # the oldest merge, and lose the right to be certain
        merged = len(links) - _MOST_LINKS
        links = [either(links[:merged]), *links[merged:]]
        labels = (labels - merged + 1).clamp_(min=0)
    return links, labels.to(torch.uint8)


class BadOperand(NamedTuple):
    """An operand with bad elements."""

    position: int
    tensor: Tensor | None
    parts: list[Part]


#: Runs the op again with these operands replaced, and gives the same output. May raise.
Rerun = Callable[[dict[int, Tensor]], Tensor]


class Passage(NamedTuple):
    """How to find which output elements a bad operand element reaches."""

    pointwise: bool
    selects: bool
    rerun: Rerun | None
    #: What stands in for the bad elements that are not being followed.
    harmless: float


def follow(
    result: Tensor | None, sources: list[BadOperand], passage: Passage
) -> tuple[list[Part], Tensor | None]:
    """Share out a result's bad elements among its operands' histories.

    Also returns the mask of those that none of them explains, if there are any.
    """
    links = sorted({part.link: None for source in sources for part in source.parts}, key=urgency)
    left = None if result is None else bad_mask(result)
    reached = None
    if left is not None and all(mask is not None for s in sources for _, mask in s.parts):
        reached = _reach(left.shape, links, sources, passage)
    if reached is None or left is None:
        return [Part(either(links) if passage.selects else links[0], left)], None
    parts = []
    for link, mask in zip(links, reached, strict=False):
        mask = mask.to(left.device) & left
        if mask.any():
            parts.append(Part(link, mask))
            left = left & ~mask
    return parts, left if left.any() else None


def _reach(
    shape: torch.Size, links: list[Link], sources: list[BadOperand], passage: Passage
) -> list[Tensor] | None:
    masks: list[tuple[Link, Any]] = [part for source in sources for part in source.parts]
    if passage.pointwise and all(broadcasts(mask.shape, shape) for _, mask in masks):
        return [_union([m.expand(shape) for each, m in masks if each is link]) for link in links]
    if passage.rerun is None or any(source.tensor is None for source in sources):
        return None
    try:
        own = bad_mask(passage.rerun(_keeping(sources, (), passage.harmless)))
        groups = list(_groups(links))
        spoiled = [
            bad_mask(passage.rerun(_keeping(sources, group, passage.harmless))) for group in groups
        ]
    except Exception:  # the op refuses the stand-in values, as a factorisation may
        return None
    if own.shape != shape:
        return None
    links[:] = [either(group) if passage.selects else group[0] for group in groups]
    # Where the op fails by itself and was also given a bad element, the older fault came first.
    same = [mask for _, mask in masks if mask.shape == shape]
    own = own & ~_union(same).to(own.device) if same else own
    return [mask & ~own for mask in spoiled]


def _groups(links: list[Link]) -> Iterator[list[Link]]:
    yield from ([link] for link in links[:_MOST_RERUNS])
    if links[_MOST_RERUNS:]:
        yield links[_MOST_RERUNS:]


def _union(masks: list[Tensor]) -> Tensor:
    return (
        masks[0] if len(masks) == 1 else torch.stack([m.to(masks[0].device) for m in masks]).any(0)
    )


def _keeping(sources: list[BadOperand], kept: Sequence[Link], harmless: float) -> dict[int, Tensor]:
    replaced = {}
    for position, tensor, parts in sources:
        assert tensor is not None
        for link, mask in parts:
            if link not in kept and mask is not None:
                tensor = widened(tensor).masked_fill(mask, harmless).to(tensor.dtype)
        replaced[position] = tensor
    return replaced


def split_nans(result: Tensor, mask: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The NaN elements of `mask`, and the infinite ones; None where there are none."""
    nans = mask & widened(result).isnan()
    infs = mask & ~nans
    return nans if nans.any() else None, infs if infs.any() else None


def with_turns(
    result: Tensor | None,
    kinds: int,
    parts: list[Part],
    turned: Callable[[Link, Tensor | None], Link],
) -> list[Part]:
    """Add a link wherever what came in as inf goes out as NaN."""
    updated = []
    for link, mask in parts:
        if link.kinds & NAN or not kinds & NAN:
            updated.append(Part(link, mask))
        elif result is None or mask is None:
            updated.append(Part(turned(link, None)))
        else:
            nans, infs = split_nans(result, mask)
            updated += [Part(turned(link, nans), nans)] if nans is not None else []
            updated += [Part(link, infs)] if infs is not None else []
    return updated
