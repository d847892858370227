"""Step aside in the functions of torch that would refuse to work while it is being recorded."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ...runtime.patching import patch
from . import holding, private
from .forward import recorder


def install(undo: ExitStack) -> None:
    patch(undo, *private.JIT_TRACE, _without_mode(getattr(*private.JIT_TRACE)))
    patch(undo, torch.utils, "swap_tensors", holding.letting_go(torch.utils.swap_tensors))


def _without_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def unwatched(*args: Any, **kwargs: Any) -> Any:
        with private.without_mode(recorder):
            return function(*args, **kwargs)

    return unwatched
