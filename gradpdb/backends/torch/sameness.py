"""Step aside where the mere presence of a dispatch mode would change what torch does."""

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ... import session
from ...faults import contained
from ...patching import patch
from . import holding, ops, private
from .forward import recorder


def _needs_no_grad(matrix: Tensor, *args: Any, **kwargs: Any) -> bool:
    return not (matrix.requires_grad and torch.is_grad_enabled())


def _broadcasts_one_batch(left: Tensor, right: Tensor) -> bool:
    return left.dim() == right.dim() == 3 and (left.size(0) == 1) != (right.size(0) == 1)


#: Under any mode these take another algorithm, for the arguments that pass the test.
MODE_SENSITIVE: dict[str, Callable[..., bool]] = {
    "linalg_svdvals": _needs_no_grad,
    "linalg_eigvalsh": _needs_no_grad,
    "linalg_eigvals": _needs_no_grad,
    "matmul": _broadcasts_one_batch,
}


def install(undo: ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(private.destroy, library)
    with warnings.catch_warnings(action="ignore"):
        for name in MODE_SENSITIVE:
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl(name, _unwatched(name), key)
    patch(undo, *private.JIT_TRACE, _without_mode(getattr(*private.JIT_TRACE)))
    patch(undo, torch.utils, "swap_tensors", holding.letting_go(torch.utils.swap_tensors))


def _unwatched(name: str) -> Callable[..., Any]:
    func, differs = getattr(torch.ops.aten, name).default, MODE_SENSITIVE[name]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with private.no_torch_function():
            aside = not private.is_compiling() and differs(*args, **kwargs)
        if not (aside and private.remove_mode(recorder)):
            return private.call_composite(func, *args, **kwargs)
        try:
            result = private.call_composite(func, *args, **kwargs)
            if not session.pauses:
                with contained("recording an op"):
                    op = ops.table.get(id(func)) or ops.describe(func)
                    recorder.note_whole(op, args, kwargs, result)
            return result
        finally:
            private.add_mode(recorder)

    private.hide_from_dynamo(kernel)
    return kernel


def _without_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def unwatched(*args: Any, **kwargs: Any) -> Any:
        with private.without_mode(recorder):
            return function(*args, **kwargs)

    return unwatched
