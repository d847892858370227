"""Private names for reading a tensor's memory, through whatever wraps it."""

from operator import attrgetter
from typing import TypeVar

import torch

from .dispatch import key_named
from .lookup import answer, exists, need, optional, or_else

PRINTING_MODULE = "torch._tensor_str"
dispatch_keys = need("_C._dispatch_keys")
#: Copies two or more tensors into one vector, in a single call.
joined = or_else(
    "_C._nn.flatten_dense_tensors", lambda tensors: torch.cat([each.ravel() for each in tensors])
)
foreach_norm = or_else(
    "_foreach_norm",
    lambda tensors, order=2, dtype=None: [
        torch.linalg.vector_norm(each, order, dtype=dtype) for each in tensors
    ],
)
_UNSEEN_IN_TRANSFORMS = "values inside torch.func's transforms are not checked"
is_wrapped = or_else(
    "_C._functorch.is_functorch_wrapped_tensor", answer(False), _UNSEEN_IN_TRANSFORMS
)
unwrap_once = optional("_C._functorch.get_unwrapped")
if unwrap_once is None:
    is_wrapped = answer(False)
tree_leaves = or_else("utils._pytree.tree_leaves", answer([]), "tangents are not checked")
_is_legacy_batched = or_else("_C._functorch.is_legacy_batchedtensor", answer(False))
_remove_batch_dim = or_else("_remove_batch_dim", lambda tensor, *_: tensor)
#: Without it, the history of a bad value lasts for as long as a snapshot has its memory.
_use_count = or_else("_C._storage_Use_Count", answer(2))
#: A tensor with one of these has no memory of its own that plain ops can read.
_ODD = [
    key_named(name)
    for name in (
        *("Python", "ZeroTensor", "Meta", "Functionalize", "Batched", "MkldnnCPU", "XLA", "Lazy"),
        *("FuncTorchBatched", "FuncTorchGradWrapper", "Sparse", "SparseCsr", "Quantized"),
        "NestedTensor",
    )
]
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
_STRIDED = torch.strided
_is_nested = attrgetter("is_nested")
_is_dense: dict[int, bool] = {}
_Weak = TypeVar("_Weak")
_NEEDS_REVIVING = exists("Tensor._fix_weakref") and exists("UntypedStorage._fix_weakref")
HAS_FOREACH_CLONE = exists("_foreach_clone")
_set_versions = or_else(
    "_C._autograd._unsafe_set_version_counter",
    answer(None),
    "running a step again counts as a write to the tensors that it changes",
)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether this is an ordinary strided tensor with real memory."""
    keys = dispatch_keys(tensor)
    found = _is_dense.get(keys.raw_repr())
    if found is None:
        found = _is_dense[keys.raw_repr()] = not any(map(keys.has, _ODD))
    return found


def is_surely_dense(tensor: torch.Tensor) -> bool:
    """A quicker test than `is_dense`, for a tensor that is no subclass. Empty ones fail it."""
    try:
        return tensor.layout is _STRIDED and not tensor.is_nested and tensor.data_ptr() > 0
    except RuntimeError:  # a transform's wrapper
        return False


def are_surely_dense(tensors: list[torch.Tensor]) -> bool:
    try:
        has_memory = all(map(torch.Tensor.data_ptr, tensors))
    except RuntimeError:  # one is sparse, or a wrapper
        return False
    return has_memory and not any(map(_is_nested, tensors))


def revived(found: _Weak) -> _Weak:
    """Pass on what a weak reference gave. Up to torch 2.9, a tensor or storage that only C++ was
    holding is emptied when C++ lets go, unless it is told that Python holds it again.
    """
    if found is not None and _NEEDS_REVIVING:
        found._fix_weakref()  # type: ignore[attr-defined]
    return found


def version(tensor: torch.Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


#: For one that was not made under `inference_mode`.
counted_version = attrgetter("_version")


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    base = tensor._base
    return tensor if base is None else base


def whole_batch(tensor: torch.Tensor) -> torch.Tensor | None:
    """Of a gradient under `is_grads_batched`, which uses an older vmap than `torch.func`."""
    if not _is_legacy_batched(tensor):
        return None
    whole = _remove_batch_dim(tensor, 1, 1, 0)
    return None if _is_legacy_batched(whole) else whole


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values() if tensor.is_sparse else tensor.values()


def sparse_indices(tensor: torch.Tensor) -> torch.Tensor:
    """Those of `sparse_values`, which may repeat."""
    return tensor._indices()


def local_shard(tensor: torch.Tensor) -> torch.Tensor | None:
    """The data of a DTensor, a jagged tensor or another wrapper around one real tensor."""
    names = ("_local_tensor", "_values", "elem")
    inner = (vars(tensor).get(name, getattr(tensor, name, None)) for name in names)
    return next((each for each in inner if isinstance(each, torch.Tensor)), None)


def has_tensors(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor uses this memory. The Python object itself counts as one user."""
    return bool(_use_count(revived(storage)._cdata) > 1)


def is_readable(storage: torch.UntypedStorage, dtype: torch.dtype) -> bool:
    """Not that of a zero tensor, a meta tensor, a quantized one or a functional wrapper."""
    try:
        return (storage.data_ptr() > 0 or not storage.nbytes()) and dtype not in _QUANTIZED
    except RuntimeError:
        return False


def copy_of_storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    """All the memory that a tensor is a view of, copied by one kernel."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((count,), (1,), 0).clone().untyped_storage()


def set_version(tensor: torch.Tensor, number: int) -> None:
    try:
        _set_versions((tensor,), (number,))
    except TypeError:  # torch 2.6 takes one at a time
        _set_versions(tensor, number)


def foreach_clone(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._foreach_clone(tensors) if HAS_FOREACH_CLONE else map(torch.clone, tensors))
