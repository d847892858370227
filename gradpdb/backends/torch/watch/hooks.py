"""Tell a listener about its thread's backward calls, optimizer updates and scaled losses."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.amp import GradScaler

from ....runtime import session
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
_patches: list[tuple[Any, str, Any, Any]] = []


def current() -> Listener | None:
    return None if session.pauses else _local.listener


class listening:
    """A block in which a listener hears of this thread. It is entered at every step, so is lean."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def __enter__(self) -> None:
        global _listeners
        with _lock:
            if not _listeners:
                _install()
            _listeners += 1
        self._outer, _local.listener = _local.listener, self._listener

    def __exit__(self, *details: object) -> None:
        global _listeners
        _local.listener = self._outer
        with _lock:
            _listeners -= 1
            if not _listeners:
                _uninstall()


def closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    closure = kwargs.get("closure", args[0] if args else None)
    return closure if callable(closure) and not isinstance(closure, torch.nn.Module) else None


def _install() -> None:
    backward, scale, step = getattr(*private.RUN_BACKWARD), GradScaler.scale, GradScaler.step
    *patches, before, after = _wrappers(backward, scale, step, private.is_dynamo_loaded())
    _patches[:] = patches
    for owner, name, _, replacement in patches:
        setattr(owner, name, replacement)
    private.BEFORE_UPDATE[_KEY], private.AFTER_UPDATE[_KEY] = before, after


def _uninstall() -> None:
    for owner, name, original, replacement in _patches:
        if getattr(owner, name) is replacement:  # a later patch by someone else stays
            setattr(owner, name, original)
    private.BEFORE_UPDATE.pop(_KEY, None)
    private.AFTER_UPDATE.pop(_KEY, None)


@functools.lru_cache(maxsize=2)
def _wrappers(backward: Any, scale: Any, step: Any, dynamo_is_loaded: bool) -> tuple[Any, ...]:
    """The same ones at every step, or a compiled step would be compiled again."""
    watched_scale, watched_step = _scaler_methods(scale, step)
    return (
        (*private.RUN_BACKWARD, backward, _backward(backward)),
        (GradScaler, "scale", scale, watched_scale),
        (GradScaler, "step", step, watched_step),
        *_update_hooks(),
    )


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


def _backward(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    def watched_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        listener = current()
        if listener is None or private.current_task() != -1 or _is_tracing():
            return run_backward(roots, *args, **kwargs)
        run = functools.partial(run_backward, roots, *args, **kwargs)
        return listener.backward(run, roots, private.backward_arguments(args, kwargs))

    private.hide_from_dynamo(watched_backward)
    return watched_backward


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
