"""A forward op gave a non-finite result: find out whether it made it or was given it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .... import frames, source
from ....model.findings import values as v
from ..record import ops, touched
from ..record.history import Escape
from ..record.links import Anchor, Link, either
from ..record.recording import recording
from ..record.sightings import Maker
from ..record.taints import Part, labels_fit
from ..tensors import INF, NAN, NEGATIVE, bad_mask, bad_number, kinds_of, kinds_of_number, widened
from . import receipts, round_trips, taint
from .birth_details import detailed
from .op_call import OpCall
from .reading import Operand
from .taint import BadOperand, Passage

#: Stands in for a bad element when an op is run again: inside the domain of nearly every op.
HARMLESS = 0.7
#: Functions that wrap a Python number which the program gave them in a tensor of its own.
_TAKE_NUMBERS = frozenset({"where", "tensor", "as_tensor", "scalar_tensor", "new_tensor"})


def settle(call: OpCall, kinds: list[int]) -> None:
    """Record the histories of the results, given what sorts of bad value each one has."""
    _Settling(call).settle(kinds)


class _Settling:
    """The work of `settle`, for one call."""

    def __init__(self, call: OpCall) -> None:
        self.call, self.op, self.operands = call, call.op, call.operands
        #: The links that begin at this call, and were not handed to it.
        self._links: list[Link] = []

    def settle(self, kinds: list[int]) -> None:
        sources: list[BadOperand] | None = None
        stains = []
        for number, (result, found) in enumerate(zip(self.call.results, kinds, strict=True)):
            parts = self._obvious(found) if found else []
            if parts is None and self.op.name in touched.GATHERS:
                parts = self._gathered(result)
            if parts is None:
                sources = list(self._sources()) if sources is None else sources
                own = self._own_sources(sources, number)
                if result.seen is not None:
                    found = self._signed(result, found)
                    if not own and self._was_written_unseen(number):
                        continue
                parts = self._explain(number, result, found, own)
            stains.append((result, parts))
        for result, parts in stains:
            whole = result.geometry.shape.numel() * result.geometry.dtype.itemsize >= result.size
            result.record.checked |= whole and not self.op.is_entry
            if parts:
                parts = [Part(self._noted(link, result), mask) for link, mask in parts]
                taint.stain(result.record, result.geometry, result.size, parts)
                recording.history.note_spoiled(self.call.serials, [link for link, _ in parts])
            elif whole and result.record.taint is not None and self.op.name != "set":
                recording.storages.set_taint(result.record, None)

    def _gathered(self, result: Operand) -> list[Part] | None:
        """The histories of a few elements of a large table, without reading the rest of it."""
        table = self.operands[0] if len(self.operands) == 1 else None
        known = None if table is None else table.record.taint
        if table is None or known is None:
            return None
        if not touched.is_small_part(result.geometry.shape.numel(), table.geometry.shape):
            return None
        if len(known.links) == 1:
            return [Part(known.links[0])]
        tensor = result.get_bad()
        if (
            tensor is None
            or known.labels is None
            or not labels_fit(known.labels, table.geometry, table.size)
        ):
            return [Part(either(known.links))]
        try:
            (labels,) = self.call.run_with(
                {id(table): table.geometry.over(known.labels)}, copy=False
            )
        except LookupError:  # the indices are gone
            return [Part(either(known.links))]
        bad = bad_mask(tensor)
        return [Part(known.links[n], bad & (labels == n)) for n in labels[bad].unique().tolist()]

    def _signed(self, result: Operand, kinds: int) -> int:
        """A check in a batch sees that there is an infinity, but not its sign."""
        if kinds != INF:
            return kinds
        if (tensor := result.get_bad()) is not None:
            return kinds_of(tensor)
        return NEGATIVE if self.op.name in ops.LOGARITHMS else INF

    def _was_written_unseen(self, number: int) -> bool:
        """Whether a kernel that no op shows put the bad values there, before the batch's check."""
        if self.op.is_entry or any(map(kinds_of_number, self.call.numbers)):
            return False
        if not self.operands and self.op.name in ops.FILLS | ops.SHAPE_ONLY | ops.BLANKS:
            return True
        try:
            return (
                self.op.can_rerun
                and not self.op.writes
                and not kinds_of(self.call.rerun({}, number))
            )
        except Exception:  # an operand is gone
            return False

    def _own_sources(self, sources: list[BadOperand], number: int) -> list[BadOperand]:
        if not self.op.is_foreach:
            return sources
        names = ((each, self.operands[each.position].name) for each in sources)
        return [each for each, name in names if name.endswith(f"[{number}]") or "[" not in name]

    def _obvious(self, kinds: int) -> list[Part] | None:
        """Masks are made and carried in every healthy step: settle those without reading them."""
        name = self.op.name
        if name == "set" and self.call.results[0].record.taint is not None:
            return []  # another tensor over memory whose history is known
        if name in ops.UNINITIALISED:
            return [Part(self._link(v.Uninitialised, kinds))]
        links = [k for each in self.operands if each.record.taint for k in each.record.taint.links]
        if links and all(link.is_scaler_overflow for link in links):
            return [Part(links[0])]
        if not all(link.innocent for link in links):
            return None
        given = 0
        for sort in (*map(kinds_of_number, self.call.numbers), *(link.kinds for link in links)):
            given |= sort
        if (
            self.op.is_entry
            and not self.call.results[0].geometry.shape
            and self._is_written_out(kinds)
        ):
            return [Part(self._link(v.Written, kinds))]
        if given != kinds or (kinds == NAN and (self.operands or name not in ops.FILLS)):
            return None
        if links and name in ops.CARRY_MASKS:
            return [Part(links[0])]
        if not links and (name in ops.FILLS or name in ops.CARRY_MASKS):
            return [Part(self._link(v.Written, kinds))] if self._is_written_out(kinds) else None
        return None

    def _is_written_out(self, kinds: int) -> bool:
        """Whether the program meant a bad Python number.

        Not if it came out of a bad tensor, nor if it is the NaN with which an op such as `logdet`
        answers operands outside its domain.
        """
        if kinds == NAN and self.op.name == "scalar_tensor":
            place = self.call.place()
            if source.is_readable(place) and not (
                source.called_name(place) in _TAKE_NUMBERS or source.is_subscript_store(place)
            ):
                return False
        return self._escaped(kinds) is None

    def _escaped(self, kinds: int) -> Link | None:
        last = recording.history.escaped
        if last is None or last.passes < frames.store.passes - 1 or last.link.kinds != kinds:
            return None
        return None if source.writes_out_nonfinite(self.call.place()) else last.link

    def _sources(self) -> Iterator[BadOperand]:
        for position, operand in enumerate(self.operands):
            if operand.finite:
                continue
            tensor, known = operand.get(), operand.record.taint
            if known is None and operand.name in self.call.updated:
                continue  # batch norm has written to it by now; with no taint, it was finite
            kinds = 0 if tensor is None else kinds_of(tensor)
            if not kinds and (tensor is not None or known is None):
                continue
            bad = None if tensor is None else bad_mask(tensor)
            if known is None:
                assert tensor is not None and bad is not None
                parts = self._births(tensor, bad, self._found(position, operand))
                taint.stain(operand.record, operand.geometry, operand.size, parts)
            else:
                parts = known.parts(operand.geometry, operand.size, bad)
            yield BadOperand(position, tensor, parts)

    def _found(self, position: int, operand: Operand) -> Any:
        """For an operand that was bad before any op that gradpdb saw."""
        name, token, given = self.call.makers.get(position, Maker("", None, []))

        def found() -> Link:
            if (received := receipts.link_for(operand.record())) is not None:
                return received
            if token is not None and token.snapshot is not None:
                serials = range(token.serial, token.serial + 1)
                snapshot = token.snapshot.lasting()
                # It cannot be seen whether such code made the value or only passed one on.
                spoiled = list(recording.history.spoiled)
                was_given = any(serial in each.serials for each in spoiled for serial in given)
                return Link(
                    v.MaybeMade if was_given and token.region is None else v.Opaque,
                    name,
                    snapshot,
                    0,
                    anchor=Anchor(serials, region=token.region),
                )
            tensor = operand.get()
            if tensor is not None and (earlier := round_trips.link_for(tensor, kinds_of(tensor))):
                return self._link(v.Returned, 0, earlier)
            link = self._link(v.Written if _is_mask(tensor) else v.Found, 0)
            link.kept.by_name, link.anchor.memory = {operand.name: operand.kept()}, operand.record
            return link

        return found

    def _explain(
        self, number: int, result: Operand, kinds: int, sources: list[BadOperand]
    ) -> list[Part]:
        tensor = result.get_bad()
        parts: list[Part] = []
        left = None
        of_masks = self._kinds_from_masks(sources, tensor) if sources else None
        if of_masks and self.op.carries_masks and kinds & INF & ~of_masks:
            # An infinity of the other sign, unless another operand has turned the mask's over.
            is_sure = len(self.operands) == 1 or self.op.name in ("add", "sub")
            link = self._link(v.Made if is_sure else v.MaybeMade, kinds & ~of_masks)
            return [Part(detailed(self.call, link, result, None))]
        if sources and of_masks != 0:
            rerun = (
                (lambda replaced: self.call.rerun(replaced, number)) if self.op.can_rerun else None
            )
            passage = Passage(self.op.is_pointwise, self.op.name in ops.SELECTS, rerun, HARMLESS)
            parts, left = taint.follow(tensor, sources, passage)

            def turned(link: Link, mask: Tensor | None) -> Link:
                return detailed(self.call, self._link(v.Turned, NAN, link), result, mask)

            parts = taint.with_turns(tensor, kinds, parts, turned)
            if left is None:
                return parts
        if tensor is None:
            return [Part(detailed(self.call, self._born(kinds), result, None))]
        left = bad_mask(tensor) if left is None else left
        for mask in filter(lambda each: each is not None, taint.split_nans(tensor, left)):
            probe = Link(v.Made, "", None, 0).locate(tensor, mask)
            link = self._born(probe.kinds, tensor)
            fresh = link in self._links
            parts.append(Part(detailed(self.call, link, result, mask) if fresh else link, mask))
        return parts

    def _kinds_from_masks(self, sources: list[BadOperand], result: Tensor | None) -> int | None:
        """With the values gone: what this op makes of the masks among them. None if unknown.

        `exp` makes them finite, so an inf in its result is its own. One element of each tells.
        """
        links = {each.position: [part.link for part in each.parts] for each in sources}
        is_blind = result is None or any(each.tensor is None for each in sources)
        are_masks = all(link.innocent for each in links.values() for link in each)
        if not (is_blind and are_masks and self.op.is_pointwise and self.op.can_rerun):
            return None
        probes = {}
        for position, operand in enumerate(self.operands):
            value = bad_number(links[position][0].kinds) if position in links else HARMLESS
            probes[position] = torch.full((1,), value, dtype=operand.geometry.dtype, device="cpu")
        try:
            return kinds_of(self.call.rerun(probes, 0))
        except Exception:  # it has an operand that is no float, and is gone or on a device
            return None

    def _births(self, tensor: Tensor, bad: Tensor, make: Any) -> list[Part]:
        masks = [mask for mask in taint.split_nans(tensor, bad) if mask is not None]
        return [Part(make().locate(tensor, mask), mask) for mask in masks]

    def _born(self, kinds: int, tensor: Tensor | None = None) -> Link:
        """The link for bad elements that no tensor operand explains."""
        given = [sort for sort in map(kinds_of_number, self.call.numbers) if sort]
        if self.op.is_entry:
            if tensor is not None and tensor.numel() == 1 and (link := self._escaped(kinds)):
                return link
            if tensor is not None and (earlier := round_trips.link_for(tensor, kinds)) is not None:
                return (
                    self._link(v.Returned, kinds, earlier)
                    if earlier.can_grow(v.Returned)
                    else earlier
                )
            meant = _is_mask(tensor) or source.writes_out_nonfinite(self.call.place())
            return self._link(v.Written if meant else v.Entered, kinds)
        if given and (link := self._escaped(given[0])):
            return link
        same_sort = any(bool(sort & NAN) == bool(kinds & NAN) for sort in given)
        if (
            same_sort
            and self._is_written_out(kinds)
            and (
                self.op.name in ops.FILLS
                or (kinds & INF and self.op.name in ops.CARRY_MASKS)
                or source.writes_out_nonfinite(self.call.place())
            )
        ):
            return self._link(v.Written, kinds)
        link = self._link(v.Made, kinds)
        unread = [each for each in self.operands if each.get() is None and not each.finite]
        if not all(each.record.checked for each in unread):
            link.what = v.MaybeMade
        return link

    def _link(self, what: type[v.BadValue], kinds: int, previous: Link | None = None) -> Link:
        snapshot = self.call.snapshot
        if snapshot is not None and what not in (v.Written, v.Uninitialised):
            snapshot = snapshot.lasting()
        self._links.append(
            Link(what, self.op.label, snapshot, kinds, previous, Anchor(self.call.serials))
        )
        return self._links[-1]

    def _noted(self, link: Link, result: Operand) -> Link:
        """Mark where a bad value was put into a lasting tensor, or first met the graph."""
        if link in self._links or link.options:
            return link
        birth = link.birth
        attached = any(operand.attached for operand in self.operands)
        if attached and birth.what in (v.Written, v.Entered) and link.can_grow(v.Used):
            if link.kinds & NAN or birth.what is v.Entered:
                uses = self.op.name not in ops.MOVES
            else:  # a mask is being used up when fewer elements come out than went in
                given = [each.geometry.shape.numel() for each in self.operands]
                count = result.geometry.shape.numel()
                uses = count < max(given) or (count == 1 and self.op.name not in ops.MOVES)
            if uses and (link.innocent or birth.what is v.Entered):
                return self._link(v.Used, link.kinds, link)
        had_it = result.record.taint is not None and link in result.record.taint.links
        if self.op.writes and not had_it and not link.innocent and link.can_grow(v.Stored):
            return self._link(v.Stored, link.kinds, link)
        return link


def _is_mask(tensor: Tensor | None) -> bool:
    """An additive attention mask: nothing but 0 and -inf."""
    if tensor is None or kinds_of(tensor) != NEGATIVE:
        return False
    tensor = widened(tensor)
    zeros = tensor == 0
    return bool(zeros.any() and (tensor.isneginf() | zeros).all())


def note_escape(tensor: Tensor) -> None:
    parts = taint.parts_of(tensor)
    if parts and not parts[0].link.innocent:
        recording.history.escaped = Escape(parts[0].link, frames.store.passes)
