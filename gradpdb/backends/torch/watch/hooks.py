"""Tell a listener about its thread's backward calls, optimizer updates and scaled losses."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch.amp import GradScaler

from .... import session
from ....patching import patch
from .. import private

_KEY = "gradpdb"
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Listener(Protocol):
    def backward(self, run: Callable[[], Any], roots: Any, settings: dict[str, Any]) -> Any:
        """Stands around an outermost backward call, which `run` makes."""

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> Arguments | None:
        """An optimizer's pre-hook."""

    def after_update(self, optimizer: Any) -> None: ...

    def scaled(self, scaler: GradScaler) -> None: ...

    def before_scaled_update(self, optimizer: Any) -> None:
        """A scaler may skip the update, and then no pre-hook runs."""


class _Local(threading.local):
    listener: Listener | None = None


_local = _Local()
_lock = threading.Lock()
_listeners = 0
_undo = ExitStack()


def current() -> Listener | None:
    return None if session.pauses else _local.listener


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    global _listeners
    with _lock:
        if not _listeners:
            _install(_undo)
        _listeners += 1
    outer, _local.listener = _local.listener, listener
    try:
        yield
    finally:
        _local.listener = outer
        with _lock:
            _listeners -= 1
            if not _listeners:
                _undo.close()


def closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    closure = kwargs.get("closure", args[0] if args else None)
    return closure if callable(closure) and not isinstance(closure, torch.nn.Module) else None


def _install(undo: ExitStack) -> None:
    patch(undo, *private.RUN_BACKWARD, _backward(getattr(*private.RUN_BACKWARD)))
    scale, step = _scaler_methods(GradScaler.scale, GradScaler.step)
    patch(undo, GradScaler, "scale", scale)
    patch(undo, GradScaler, "step", step)
    before, after = _update_hooks(private.is_dynamo_loaded())
    private.BEFORE_UPDATE[_KEY], private.AFTER_UPDATE[_KEY] = before, after
    undo.callback(private.BEFORE_UPDATE.pop, _KEY, None)
    undo.callback(private.AFTER_UPDATE.pop, _KEY, None)


def _is_tracing() -> bool:
    """Whether torch is running with tensors that have no values."""
    return private.mode_count() > 0 and private.is_compiling()


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo must not trace a listener. Asking for that would load it, which takes seconds."""
    if not private.is_dynamo_loaded():
        return function
    disabled = torch.compiler.disable(function)

    def either(*args: Any) -> Any:
        return disabled(*args) if torch.compiler.is_dynamo_compiling() else function(*args)

    private.hide_from_dynamo(either)
    return either


@functools.lru_cache(maxsize=1)
def _backward(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    def watched_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        listener = current()
        if listener is None or private.current_task() != -1 or _is_tracing():
            return run_backward(roots, *args, **kwargs)
        run = functools.partial(run_backward, roots, *args, **kwargs)
        return listener.backward(run, roots, private.backward_arguments(args, kwargs))

    private.hide_from_dynamo(watched_backward)
    return watched_backward


@functools.lru_cache(maxsize=1)
def _update_hooks(dynamo_is_loaded: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def before(optimizer: Any, args: Any, kwargs: Any) -> Arguments | None:
        listener = current()
        return None if listener is None else listener.before_update(optimizer, args, kwargs)

    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        if (listener := current()) is not None:
            listener.after_update(optimizer)

    return _uncompiled(before), _uncompiled(after)


@functools.lru_cache(maxsize=1)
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
