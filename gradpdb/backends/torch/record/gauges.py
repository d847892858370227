"""Measure many tensors on an accelerator with few kernels, and read the results with one wait."""

import math
import threading
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from .... import frames
from ..compat import devices, memory
from ..compat.devices import Stream
from ..tensors import FLOAT8, are_backed, extremes, is_backed, kinds_between, quiet, widened

#: Tensors wait for their kernel until there are this many, or until they have this many bytes.
_MOST_TENSORS, _MOST_BYTES = 256, 8 << 20
#: The CPU's fused norm is not vectorised: beyond this many elements, `aminmax` is quicker there.
_FUSED_ON_CPU = 256
FUSED_TYPES = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_dtype, _is_cpu = attrgetter("dtype"), attrgetter("is_cpu")


class Extent:
    """Once it has been read: no element of a tensor lies outside these two.

    Unless it was measured exactly, they are minus and plus the largest magnitude, and so an
    infinity has no known sign.
    """

    low: float
    high: float
    #: Its owner freed the memory before it was measured. Both ends are then 0.
    is_lost = False

    def kinds(self) -> int:
        return kinds_between(self.low, self.high)


class Gauges:
    """Measurements that have been asked for and not yet read."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: dict[tuple[Stream, torch.dtype], list[tuple[Tensor, Extent]]] = {}
        self._count = self._bytes = 0
        #: Each with its two ends on the device, or with None and its largest magnitude.
        self._launched: list[tuple[Extent, Tensor | None, Tensor]] = []
        self._streams: set[Stream] = set()

    def measure(self, tensor: Tensor, stream: Stream, exactly: bool = False) -> Extent:
        """Of a dense tensor that `stream` is writing. Call `launch` before it is written again."""
        extent, dtype = Extent(), tensor.dtype
        if stream is None and tensor.is_cpu and tensor.numel() > _FUSED_ON_CPU:
            self._launched.append((extent, *extremes(tensor)))
            return extent
        with self._lock:
            if exactly or dtype not in FUSED_TYPES:
                with devices.running_on(stream):
                    self._launched.append((extent, *extremes(tensor)))
                self._streams.add(stream)
                return extent
            # The tensor itself is about to join a graph, which it would keep alive.
            self._waiting.setdefault((stream, dtype), []).append((tensor.detach(), extent))
            self._count += 1
            self._bytes += tensor.nbytes
            if self._count >= _MOST_TENSORS or self._bytes > most_waiting_bytes():
                self.launch()
        return extent

    def launch(self) -> None:
        """Queue the kernels, each on the stream of the ops whose results it reads."""
        if not self._waiting:
            return
        with self._lock, quiet():
            waiting, self._waiting, self._count, self._bytes = self._waiting, {}, 0, 0
            for (stream, _), whole_batch in waiting.items():
                if not (batch := _without_lost(whole_batch)):
                    continue
                with devices.running_on(stream):
                    peaks = memory.foreach_norm([tensor for tensor, _ in batch], math.inf)
                self._streams.add(stream)
                self._launched += [(e, None, p) for (_, e), p in zip(batch, peaks, strict=True)]

    def wait_for(self, stream: Stream) -> None:
        """A number that will be passed to `read` is being computed on this stream."""
        self._streams.add(stream)

    def is_capturing(self) -> bool:
        """Whether `read` would wait on a device where this thread is capturing a graph."""
        streams = {*self._streams, *(stream for stream, _ in list(self._waiting))}
        return any(devices.is_capturing(devices.current_beside(s)) for s in streams if s)

    def read(self, others: Sequence[Tensor] = ()) -> list[float]:
        """Fill in every extent, and give the values of other one-element tensors too."""
        with self._lock, quiet():
            self.launch()
            launched = self._launched[:]
            del self._launched[: len(launched)]  # another thread may be adding to it
            streams, self._streams = self._streams, set()
            for stream in filter(None, streams):
                if stream != devices.current_beside(stream):
                    stream.synchronize()
            lows = [low for _, low, _ in launched if low is not None]
            values = _read_together([*others, *(high for _, _, high in launched), *lows])
        highs_end = len(others) + len(launched)
        exact = iter(values[highs_end:])
        for (extent, low, _), high in zip(launched, values[len(others) : highs_end], strict=True):
            extent.low, extent.high = -high if low is None else next(exact), high
        return values[: len(others)]

    def clear(self) -> None:
        with self._lock:
            self._waiting, self._launched, self._streams = {}, [], set()
            self._count = self._bytes = 0


def most_waiting_bytes() -> int:
    return min(_MOST_BYTES, frames.store.budget.limit // 2 + (64 << 10))


def _without_lost(batch: list[tuple[Tensor, Extent]]) -> list[tuple[Tensor, Extent]]:
    if are_backed([tensor for tensor, _ in batch]):
        return batch
    for tensor, extent in batch:
        if not is_backed(tensor):
            extent.low, extent.high, extent.is_lost = 0.0, 0.0, True
    return [pair for pair in batch if not pair[1].is_lost]


def norms_of(tensors: list[Tensor]) -> list[Tensor]:
    """Euclidean, on the device. Those of float16 tensors would overflow in float16."""
    if not tensors:
        return []
    dtypes = set(map(_dtype, tensors))
    if not dtypes.isdisjoint(FLOAT8):
        tensors = list(map(widened, tensors))
    if dtypes == {torch.float16}:
        return list(memory.foreach_norm(tensors, 2, dtype=torch.float32))
    return list(memory.foreach_norm(tensors))


def read(numbers: Sequence[Tensor]) -> list[float]:
    """The values of one-element tensors, with one host read for each accelerator."""
    return (
        list(map(Tensor.item, numbers)) if all(map(_is_cpu, numbers)) else _read_together(numbers)
    )


def _read_together(numbers: Sequence[Tensor]) -> list[float]:
    if len({*map(Tensor.get_device, numbers)}) == 1 == len({*map(_dtype, numbers)}):
        return torch.stack(tuple(numbers)).tolist()
    groups: dict[tuple[int, torch.dtype], list[int]] = {}
    for position, number in enumerate(numbers):
        groups.setdefault((number.get_device(), number.dtype), []).append(position)
    values = [0.0] * len(numbers)
    for device in {device for device, _ in groups}:
        own = [positions for key, positions in groups.items() if key[0] == device]
        stacks = [torch.stack([numbers[p] for p in positions]) for positions in own]
        joined = stacks[0] if len(stacks) == 1 else torch.cat(stacks)
        for position, value in zip((p for each in own for p in each), joined.tolist(), strict=True):
            values[position] = value
    return values
