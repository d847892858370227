"""On an accelerator: keep each node's gradients unread until the pass is known to have gone wrong.

A healthy pass then costs no kernel for the gradients that fit in half the budget. The older ones
are measured on the device, in batches, and let go of.
"""

import math
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .... import frames
from ..compat import autodiff, devices
from ..record import ops
from ..record.gauges import Extent, Gauges, norms_of
from ..record.recording import recording
from ..record.sightings import Sighting
from ..tensors import floats, quiet

#: With a smaller window, nearly every node would need a kernel of its own.
_LEAST_WINDOW = 256 << 10
_sightings = recording.checks.sightings

#: A tensor at first; a sighting once it has been measured.
Value = Tensor | Sighting | None


class LateNode:
    """One run of a node whose gradients have not been read."""

    __slots__ = (
        *("extents", "grad_in", "grad_out", "is_packed", "node", "norms", "saved", "size"),
        "stream",
    )

    def __init__(self, node: Any, grad_in: Iterable[Value], grad_out: Iterable[Value]) -> None:
        self.node, self.grad_in, self.grad_out = node, grad_in, grad_out
        self.saved: dict[str, Value] = {}
        self.is_packed = False
        #: The bytes that holding it may keep alive.
        self.size = 0
        self.stream: devices.Stream = None
        #: Once measured, for each of `grad_in` that is a tensor. The norms are still on the device.
        self.extents: list[Extent] = []
        self.norms: list[Tensor] = []


class Window:
    """The newest runs of nodes, in one backward call and in those that are nested in it."""

    def __init__(self) -> None:
        self._gauges = Gauges()
        self._lock = threading.Lock()
        self._runs: deque[LateNode] = deque()
        self._size = 0
        self._limit = max(frames.store.budget.limit // 2, _LEAST_WINDOW)

    def add(self, node: Any, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> LateNode:
        """After a node has run. Every node of a pass comes through here."""
        run = LateNode(node, grad_in, grad_out)
        sort = _sorts.get(type(node)) or _sort_of(node)
        if sort is _COMPUTES:
            run.saved, run.is_packed = autodiff.saved_tensors(node)  # type: ignore[assignment]
            run.size = _bytes_of(run.saved.values())
        if sort is not _VIEWS:
            run.size += _bytes_of(grad_in)
        for position, grad in enumerate(grad_in):
            if grad is not None and not grad.is_cpu:
                run.stream = devices.stream_of(grad)
                # A leaf takes its gradient without a copy only if nobody else refers to it.
                if type(node.next_functions[position][0]) is autodiff.AccumulateGrad:
                    run.grad_in, run.grad_out = _aliases(grad_in), _aliases(grad_out)
                    break
        self._runs.append(run)
        if run.size:
            self._size += run.size
            if self._size > self._limit:
                self._let_go(self._limit // 2)
            frames.store.budget.lend(self._size)
        return run

    def _let_go(self, down_to: float, keep: bool = False) -> None:
        with self._lock, quiet():
            oldest = []
            while self._runs and self._size > down_to:
                oldest.append(self._runs.popleft())
                self._size -= oldest[-1].size
            self._measure(oldest, keep)

    def _measure(self, runs: list[LateNode], keep: bool) -> None:
        batches: dict[tuple[devices.Stream, object], list[tuple[LateNode, Tensor]]] = {}
        for run in runs:
            grads = list(map(floats, run.grad_in))
            for grad in grads:
                if grad is not None:
                    run.extents.append(self._gauges.measure(grad, run.stream))
                    batches.setdefault((run.stream, grad.dtype), []).append((run, grad))
            run.grad_in = [_seen(each, keep) for each in grads]
            run.grad_out = [_seen(floats(each), keep) for each in run.grad_out]
            run.saved = {name: _seen(floats(each), keep) for name, each in run.saved.items()}
        self._gauges.launch()
        for (stream, _), batch in batches.items():
            with devices.running_on(stream):
                norms = norms_of([grad for _, grad in batch])
            for (run, _), norm in zip(batch, norms, strict=True):
                run.norms.append(norm)

    def read(self, runs: list[LateNode]) -> list[list[float]]:
        """Fill in the extents of these runs, and give the norms of each."""
        frames.store.budget.lend(0)
        self._let_go(-math.inf, keep=True)
        values = iter(self._gauges.read([norm for run in runs for norm in run.norms]))
        return [[next(values) for _ in run.norms] for run in runs]

    def close(self) -> None:
        self._runs.clear()
        self._gauges.clear()
        frames.store.budget.lend(0)


#: Its gradient is the one that it was given, or a view of that; or a part of that; or new.
_VIEWS, _COPIES, _COMPUTES = 1, 2, 3
#: A cache, by the class of node.
_sorts: dict[type, int] = {}


def _sort_of(node: Any) -> int:
    name = ops.built_in_name(node)
    sort = _VIEWS if name in ops.PASS_VIEWS else _COPIES if name in ops.TAME else _COMPUTES
    _sorts[type(node)] = sort
    return sort


def _bytes_of(values: Iterable[Any]) -> int:
    """A weight lives on in any case. Sparse and nested tensors have no size to ask for."""
    total = 0
    for value in values:
        if type(value) is Tensor:
            try:
                total += value.nbytes
            except RuntimeError:
                total += frames.SMALL
    return total


def _aliases(grads: tuple[Any, ...]) -> list[Value]:
    return [each.detach() if type(each) is Tensor else each for each in grads]


def _seen(tensor: Tensor | None, keep: bool) -> Sighting | None:
    return None if tensor is None else _sightings.of(tensor, keep)
