"""The one wrapper of torch's backward engine. Whoever stands around backward calls does so here.

It is in place only while some layer has a handler.
"""

import threading
from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache, partial
from typing import Any

from ....runtime.faults import hide_own_frames
from ..compat import autodiff, dynamo
from ..compat.autodiff import BackwardCall

#: Given a call and a function that makes it, through the layers further in; gives its results.
Handler = Callable[[BackwardCall, Callable[[], Any]], Any]


class Layer(IntEnum):
    """From the engine outwards."""

    RECORDING = 0
    WATCH = 1
    EAGER_RERUN = 2


class _Wrapping:
    """Not part of the `Recording`: watch mode uses it while nothing is recorded."""

    def __init__(self) -> None:
        self.handlers: list[Handler | None] = [None] * len(Layer)
        self.original: Callable[..., Any] | None = None
        self.lock = threading.Lock()


_wrapping = _Wrapping()


def attach(layer: Layer, handler: Handler) -> None:
    with _wrapping.lock:
        _wrapping.handlers[layer] = handler
        if _wrapping.original is None:
            _wrapping.original = original = getattr(*autodiff.RUN_BACKWARD)
            setattr(*autodiff.RUN_BACKWARD, _wrapper_of(original))


def detach(layer: Layer) -> None:
    with _wrapping.lock:
        _wrapping.handlers[layer] = None
        if _wrapping.original is not None and not any(_wrapping.handlers):
            original, _wrapping.original = _wrapping.original, None
            # A later patch by someone else stays.
            if getattr(*autodiff.RUN_BACKWARD) is _wrapper_of(original):
                setattr(*autodiff.RUN_BACKWARD, original)


@lru_cache(maxsize=4)
def _wrapper_of(original: Callable[..., Any]) -> Callable[..., Any]:
    """The same function each time: a new one would make a compiled step compile again."""

    def wrapped_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if _wrapping.original is not original:  # left under someone else's patch
            return original(roots, *args, **kwargs)
        # Dynamo must not trace the handlers, but still compiles what the engine itself calls.
        compiler = dynamo.set_compiler(None)
        try:
            engine = original if compiler is None else dynamo.under(compiler, original)
            call = autodiff.backward_call(roots, *args, **kwargs)
            proceed = partial(engine, roots, *args, **kwargs)
            for handler in filter(None, _wrapping.handlers):
                proceed = partial(handler, call, proceed)
            return proceed()
        except BaseException as error:
            hide_own_frames(error)
            raise
        finally:
            dynamo.set_compiler(compiler)

    dynamo.hide(wrapped_backward, and_callees=False)
    return wrapped_backward
