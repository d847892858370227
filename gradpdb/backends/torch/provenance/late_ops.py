"""On an accelerator: note an op in full, and look into it only if its check turns out bad."""

import math
import weakref
from collections.abc import Iterable
from itertools import compress, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ....frames import Snapshot
from ....model.findings import values as v
from ..compat import devices
from ..record import ops
from ..record.gauges import Extent
from ..record.links import Link, either
from ..record.pending import is_captured
from ..record.recording import recording
from ..record.sightings import Content, Maker, Sighting
from ..record.taints import Part
from ..record.touched import Touched
from ..tensors import FLOATS, INF, NAN, PLAIN_TYPES, dense, kinds_of, quiet
from . import births, taint
from .op_call import OpCall, maker_of
from .reading import Operand

_Parameter = torch.nn.Parameter
_ALL, _INFINITY = repeat(True), math.inf
_checks, _storages = recording.checks, recording.storages
_sight, _measure = _checks.sightings.of, _checks.gauges.measure


class Alias(NamedTuple):
    """A tensor that a draft holds, with what its alias cannot tell."""

    tensor: Tensor
    attached: bool
    maker: Maker | None


class LateOp:
    """One call of an op whose results cannot be read yet. It is made before the op writes."""

    __slots__ = (
        *("args", "before", "clock", "expects_mask", "extents", "kwargs", "op", "results"),
        *("serials", "snapshot", "stream"),
    )

    def __init__(
        self, op: ops.Op, args: Any, kwargs: dict[str, Any], stream: devices.Stream, clock: int
    ) -> None:
        self.op, self.stream, self.clock = op, stream, clock
        self.expects_mask = False
        self.args = self._seen(args, op.may_be_sighted)
        for position in op.statistics_at[:2]:  # they live on as parameters do
            if type(args[position]) in PLAIN_TYPES:
                self.args[position] = weakref.ref(args[position])
            elif args[position] is not None:
                self.args[position] = _seen_odd(args[position])
        self.kwargs = kwargs and dict(zip(kwargs, self._seen(kwargs.values(), _ALL), strict=True))
        #: For each target whose old values could not be copied: their extent.
        self.before: dict[Content, Extent] = {}

    def _seen(self, values: Any, may_be_value: Iterable[bool]) -> list[Any]:
        """The arguments with a sighting for each tensor. Every op comes through here."""
        seen = list(values)
        for position, value in compress(enumerate(values), may_be_value):
            cls = type(value)
            if cls is _Parameter and not self.op.writes:
                # Enough until something writes to it: see `_at_hand`.
                seen[position] = weakref.ref(value)
            elif cls is Tensor:
                try:
                    seen[position] = sighting = _sight(value)
                except RuntimeError:
                    seen[position] = _seen_odd(value)
                    continue
                content = sighting.content
                self.expects_mask |= content.may_hold_mask
                if sighting.attached and not (content.is_result or content.maker):
                    content.maker = maker_of(value)
            elif cls is Alias:
                seen[position] = _seen_alias(value)
            elif cls is float:
                self.expects_mask |= not math.isfinite(value)
            elif cls is list or cls is tuple:
                if value and type(value[-1]) is not int:
                    seen[position] = self._seen(value, _ALL)
            elif isinstance(value, (Tensor, UntypedStorage)):
                seen[position] = _seen_odd(value)
        return seen

    def before_write(self, targets: list[Tensor], old_part: Tensor | None) -> None:
        """End the targets' contents. Of one that is not copied, learn whether it was finite.

        `old_part` has the elements that will be written, if those are only a few.
        """
        read = [_sight(each).content for each in targets] if self.op.updates else []
        _checks.before_write(targets, copy=old_part is None)
        for target, content in zip(targets, read, strict=False):
            is_known = content.is_measured or content.memory() is not None
            old = target if old_part is None else old_part
            if (old_part is not None or not is_known) and old.dtype in FLOATS and old.numel():
                self.before[content] = _measure(old, self.stream)
        if self.before and old_part is None:
            _checks.gauges.launch()

    def finish(
        self,
        results: list[Tensor],
        snapshot: Snapshot | None,
        serials: range,
        in_graph: bool,
        part: Touched | None,
    ) -> None:
        """After the op, with those of its results that are dense and can hold a bad value."""
        if part is None:
            self.note_results(results, snapshot, serials, in_graph)
            _checks.later((), self.settle)
        else:
            self.snapshot, self.serials = snapshot, serials
            self._finish_part(results[0], part, self.expects_mask and self.op.carries_masks)

    def note_results(
        self,
        results: list[Tensor],
        snapshot: Snapshot | None,
        serials: range,
        in_graph: bool,
        values: Tensor | None = None,
    ) -> None:
        """`values` has those of the first result, which may have been written over since."""
        op = self.op
        self.snapshot, self.serials = snapshot, serials
        carries = self.expects_mask and op.carries_masks
        # Memory that was never written must be checked before something unseen fills it.
        exactly = carries or op.is_entry or op.is_uninitialised
        self.results: list[Any] = []
        self.extents: list[Extent | None] = []
        has_statistics = op.checks_first_only and len(results) > 1 and not op.writes
        for result in results[:1] if has_statistics else results:
            self.results.append(seen := _sight(result))
            content = seen.content
            content.is_measured, content.is_result = True, in_graph
            if exactly:
                content.may_hold_mask |= carries or (op.is_entry and not seen.shape)
            measured = result if values is None or self.extents else values
            self.extents.append(_measure(measured, self.stream, exactly))
        if has_statistics:
            self._note_statistics(results[1:])

    def _note_statistics(self, statistics: list[Tensor]) -> None:
        """Of a normalisation. They are sighted only if the op is looked into."""
        self.results += map(weakref.ref, statistics)
        self.extents += [None] * len(statistics)
        if not self.op.plain_result:  # a running variance can overflow all by itself
            self.extents[-1] = _measure(statistics[-1], self.stream)

    def _finish_part(self, target: Tensor, part: Touched, exactly: bool) -> None:
        with quiet():
            written = part.read(target)
        if not written.numel():
            return
        extent = _measure(written, self.stream, exactly)
        self.results, self.extents = [_sight(target, keep=False)], [extent]
        _checks.later((), lambda _: self._look_into() if extent.kinds() else None)

    def settle(self, _: list[float]) -> None:
        """Once its extents have been read."""
        is_bad = False
        for extent in self.extents:
            if extent is not None and not -_INFINITY < extent.low <= extent.high < _INFINITY:
                is_bad = True
        if is_bad and self._is_scaled_too_far():
            link = Link(v.Made, self.op.label, self.snapshot, INF, is_scaler_overflow=True)
            result = Operand("result", self.results[0])
            taint.stain(result.record, result.geometry, result.size, [Part(link)])
        elif is_bad or (self.op.writes and any(each.content.record.taint for each in self.results)):
            self._look_into()
        elif not self.op.is_entry:
            for each, extent in zip(self.results, self.extents, strict=True):
                if type(each) is Sighting and each.is_whole() and not extent.is_lost:  # type: ignore[union-attr]
                    each.content.record.checked = True
            if _storages.any_tainted() and self.results[0].content.is_rectified:
                self._note_hidden()

    def _note_hidden(self) -> None:
        """`relu_` has left no trace of a -inf that a bad operand may have given."""
        seen = (each for each in self._at_hand(self.args) if type(each) is Sighting)
        taints = filter(None, (each.content.record.taint for each in seen))
        recording.history.note_spoiled(self.serials, [k for each in taints for k in each.links])

    def _is_scaled_too_far(self) -> bool:
        """A scaler has made a finite loss overflow. It will skip the step, which needs no story."""
        if recording.nodes.scaled not in self.serials or self.op.name != "mul":
            return False
        return all(type(each) is Sighting and not each.content.record.taint for each in self.args)

    def _at_hand(self, value: Any) -> Any:
        """An argument or a result, with a sighting for each tensor that was held weakly."""
        if type(value) is list:
            return [self._at_hand(each) for each in value]
        if type(value) is not weakref.ref:
            return value
        parameter = value()
        seen = None if parameter is None else _seen_odd(parameter)
        if seen is not None and seen.content.record.written > self.clock:
            return seen.overwritten()
        return seen

    def _look_into(self) -> None:
        _checks.drafts.note_bad_value()
        kwargs = {name: self._at_hand(value) for name, value in self.kwargs.items()}
        event = OpCall(self.op, self._at_hand(self.args), kwargs)
        event.snapshot, event.serials = self.snapshot, self.serials
        for operand in event.operands:
            if operand.seen is not None and (old := self.before.get(operand.seen.content)):
                operand.finite = not old.kinds()
        for noted in self.results:
            result = self._at_hand(noted)
            if result is None or (result is not noted and result.is_overwritten()):
                break  # a statistic that is gone
            event.add_result(result)
        kinds = list(map(_kinds, event.results, self.extents))
        if not self.op.plain_result and not kinds[0] and kinds[-1] == NAN:
            return  # batch norm's running variance: a later call spoiled it before the check ran
        births.settle(event, kinds)


def _kinds(result: Operand, extent: Extent | None) -> int:
    tensor = result.get()
    is_rectified = result.seen is not None and result.seen.content.is_rectified
    if extent is not None and not (is_rectified and tensor is not None and extent.kinds()):
        return extent.kinds()
    return 0 if tensor is None else kinds_of(tensor)


def _seen_odd(value: Tensor | UntypedStorage) -> Sighting | None:
    with quiet():
        tensor = dense(value) if isinstance(value, Tensor) else None
        return None if tensor is None else _sight(tensor)


def _seen_alias(alias: Alias) -> Sighting | None:
    seen = _seen_odd(alias.tensor)
    if seen is not None and not (seen.content.is_result or seen.content.maker):
        seen.content.maker = alias.maker
    return seen and seen._replace(attached=alias.attached)


def start(op: ops.Op, args: Any, kwargs: dict[str, Any], tensor: Tensor) -> LateOp | None:
    """For an op that gives or writes this tensor. None while a graph is being captured."""
    stream = devices.stream_of(tensor)
    return None if is_captured(stream) else LateOp(op, args, kwargs, stream, _storages.clock)


def note_rectified(tensor: Tensor) -> bool:
    """For `relu_`. False unless the tensor's check is still waiting, and expects no mask."""
    content = _checks.sightings.known(tensor.untyped_storage())
    if content is None or not content.is_measured or content.may_hold_mask:
        return False
    content.is_rectified = True
    return True


def note_download(source: Tensor, target: Tensor) -> None:
    """A non-blocking copy to the CPU may not have landed. It has what its source has."""
    with quiet():
        given, made = dense(source), dense(target)
        if given is None or made is None:
            return
        old, new = _sight(given, keep=False), _sight(made, keep=False)

    def pass_on(_: list[float]) -> None:
        result = Operand("result", new)
        if (known := old.content.record.taint) is not None:
            taint.stain(result.record, result.geometry, result.size, [Part(either(known.links))])
        elif new.is_whole():
            recording.storages.set_taint(result.record, None)

    _checks.later((), pass_on)
