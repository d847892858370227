"""Step aside where the mere presence of a dispatch mode would change what torch does."""

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ... import session
from ...faults import contained
from ...patching import patch
from . import holding, ops, private
from .forward import recorder

#: Under any mode these take another algorithm, or skip their checks of argument values.
MODE_SENSITIVE = ("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals")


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
    packet, _, overload = name.partition(".")
    func = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not private.remove_mode(recorder):
            return private.call_composite(func, *args, **kwargs)
        try:
            result = private.call_composite(func, *args, **kwargs)
            if not session.pauses and not private.is_compiling():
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
