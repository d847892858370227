"""On an accelerator: keep each node's gradients unread until the pass is known to have gone wrong.

A healthy pass then costs no kernel for the gradients that fit in the budget. The older ones are
measured on the device, in batches, and let go of.
"""

import threading
from collections import deque
from collections.abc import Sequence
from itertools import compress, filterfalse, repeat
from operator import attrgetter, is_
from typing import Any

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
_TENSOR, _nbytes, _is_cpu = repeat(Tensor), attrgetter("nbytes"), attrgetter("is_cpu")
_sightings, _budget = recording.checks.sightings, frames.store.budget


class LateNode:
    """One run of a node. Its tensors are replaced with `Sighting`s when they are measured."""

    __slots__ = ("extents", "grad_in", "grad_out", "node", "norms", "saved", "stream")

    #: Once measured, for each of `grad_in` that is a tensor. The norms are still on the device.
    extents: list[Extent]
    norms: list[Tensor]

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
        #: No less than the sum of those; and how much of the budget has been set aside for them.
        self._most = self._lent = 0
        #: The nodes that hand a gradient to a leaf's `grad`.
        self.feeding_leaves: set[Any] = set()
        self._limit = max(int(_budget.limit * _SHARE_OF_BUDGET), _LEAST_WINDOW)

    def add(
        self, into: list[LateNode], node: Any, grad_in: Sequence[Any], grad_out: Sequence[Any]
    ) -> None:
        """After a node has run. Every node of a pass comes through here."""
        try:
            reader = _readers[type(node)]
        except KeyError:
            reader = _reader_for(node)
        if reader is None:
            saved, values = (), grad_in
        else:
            saved = reader.read(node)
            values = (*grad_in, *grad_out, *saved)
        # A parameter lives on in any case.
        tensors = list(compress(values, map(is_, map(type, values), _TENSOR)))
        try:
            sizes = list(map(_nbytes, tensors))
            self._sizes.update(zip(map(Tensor.data_ptr, tensors), sizes, strict=True))
        except RuntimeError:  # one is sparse, nested or batched
            sizes = list(map(_size_of, tensors))
            self._sizes.update(zip(map(id, tensors), sizes, strict=True))
        stream = None
        if not all(map(_is_cpu, tensors)):
            stream = devices.stream_of(next(filterfalse(_is_cpu, tensors)))
        if node in self.feeding_leaves:
            # A leaf takes its gradient without a copy only if nobody else refers to that tensor.
            grad_in = [each.detach() if type(each) is Tensor else each for each in grad_in]
        self._runs.append((into, node, grad_in, grad_out, saved, stream))
        self._most += sum(sizes)
        if self._most > self._lent:
            self._make_room()

    def _make_room(self) -> None:
        self._most = sum(self._sizes.values())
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
                reader = _readers[type(node)]
                runs.append(
                    LateNode(node, grad_in, grad_out, reader.named(saved) if reader else {})
                )
                runs[-1].stream = stream
                into.append(runs[-1])
            self._most = self._lent = 0
            self._sizes.clear()
            _budget.lend(0)
            self._measure(runs)

    def _measure(self, runs: list[LateNode]) -> None:
        batches: dict[tuple[devices.Stream, object], list[tuple[LateNode, Tensor]]] = {}
        for run in runs:
            run.extents, run.norms = [], []
            grads = list(map(floats, run.grad_in))
            for grad in grads:
                if grad is not None:
                    run.extents.append(self._gauges.measure(grad, run.stream))
                    batches.setdefault((run.stream, grad.dtype), []).append((run, grad))
            run.grad_in = list(map(_seen, grads))
            run.grad_out = list(map(_seen, run.grad_out))
            run.saved = {
                name: _seen(each) if isinstance(each, Tensor) else _packed(each)
                for name, each in run.saved.items()
            }
        self._gauges.launch()
        for (stream, _), batch in batches.items():
            with devices.running_on(stream):
                norms = norms_of([grad for _, grad in batch])
            for (run, _), norm in zip(batch, norms, strict=True):
                run.norms.append(norm)

    def read(self, runs: list[LateNode]) -> list[list[float]]:
        """Fill in the extents of runs that it has let go of, and give the norms of each."""
        values = iter(self._gauges.read([norm for run in runs for norm in run.norms]))
        return [[next(values) for _ in run.norms] for run in runs]

    def close(self) -> None:
        self._runs.clear()
        self.feeding_leaves.clear()
        self._gauges.clear()
        _budget.lend(0)


#: A cache, by the class of node.
_readers: dict[type, SavedReader | None] = {}


def _reader_for(node: Any) -> SavedReader | None:
    """What a tame derivative has saved cannot spoil a gradient, and is not read."""
    is_tame = ops.built_in_name(node) in ops.TAME
    reader = _readers[type(node)] = None if is_tame else saved_reader(node)
    return reader


def _size_of(tensor: Tensor) -> int:
    return tensor.nbytes if memory.is_surely_dense(tensor) else frames.SMALL


def _seen(value: object) -> Sighting | None:
    tensor = floats(value)
    return None if tensor is None else _sightings.of(tensor)


def _packed(value: object) -> object:
    """A mark in place of what a saved-tensor hook holds, which may be large."""
    return None if value is None else True
