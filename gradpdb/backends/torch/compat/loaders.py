"""Private names of `DataLoader`'s iterators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.utils.data

from .lookup import exists, need

_BASE = "utils.data.dataloader._BaseDataLoaderIter"
#: Whether a batch can be traced to its dataset indices.
HAS_LOADER_HOOKS = all(exists(f"{_BASE}.{name}") for name in ("_next_index", "_reset"))
Iterator: Any = need(_BASE) if HAS_LOADER_HOOKS else None
NEXT_INDEX, RESET = "_next_index", "_reset"


def keeps_order(iterator: Any) -> bool:
    """Whether batches come in the order in which their indices were drawn."""
    is_iterable = isinstance(iterator._dataset, torch.utils.data.IterableDataset)
    return not is_iterable and getattr(iterator, "_in_order", True)


def dataset_of(iterator: Any) -> object:
    return iterator._dataset


def has_workers(iterator: Any) -> bool:
    return bool(iterator._num_workers)


def makes_batches(iterator: Any) -> bool:
    return bool(iterator._auto_collation)


def fetcher_of(iterator: Any, indices: Any) -> Callable[[], Any]:
    """Fetches and collates those samples, as a worker does."""
    settings = (iterator._auto_collation, iterator._collate_fn, iterator._drop_last)
    kinds = torch.utils.data.dataloader._DatasetKind
    return partial(kinds.create_fetcher(kinds.Map, iterator._dataset, *settings).fetch, indices)
