"""Keep a second run apart from the program: from its devices, its output and its generators."""

import gc
import logging
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np

from ...runtime.patching import patch
from . import private


@contextmanager
def one_device() -> Iterator[None]:
    """The context in which a tape's ops are evaluated."""
    with (
        private.use_abstract_mesh(private.NO_ABSTRACT_MESH),
        private.use_concrete_mesh(private.NO_CONCRETE_MESH),
        jax.check_tracer_leaks(False),
    ):
        yield


@contextmanager
def no_full_collections() -> Iterator[None]:
    """A growing tape sets off one after another, and each searches the whole heap in vain."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 2**30)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


class _Muted:
    """A stream that drops what this thread writes, and nothing of the other threads'."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)


@contextmanager
def unobserved() -> Iterator[None]:
    """Drop what the program prints, pass its breakpoints, and put its global generators back."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        patch(undo, sys, "stdout", _Muted(sys.stdout))
        patch(undo, sys, "stderr", _Muted(sys.stderr))
        patch(undo, sys, "breakpointhook", lambda *args, **kwargs: None)
        patch(undo, logging.getLogger(private.CALLBACK_LOGGER), "disabled", True)
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        yield
