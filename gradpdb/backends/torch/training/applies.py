"""Stand in the way of each custom `Function`'s `apply`, so that its calls can be checked."""

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ....runtime import session
from ....runtime.faults import contained, hide_own_frames
from ....runtime.patching import patch
from ..compat import custom_functions, dynamo
from ..compat.custom_functions import by_position, function_of, unpatched_apply
from ..record.recording import recording
from ..replay.calls import Modes
from .functions import SeenCall, is_checkable

_DOING = "checking a custom function"


def install(undo: ExitStack) -> None:
    if custom_functions.APPLY_OWNER is not None:
        patch(undo, custom_functions.APPLY_OWNER, "apply", classmethod(_apply))
    if not custom_functions.SEES_EVERY_APPLY and custom_functions.Context is not None:
        patch(undo, custom_functions.Context, "__init__", _on_new_context)


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = None
    if torch.is_grad_enabled() and recording.active and not session.pauses:
        with contained(_DOING):
            if is_checkable(function) and (given := by_position(function, args, kwargs)):
                call = SeenCall(function, given, Modes.now(), sys._getframe().f_back)
    try:
        returned = unpatched_apply(function, kwargs)(*args)
    except BaseException as error:
        hide_own_frames(error)
        raise
    if call is not None:
        with contained(_DOING):
            call.end(returned)
    return returned


_apply.__name__ = "apply"  # dynamo and pickle know a bound one by its name
dynamo.hide(_apply, and_callees=False)


def _on_new_context(node: Any) -> None:
    """Catch the call of a built-in `apply` that was bound to a name before `_apply` took its place.

    Its context is the first thing that Python sees of it, and is not told the arguments.
    """
    if torch.is_grad_enabled() and recording.active and not session.pauses:
        with contained(_DOING):
            caller, function = sys._getframe().f_back, function_of(node)
            if not (caller and caller.f_code is _apply.__code__) and is_checkable(function):
                _NextForward.wrap(function, partial(_forward, node, Modes.now()))


dynamo.hide(_on_new_context)


def _forward(
    node: Any, modes: Modes, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    call = None
    with contained(_DOING):
        inputs = args[1:] if args and args[0] is node else args
        call = SeenCall(function_of(node), (inputs, kwargs), modes, sys._getframe().f_back)
    try:
        returned = forward(*args, **kwargs)
    except BaseException as error:
        hide_own_frames(error)
        raise
    if call is not None:
        with contained(_DOING):
            call.end(returned, node)
    return returned


dynamo.hide(_forward, and_callees=False)


class _NextForward:
    """Takes the place of a class's `forward` until each waiting thread has looked that up once.

    So the class is as its author wrote it whenever the program, dynamo or a pickler looks at it.
    """

    _lock = threading.RLock()

    def __init__(self, function: Any) -> None:
        self._own = inspect.getattr_static(function, "forward")
        self._waiting: dict[int, Callable[..., Any]] = {}
        self._undo = ExitStack()
        patch(self._undo, function, "forward", self)

    @classmethod
    def wrap(cls, function: Any, around: Callable[..., Any]) -> None:
        """This thread's next lookup gives `around`, with the forward as its first argument."""
        with cls._lock:
            present = vars(function).get("forward")
            stand_in = present if isinstance(present, cls) else cls(function)
            stand_in._waiting[threading.get_ident()] = around

    def __get__(self, instance: object, owner: type) -> Any:
        with self._lock:
            around = self._waiting.pop(threading.get_ident(), None)
            if not self._waiting:
                self._undo.close()
        own = self._own
        forward = own.__get__(instance, owner) if hasattr(own, "__get__") else own
        return forward if around is None else partial(around, forward)


dynamo.hide(_NextForward.__get__)
