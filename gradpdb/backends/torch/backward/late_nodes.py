"""On an accelerator: keep each node's gradients unread until the pass is known to have gone wrong.

A healthy pass then costs no kernel for the gradients that fit in the budget. The older ones are
measured on the device, in batches, and let go of.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .... import frames
from ..compat import autodiff, devices
from ..compat.saved import saved_reader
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
_NOTHING: dict[str, Any] = {}
_sightings, _budget = recording.checks.sightings, frames.store.budget
_AccumulateGrad = autodiff.AccumulateGrad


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
        #: As `saved_reader` gives them.
        self.saved = saved
        self.stream: devices.Stream = None


class Window:
    """The newest runs of nodes, in one backward call and in those that are nested in it."""

    def __init__(self) -> None:
        self._gauges = Gauges()
        self._lock = threading.Lock()
        self._runs: deque[LateNode] = deque()
        self._size = self._lent = 0
        #: The addresses of the tensors that `_size` has counted.
        self._counted: set[int] = set()
        self._limit = max(int(_budget.limit * _SHARE_OF_BUDGET), _LEAST_WINDOW)

    def add(self, node: Any, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> LateNode:
        """After a node has run. Every node of a pass comes through here."""
        read_saved = _readers.get(type(node)) or _reader_for(node)
        if read_saved is _nothing:
            run, values = LateNode(node, grad_in, grad_out, _NOTHING), grad_in
        else:
            run = LateNode(node, grad_in, grad_out, read_saved(node))
            values = (*grad_in, *grad_out, *run.saved.values())
        counted, size, on_device = self._counted, 0, None
        for value in values:
            if type(value) is Tensor:  # a parameter lives on in any case
                try:
                    if (address := value.data_ptr()) not in counted:
                        counted.add(address)
                        size += value.nbytes
                except RuntimeError:  # it is sparse, nested or batched
                    size += frames.SMALL
                if not value.is_cpu:
                    on_device = value
        if on_device is not None:
            _note_device(run, on_device)
        self._runs.append(run)
        self._size += size
        if self._size > self._lent:
            if self._size > self._limit:
                self._let_go()
            self._lent = min(self._size + _LENT_AT_ONCE, self._limit)
            _budget.lend(self._lent)
        return run

    def _let_go(self) -> None:
        """Of all: a later run may be holding a tensor that an earlier one was charged for."""
        with self._lock, quiet():
            runs = [self._runs.popleft() for _ in range(len(self._runs))]
            self._size = self._lent = 0
            self._counted.clear()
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
        """Fill in the extents of these runs, and give the norms of each."""
        self._let_go()
        values = iter(self._gauges.read([norm for run in runs for norm in run.norms]))
        return [[next(values) for _ in run.norms] for run in runs]

    def close(self) -> None:
        self._runs.clear()
        self._gauges.clear()
        _budget.lend(0)


#: A cache, by the class of node.
_readers: dict[type, Callable[[Any], dict[str, Any]]] = {}


def _reader_for(node: Any) -> Callable[[Any], dict[str, Any]]:
    """What a tame derivative has saved cannot spoil a gradient, and is not read."""
    is_tame = ops.built_in_name(node) in ops.TAME
    reader = _readers[type(node)] = _nothing if is_tame else saved_reader(node)
    return reader


def _nothing(node: Any) -> dict[str, Any]:
    return _NOTHING


def _note_device(run: LateNode, grad: Tensor) -> None:
    run.stream = devices.stream_of(grad)
    # A leaf takes its gradient without a copy only if nobody else refers to that tensor.
    for earlier, _ in run.node.next_functions:
        if type(earlier) is _AccumulateGrad:
            run.grad_in = [each.detach() if type(each) is Tensor else each for each in run.grad_in]
            return


def _seen(value: object) -> Sighting | None:
    tensor = floats(value)
    return None if tensor is None else _sightings.of(tensor)


def _packed(value: object) -> object:
    """A mark in place of what a saved-tensor hook holds, which may be large."""
    return None if value is None else True
