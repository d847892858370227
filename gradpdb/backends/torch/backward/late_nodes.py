"""On an accelerator: keep each node's gradients unread until the pass is known to have gone wrong.

A healthy pass then costs no kernel for the gradients that fit in the budget. The older ones are
measured on the device, in batches, and let go of.
"""

import threading
from collections import deque
from collections.abc import Sequence
from itertools import chain, compress, filterfalse, repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from .... import frames
from ..compat import devices, memory
from ..compat.saved import SavedReader, saved_reader
from ..record import ops
from ..record.gauges import Extent, Gauges, norms_of
from ..record.recording import recording
from ..record.sightings import Sighting
from ..tensors import floats, quiet

#: The part of the budget that a window may take from the program's variables.
_SHARE_OF_BUDGET = 0.75
#: With a smaller window, nearly every node would need a kernel of its own.
_LEAST_WINDOW = 256 << 10
_LENT_AT_ONCE = 512 << 10
#: A float32 norm between these has neither overflowed nor lost its largest element to underflow.
_ORDINARY = 1e-12, 1e18
#: In place of what a node has saved. Either the node still has it after the pass; or, had any of it
#: been bad, the forward op's result would be in `History.spoiled`.
IN_NODE, IN_HISTORY = ("in the node",), ("in the history",)
_TENSOR, _nbytes = repeat(Tensor), attrgetter("nbytes")
_sightings, _budget = recording.checks.sightings, frames.store.budget


class Measured:
    """A gradient's extent, and its norm, which is still on the device."""

    __slots__ = ("extent", "norm")

    extent: Extent
    norm: Tensor


class LateNode:
    """One run of a node. Its tensors are replaced with `Sighting`s when they are measured."""

    __slots__ = ("grad_in", "grad_out", "measured", "node", "saved", "stream")

    #: Once measured, for each of `grad_in` that is a tensor.
    measured: list[Measured]

    def __init__(
        self, node: Any, grad_in: Sequence[Any], grad_out: Sequence[Any], saved: dict[str, Any]
    ) -> None:
        self.node, self.grad_in, self.grad_out = node, grad_in, grad_out
        #: By name, as a `SavedReader` gives them.
        self.saved = saved
        self.stream: devices.Stream = None


#: A run as it is first noted: where its `LateNode` is to go, the node, `grad_in`, `grad_out`, what
#: it had saved, and its stream.
_Run = tuple[list[LateNode], Any, Sequence[Any], Sequence[Any], tuple[Any, ...], devices.Stream]


class Window:
    """The newest runs of nodes, in one backward call and in those that are nested in it."""

    def __init__(self) -> None:
        self._gauges = Gauges()
        self._lock = threading.Lock()
        self._runs: deque[_Run] = deque()
        #: By address, of the tensors that the runs hold. Several often hold the same one.
        self._sizes: dict[int, int] = {}
        #: By node, what `read_ahead` took.
        self._saved: dict[Any, tuple[Any, ...]] = {}
        #: The nodes whose saved tensors need not be held, each with `IN_NODE` or `IN_HISTORY`.
        self.elsewhere: dict[Any, tuple[Any, ...]] = {}
        #: The sum of those sizes; and how much of the budget has been set aside for them.
        self._most = self._lent = 0
        #: By node, the slots in which it hands a gradient to a leaf's `grad`.
        self.feeding_leaves: dict[Any, list[int]] = {}
        self._limit = max(int(_budget.limit * _SHARE_OF_BUDGET), _LEAST_WINDOW)

    def read_ahead(self, nodes: list[Any]) -> None:
        """Before a pass: take what its nodes have saved, if all of that fits.

        That is quicker than in the hook of each. Call it under `quiet`.
        """
        wanted = list(filterfalse(self.elsewhere.__contains__, nodes))
        readers = zip(wanted, map(_readers.get, map(type, wanted)), strict=True)
        saved = {node: reader.read(node) for node, reader in readers if reader is not None}
        sizes = _sizes_of(list(chain.from_iterable(saved.values())))
        if 2 * (self._most + sum(sizes.values())) <= self._limit:
            self._saved.update(saved)
            self._count(sizes)

    def add(
        self, into: list[LateNode], node: Any, grad_in: Sequence[Any], grad_out: Sequence[Any]
    ) -> None:
        """After a node has run. Every node of a pass comes through here."""
        saved = self._saved.get(node) or self.elsewhere.get(node)
        if saved is None:
            saved = () if _readers.get(type(node), node) is None else self._read(node)
        stream, sizes = None, self._sizes
        for grad in (*grad_in, *grad_out):
            if type(grad) is not Tensor:
                continue
            try:
                if (address := grad.data_ptr()) not in sizes:
                    sizes[address] = size = grad.nbytes
                    self._most += size
            except RuntimeError:  # it is sparse, nested or batched
                self._count({id(grad): frames.SMALL})
            if stream is None and not grad.is_cpu:
                stream = devices.stream_of(grad)
        if node in self.feeding_leaves:
            # A leaf takes its gradient without a copy only if nobody else refers to that tensor.
            grad_in = list(grad_in)
            for slot in self.feeding_leaves[node]:
                if type(grad := grad_in[slot]) is Tensor:
                    grad_in[slot] = grad.data
        self._runs.append((into, node, grad_in, grad_out, saved, stream))
        if self._most > self._lent:
            self._make_room()

    def _read(self, node: Any) -> tuple[Any, ...]:
        reader = _reader_of(node)
        saved = () if reader is None else reader.read(node)
        self._count(_sizes_of(saved))
        return saved

    def _count(self, sizes: dict[int, int]) -> None:
        for address, size in sizes.items():
            if address not in self._sizes:
                self._sizes[address] = size
                self._most += size

    def _make_room(self) -> None:
        if self._most > self._limit:
            self.let_go()
        self._lent = min(self._most + _LENT_AT_ONCE, self._limit)
        _budget.lend(self._lent)

    def let_go(self) -> None:
        """Of all: a later run may be holding a tensor that an earlier one was charged for."""
        with self._lock, quiet():
            runs = []
            for _ in range(len(self._runs)):
                into, node, grad_in, grad_out, saved, stream = self._runs.popleft()
                runs.append(LateNode(node, grad_in, grad_out, _named(node, saved)))
                runs[-1].stream = stream
                into.append(runs[-1])
            self._most = self._lent = 0
            self._sizes.clear()
            self._saved.clear()
            _budget.lend(0)
            self._measure(runs)

    def _measure(self, runs: list[LateNode]) -> None:
        # Most nodes only hand a gradient on, or a view of it: each memory is measured once.
        known: dict[object, Measured] = {}
        batches: dict[tuple[devices.Stream, object], list[tuple[Measured, Tensor]]] = {}
        for run in runs:
            grads, run.measured = list(map(floats, run.grad_in)), []
            for grad in grads:
                if grad is None:
                    continue
                if (measured := known.get(key := _elements_of(grad))) is None:
                    measured = known[key] = Measured()
                    batches.setdefault((run.stream, grad.dtype), []).append((measured, grad))
                run.measured.append(measured)
            run.grad_in = list(map(_seen, grads))
            run.grad_out = list(map(_seen, run.grad_out))
            run.saved = {
                name: _seen(each) if isinstance(each, Tensor) else _packed(each)
                for name, each in run.saved.items()
            }
        for (stream, _), batch in batches.items():
            with devices.running_on(stream):
                norms = norms_of([grad for _, grad in batch])
            for (measured, grad), norm in zip(batch, norms, strict=True):
                measured.norm = norm
                measured.extent = _bound_of(grad, norm) or self._gauges.measure(grad, stream)
        self._gauges.launch()

    def read(self, runs: list[LateNode]) -> list[list[float]]:
        """Fill in the extents of runs that it has let go of, and give the norms of each."""
        values = iter(self._gauges.read([each.norm for run in runs for each in run.measured]))
        return [[next(values) for _ in run.measured] for run in runs]

    def close(self) -> None:
        self._runs.clear()
        self._saved.clear()
        self.elsewhere.clear()
        self.feeding_leaves.clear()
        self._gauges.clear()
        _budget.lend(0)


#: A cache, by the class of node.
_readers: dict[type, SavedReader | None] = {}


def _reader_of(node: Any) -> SavedReader | None:
    """What a tame derivative has saved cannot spoil a gradient, and is not read."""
    if type(node) not in _readers:
        is_tame = ops.built_in_name(node) in ops.TAME
        _readers[type(node)] = None if is_tame else saved_reader(node)
    return _readers[type(node)]


def _named(node: Any, saved: tuple[Any, ...]) -> dict[str, Any]:
    if saved is IN_HISTORY:
        return {"all": True}  # as for tensors that checkpointing holds
    if (reader := _reader_of(node)) is None:
        return {}
    return reader.named(reader.read(node) if saved is IN_NODE else saved)


def _sizes_of(values: Sequence[Any]) -> dict[int, int]:
    """By address, of the tensors among them. A parameter lives on in any case."""
    tensors = list(compress(values, map(is_, map(type, values), _TENSOR)))
    try:
        return dict(zip(map(Tensor.data_ptr, tensors), map(_nbytes, tensors), strict=True))
    except RuntimeError:  # one is sparse, nested or batched
        is_dense = memory.is_surely_dense
        return {id(each): each.nbytes if is_dense(each) else frames.SMALL for each in tensors}


def _bound_of(grad: Tensor, norm: Tensor) -> Extent | None:
    """A norm on the CPU can be read at once. An ordinary one says enough of every element."""
    if not (grad.is_cpu and grad.dtype is torch.float32):
        return None
    if not _ORDINARY[0] < (size := norm.item()) < _ORDINARY[1]:
        return None
    extent = Extent()
    extent.low, extent.high = -size, size
    return extent


def _elements_of(tensor: Tensor) -> object:
    """A key that tensors share if each is all of the same memory, in whatever order."""
    storage = tensor.untyped_storage()
    is_whole = tensor.nbytes == storage.nbytes() and 0 not in tensor.stride()
    if is_whole and not (tensor.is_neg() or tensor.is_conj()):
        return storage, tensor.dtype
    return object()


def _seen(value: object) -> Sighting | None:
    tensor = floats(value)
    return None if tensor is None else _sightings.of(tensor)


def _packed(value: object) -> object:
    """A mark in place of what a saved-tensor hook holds, which may be large."""
    return None if value is None else True
