"""Watch jitted functions where JAX dispatches them, so that they stay JAX's own objects.

That also covers the ones made before recording began, and `pmap`, which is built on `jit`.
"""

import functools
import itertools
import os
import sys
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ...runtime import session
from ...runtime.patching import patch
from . import checking, earlier, jaxprs, private
from .calls import CheckedCall

_OURS = os.path.dirname(__file__)
#: JAX's wrappers that stand for a function of the user's, even when that is one of JAX's ops.
_TRANSFORMED = (private.API_BOUNDARY, *private.NESTING)
#: JAX's own functions that the program jitted, as in `jit(jax.nn.softmax)`.
_adopted: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _is_the_users(function: Any) -> bool:
    """Given what a jitted function wraps: whether the program jitted it, and not JAX."""
    if type(function) is private.PjitFunction:
        return True
    for _ in range(20):
        if isinstance(function, functools.partial):
            function = function.func
            continue
        code = getattr(function, "__code__", None)
        if code is None:
            if not type(function).__module__.startswith(("jax.", "jaxlib.")):
                return True
        elif code.co_filename.startswith(_OURS) and not hasattr(function, "__wrapped__"):
            return False
        elif not code.co_filename.startswith(private.DIRECTORY) or function in _adopted:
            return True
        elif code in _TRANSFORMED:
            return not _called_by_jax()
        if (function := getattr(function, "__wrapped__", None)) is None:
            return False
    return False


def _called_by_jax() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((private.DIRECTORY, _OURS)):
        if frame.f_code.co_filename.startswith(private.OP_DIRECTORIES):
            return True
        frame = frame.f_back
    return False


def _returned(inner: Any, jitted: Callable[[], Any], args: Any, kwargs: Any, output: Any) -> None:
    if not _is_the_users(inner):
        if earlier.may_concern(getattr(inner, "__name__", ""), args, output):
            checking.follow_op(inner, args, kwargs, output)
        return
    checking.check(functools.partial(_describe, inner, jitted, args, kwargs), output, output)


def _describe(inner: Any, jitted: Callable[[], Any], args: Any, kwargs: Any) -> CheckedCall:
    function = jitted()
    again = functools.partial(function, *args, **kwargs)
    return CheckedCall(
        inner, args, kwargs, again, jaxpr=lambda: function.trace(*args, **kwargs).jaxpr.jaxpr
    )


def _is_watched(inner: Any) -> bool:
    return checking.is_outermost() or (checking.is_forgiven() and not _is_the_users(inner))


def _after_fast_call(function: Any, args: Any, kwargs: Any, output: Any) -> None:
    if (inner := getattr(function, "_fun", None)) is not None and _is_watched(inner):
        _returned(inner, lambda: function, args, kwargs, output)


def _being_called(inner: Any) -> Any:
    """The jitted function of a slow call, which JAX does not pass on: an equal one."""
    frame: Any = sys._getframe()
    while frame.f_code is not private.CACHE_MISS:
        frame = frame.f_back
    return private.rebuild_jit(inner, frame.f_locals["jit_info"])


class _Undonated:
    """A jitted function that keeps its donated arguments, which a second run needs."""

    def __init__(self, donating: Any, keeping: Any) -> None:
        vars(self).update(vars(donating), _donating=donating, _keeping=keeping)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        options = session.options()
        keep = options.checks_anything and not options.keep_donation
        return (self._keeping if keep else self._donating)(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_donating"], name)

    def __repr__(self) -> str:
        return repr(self._donating)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._donating.__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._donating)

    def clear_cache(self) -> None:
        self._donating.clear_cache()
        self._keeping.clear_cache()


def install(undo: ExitStack) -> None:
    if private.UNDONATING.usable():
        _keep_arguments(undo)
    if private.FIRST_CALLS.usable():
        _check_slow_calls(undo)
    if private.LATER_CALLS.usable():
        _check_fast_calls(undo)


def _keep_arguments(undo: ExitStack) -> None:
    make_jit = private.pjit.make_jit

    def make_undonated(function: Any, **settings: Any) -> Any:
        donating = make_jit(function, **settings)
        caller: Any = sys._getframe(2)  # past `jax.jit`
        while caller.f_code is private.API_BOUNDARY:
            caller = caller.f_back
        by_jax = caller.f_code.co_filename.startswith(private.DIRECTORY)
        if type(function) is types.FunctionType and not by_jax:
            _adopted.add(function)
        if settings["donate_argnums"] in (None, (), []) and not settings["donate_argnames"]:
            return donating
        settings.update(donate_argnums=None, donate_argnames=None)
        return _Undonated(donating, make_jit(function, **settings))

    patch(undo, private.pjit, "make_jit", make_undonated)


def _check_slow_calls(undo: ExitStack) -> None:
    """JAX's hook misses a function's first call, and every call of one with effects."""
    run_python = getattr(private.pjit, private.SLOW_CALL)

    def run_slow_call(*given: Any, **named: Any) -> Any:
        fun, args, kwargs = private.parts_of_slow_call(given, named)
        if not _is_watched(fun):
            checking.state.nested += checking.state.busy and _is_the_users(fun)
            return run_python(*given, **named)
        jitted = functools.partial(_being_called, fun)
        describe = functools.partial(_describe, fun, jitted, args, kwargs)
        result = checking.run_outermost(describe, run_python, given, named)
        _returned(fun, jitted, args, kwargs, result[0])
        # No hook hears of a fast call that raises, so a function that may raise is kept slow.
        may_raise = jaxprs.calls_back(private.jaxpr_of_slow_call(result))
        return private.without_fast_path(result) if may_raise else result

    patch(undo, private.pjit, private.SLOW_CALL, run_slow_call)


def _check_fast_calls(undo: ExitStack) -> None:
    _set_hook()
    undo.callback(_remove_hook)
    # The hook is that of `jax_debug_nans`, which JAX's own functions switch off for a moment.
    for setting, name in itertools.product(private.DEBUG_SETTINGS, private.SETTING_HOOKS):
        update = getattr(setting, name)
        setattr(setting, name, functools.partial(_then_set_hook, update))
        undo.callback(setattr, setting, name, update)


def _set_hook() -> None:
    """While `jax_debug_nans` is on, it keeps the hook: it raises first in any case."""
    if private.post_hook.get_global() is None:
        private.post_hook.set_global(_after_fast_call)
    if private.post_hook.get_local() is None and private.post_hook.get_global() is _after_fast_call:
        private.post_hook.set_local(private.UNSET)


def _then_set_hook(update: Callable[[Any], None], value: Any) -> None:
    update(value)
    _set_hook()


def _remove_hook() -> None:
    if private.post_hook.get_global() is _after_fast_call:
        private.post_hook.set_global(None)
