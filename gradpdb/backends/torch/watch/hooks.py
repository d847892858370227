"""Tell a listener about its thread's backward calls, optimizer updates and scaled losses."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.amp import GradScaler

from ....runtime import session
from ..backward import engine
from ..compat import autodiff, dispatch, dynamo, training
from ..compat.autodiff import BackwardCall
from ..compat.training import Arguments

_KEY = "gradpdb"


class Listener(Protocol):
    """Whoever follows a training step."""

    def backward(self, call: BackwardCall, run: Callable[[], Any]) -> Any:
        """Stands around an outermost backward call, which `run` makes."""

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> Arguments | None:
        """An optimizer's pre-hook."""

    def after_update(self, optimizer: Any) -> None: ...

    def scaled(self, scaler: GradScaler) -> None: ...

    def before_scaled_update(self, optimizer: Any) -> None:
        """A scaler may skip the update, and then no pre-hook runs."""


class _ThreadListener(threading.local):
    """The innermost listener of each thread."""

    listener: Listener | None = None


class _Hooks:
    """What is patched while any thread has a listener."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.listeners = 0
        #: Each method of `GradScaler` by name, with its replacement.
        self.patches: tuple[tuple[str, object, object], ...] = ()

    def install(self) -> None:
        engine.attach(engine.Layer.WATCH, _backward)
        self.patches, before, after = _wrappers(
            GradScaler.scale, GradScaler.step, dynamo.is_loaded()
        )
        for name, _, replacement in self.patches:
            setattr(GradScaler, name, replacement)
        training.hook_updates(_KEY, before, after)

    def uninstall(self) -> None:
        engine.detach(engine.Layer.WATCH)
        for name, original, replacement in self.patches:
            if getattr(GradScaler, name) is replacement:  # a later patch by someone else stays
                setattr(GradScaler, name, original)
        training.unhook_updates(_KEY)


_local, _hooks = _ThreadListener(), _Hooks()


def current() -> Listener | None:
    return None if session.pauses else _local.listener


class listening:
    """A block in which a listener hears of this thread. It is entered at every step, so is lean."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def __enter__(self) -> None:
        with _hooks.lock:
            if not _hooks.listeners:
                _hooks.install()
            _hooks.listeners += 1
        self._outer, _local.listener = _local.listener, self._listener

    def __exit__(self, *details: object) -> None:
        _local.listener = self._outer
        with _hooks.lock:
            _hooks.listeners -= 1
            if not _hooks.listeners:
                _hooks.uninstall()


@functools.lru_cache(maxsize=2)
def _wrappers(scale: Any, step: Any, dynamo_is_loaded: bool) -> tuple[Any, ...]:
    """The same ones at every step, or a compiled step would be compiled again."""
    watched_scale, watched_step = _scaler_methods(scale, step)
    return (("scale", scale, watched_scale), ("step", step, watched_step)), *_update_hooks()


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo must not trace a listener. Asking for that would load it, which takes seconds."""
    if not dynamo.is_loaded():
        return function
    disabled: Callable[..., Any] = torch.compiler.disable(function)
    if not dynamo.CAN_HIDE_CALLEES:
        return disabled

    def either(*args: Any) -> Any:
        return disabled(*args) if torch.compiler.is_dynamo_compiling() else function(*args)

    dynamo.hide(either)
    return either


def _backward(call: BackwardCall, proceed: Callable[[], Any]) -> Any:
    listener = _local.listener
    if listener is None or session.pauses or autodiff.current_task() != -1:
        return proceed()
    if dispatch.mode_count() and dynamo.is_compiling():  # its tensors have no values
        return proceed()
    return listener.backward(call, proceed)


def _update_hooks() -> tuple[Callable[..., Any], Callable[..., Any]]:
    def before(optimizer: Any, args: Any, kwargs: Any) -> Arguments | None:
        listener = current()
        return None if listener is None else listener.before_update(optimizer, args, kwargs)

    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        if (listener := current()) is not None:
            listener.after_update(optimizer)

    return _uncompiled(before), _uncompiled(after)


def _scaler_methods(
    scale: Callable[..., Any], step: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    @_uncompiled
    def tell(scaler: GradScaler, optimizer: Any = None) -> None:
        if (listener := current()) is not None and scaler.is_enabled():
            listener.scaled(scaler)
            if optimizer is not None:
                listener.before_scaled_update(optimizer)

    @functools.wraps(scale)
    def watched_scale(self: GradScaler, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        tell(self)
        return scaled

    @functools.wraps(step)
    def watched_step(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        tell(self, optimizer)
        return step(self, optimizer, *args, **kwargs)

    return watched_scale, watched_step
