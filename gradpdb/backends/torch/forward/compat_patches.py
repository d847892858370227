"""Mend the functions of torch that would refuse to work, or differ, while it is being recorded."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ....runtime.faults import contained, own_frames_hidden, say_once
from ....runtime.patching import for_each_subclass, patch
from ..compat import dispatch, script, training
from ..record import holding
from ..record.patches import patch_eager
from .op_mode import recorder


def install(undo: ExitStack) -> None:
    for owner, name in script.COMPILERS:
        if hasattr(owner, name):
            patch(undo, owner, name, _without_mode(getattr(owner, name)))
    # Through the module that `swap_tensors` asks, since the program may have imported it by name.
    patch(undo, torch.utils, "weakref", _WeakrefModule("weakref"))
    own = undo.enter_context(ExitStack())  # a subclass may be defined much later
    for_each_subclass(own, Tensor, functools.partial(_construct_unwatched, own))
    if training.HAS_PROFILER_START:
        patch(undo, *training.PROFILER_START, _with_notice(getattr(*training.PROFILER_START)))


class _WeakrefModule(ModuleType):
    """`swap_tensors` refuses a tensor that has weak references: give ours up when it asks."""

    def __getattr__(self, name: str) -> Any:
        return getattr(weakref, name)

    def getweakrefs(self, value: object) -> list[Any]:
        with contained("letting go of a tensor"):
            holding.let_go_of(value)
        return weakref.getweakrefs(value)


def _construct_unwatched(undo: ExitStack, cls: Any) -> None:
    """Under a dispatch mode, torch makes a plain tensor, and then cannot give it another class.

    `Tensor.__new__` itself must stay as it is: dynamo knows it by its identity.
    """
    if str(cls.__module__).startswith("torch."):
        return
    if "__new__" in vars(cls):
        patch_eager(undo, cls, "__new__", staticmethod(_without_mode(cls.__new__)))
    elif cls.__new__ is Tensor.__new__:

        def new(given: type, *args: Any, **kwargs: Any) -> Any:
            with own_frames_hidden, dispatch.without_mode(recorder):
                return super(cls, given).__new__(given, *args, **kwargs)

        patch_eager(undo, cls, "__new__", staticmethod(new))


def _with_notice(start: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(start)
    def start_with_notice(*args: Any, **kwargs: Any) -> Any:
        say_once(
            "this profile is of a recorded program. It counts each op twice and includes "
            "gradpdb's checks: profile without gradpdb."
        )
        with own_frames_hidden:
            return start(*args, **kwargs)

    return start_with_notice


def _without_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def unwatched(*args: Any, **kwargs: Any) -> Any:
        with own_frames_hidden, dispatch.without_mode(recorder):
            return function(*args, **kwargs)

    return unwatched
