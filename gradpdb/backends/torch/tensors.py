"""Read tensors of any sort without the program, its modes or autograd noticing."""

import math
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .compat import dispatch, memory

#: The sorts of non-finite value, as bits.
NAN, POSITIVE, NEGATIVE = 1, 2, 4
INF = POSITIVE | NEGATIVE

#: Anything smaller rounds to zero in float16.
SMALLEST_HALF = 6e-8

#: Torch can cast these and little else, so they are widened to be read.
FLOAT8 = frozenset(
    (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
)
FLOATS = FLOAT8.union(
    (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PLAIN, _ONLY_TENSOR, _STRIDED = frozenset(PLAIN_TYPES), {Tensor}, {torch.strided}
_dtype, _layout = attrgetter("dtype"), attrgetter("layout")


class quiet:
    """A block whose ops make no nodes, and are seen by no mode, subclass or transform."""

    __slots__ = ("functions", "keys")

    def __enter__(self) -> None:
        self.keys = dispatch.exclude_keys(dispatch.UNSEEN)
        self.keys.__enter__()
        self.functions = dispatch.no_torch_function()
        self.functions.__enter__()

    def __exit__(self, *details: Any) -> None:
        self.functions.__exit__(None, None, None)
        self.keys.__exit__(None, None, None)


def dense(tensor: Tensor) -> Tensor | None:
    """An ordinary tensor with this one's elements, or None. Call it under `quiet`."""
    while not memory.is_dense(tensor):
        inner: Tensor | None = None
        if memory.is_wrapped(tensor):
            inner = memory.unwrap_once(tensor)
        elif type(tensor).__torch_dispatch__ is not dispatch.NO_DISPATCH:
            inner = memory.local_shard(tensor)
        elif tensor.is_nested or "sparse" in str(tensor.layout):
            inner = memory.sparse_values(tensor)
        else:
            inner = memory.whole_batch(tensor)
        if inner is None:
            return None
        tensor = inner
    return tensor


def floats(value: object) -> Tensor | None:
    """`dense`, for a tensor that can hold a non-finite value."""
    if not isinstance(value, Tensor) or value.dtype not in FLOATS:
        return None
    if type(value) in PLAIN_TYPES and memory.is_surely_dense(value):
        return value
    tensor = dense(value)
    return tensor if tensor is not None and tensor.numel() and is_backed(tensor) else None


def are_plain_floats(values: list[Any]) -> bool:
    """Whether `floats` would give each as it is. It needs no `quiet`."""
    if len(values) == 1:
        (value,) = values
        return type(value) in _PLAIN and value.dtype in FLOATS and memory.is_surely_dense(value)
    are_plain = _PLAIN.issuperset(map(type, values)) and FLOATS.issuperset(map(_dtype, values))
    return are_plain and memory.are_surely_dense(values)


def floats_of(values: list[Any]) -> list[Tensor | None]:
    """`floats` for each of many, such as a model's weights."""
    return values if are_plain_floats(values) else list(map(floats, values))


def are_strided(values: list[Any]) -> bool:
    """Whether all are tensors of no subclass, and none is sparse."""
    return _ONLY_TENSOR.issuperset(map(type, values)) and _STRIDED.issuperset(map(_layout, values))


def is_backed(tensor: Tensor) -> bool:
    """FSDP shrinks a storage to nothing under live tensors; reading one then crashes."""
    return tensor.untyped_storage().nbytes() > 0 or not tensor.numel()


def are_backed(tensors: list[Tensor]) -> bool:
    """For tensors that are not empty."""
    return all(map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)))


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in FLOAT8 else tensor


def bad_mask(tensor: Tensor) -> Tensor:
    """True where an element is NaN or inf."""
    return ~widened(tensor).isfinite()


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    if tensor.dtype is torch.float32:
        return torch.aminmax(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return torch.aminmax(widened(tensor))


def kinds_between(low: float, high: float) -> int:
    """From a tensor's extremes. A NaN hides any inf."""
    if math.isnan(low):
        return NAN
    return (POSITIVE if high == math.inf else 0) | (NEGATIVE if low == -math.inf else 0)


def kinds_of_number(number: object) -> int:
    return kinds_between(number, number) if isinstance(number, float) else 0


def kinds_of(tensor: Tensor) -> int:
    low, high = extremes(tensor)
    return kinds_between(low.item(), high.item())


def all_kinds_of(tensor: Tensor) -> int:
    kinds = kinds_of(tensor)
    return kinds | (INF if kinds == NAN and widened(tensor).isinf().any() else 0)


def bad_number(kinds: int) -> float:
    """The value that stands for a tensor with these sorts of bad value."""
    return math.nan if kinds & NAN else -math.inf if kinds == NEGATIVE else math.inf


def first_index(mask: Tensor) -> tuple[int, ...]:
    flat = int(mask.reshape(-1).to(torch.uint8).argmax())
    return tuple(int(each) for each in np.unravel_index(flat, tuple(mask.shape)))


def element(tensor: Tensor, index: tuple[int, ...], shape: torch.Size) -> Any:
    """The element that broadcasting to `shape` puts at `index`; None if it does not broadcast."""
    return tensor.expand(shape)[index].item() if broadcasts(tensor.shape, shape) else None


def over_memory(
    storage: torch.UntypedStorage,
    shape: torch.Size,
    stride: tuple[int, ...],
    offset: int,
    dtype: torch.dtype,
) -> Tensor | None:
    """A tensor over this memory, or None if its owner has shrunk it. Call it under `quiet`."""
    last = offset + sum((n - 1) * s for n, s in zip(shape, stride, strict=True))
    if shape.numel() and (last + 1) * dtype.itemsize > storage.nbytes():
        return None
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)


def broadcasts(small: torch.Size, large: torch.Size) -> bool:
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(a in (1, b) for a, b in pairs)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class TensorReader:
    """The model's `ArrayType` for tensors."""

    def layout(self, array: Tensor) -> tuple[str, tuple[int, ...]]:
        with quiet():
            if array.is_nested:
                values = dense(array)
                return f"nested {dtype_name(array.dtype)}", () if values is None else values.shape
            sort = "meta " if array.is_meta else "sparse " if "sparse" in str(array.layout) else ""
            return sort + dtype_name(array.dtype), tuple(array.shape)

    def to_numpy(self, array: Tensor) -> np.ndarray | None:
        with quiet():
            tensor = dense(array)
            if tensor is None or not is_backed(tensor):
                return None
            tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
            if tensor.is_floating_point() and tensor.dtype not in (torch.half, torch.double):
                tensor = tensor.float()
            try:
                return tensor.clone().numpy()  # sharing would make the storage unresizable
            except TypeError:  # a dtype that numpy lacks
                return None
