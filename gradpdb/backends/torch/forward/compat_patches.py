"""Step aside in the functions of torch that would refuse to work while it is being recorded."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ....runtime.faults import own_frames_hidden
from ....runtime.patching import patch
from ..compat import dispatch
from ..record import holding
from .op_mode import recorder


def install(undo: ExitStack) -> None:
    patch(undo, *dispatch.JIT_TRACE, _without_mode(getattr(*dispatch.JIT_TRACE)))
    patch(undo, torch.utils, "swap_tensors", holding.letting_go(torch.utils.swap_tensors))


def _without_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def unwatched(*args: Any, **kwargs: Any) -> Any:
        with own_frames_hidden, dispatch.without_mode(recorder):
            return function(*args, **kwargs)

    return unwatched
