"""Stand-ins for `grad` and the other transformations, which check an outermost call's result."""

import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import jax

from ...frames import owner_of
from ...runtime.patching import patch
from . import checking, libraries, private
from .calls import COTANGENT, TANGENT, CheckedCall, Role, argument_names, gradient_label

Parts = list[tuple[Role, str, Any]]

#: The bodies in which a derivative or a jitted call was seen. JAX traces a loop's body only once.
_checked_bodies: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _gradients(function: Any, argnums: Any, count: int, gradient: Any) -> Parts:
    names = argument_names(function, count)
    if not isinstance(gradient, tuple) or not hasattr(argnums, "__iter__"):
        argnums, gradient = (argnums,), (gradient,)
    pairs = zip(argnums, gradient, strict=True)
    return [("gradient", gradient_label(names[number]), tree) for number, tree in pairs]


def _derivative(transform: Callable[..., Any]) -> Callable[..., Any]:
    """For `grad`, `value_and_grad`, `jacrev`, `jacfwd` and `hessian`."""
    with_value = transform.__name__ == "value_and_grad"
    by_argument = transform.__name__.endswith("grad")

    def transformed(
        fun: Any, argnums: Any = 0, has_aux: bool = False, *rest: Any, **more: Any
    ) -> Any:
        real = transform(fun, argnums, has_aux, *rest, **more)

        def counted(output: Any) -> tuple[Any, Any]:
            """The loss and the gradient, without the auxiliary data."""
            if with_value:
                loss, gradient = output[0][0] if has_aux else output[0], output[1]
            else:
                loss, gradient = None, output[0] if has_aux else output
            beside_logs = more.get("with_logs") and (with_value or not has_aux)
            return loss, gradient[0] if beside_logs else gradient

        def split(count: int, output: Any) -> Parts:
            loss, gradient = counted(output)
            if not by_argument:
                return [("gradient", f"the result of {transform.__name__}", gradient)]
            return [("loss", "the loss", loss), *_gradients(fun, argnums, count, gradient)]

        @functools.wraps(real)
        def derivative(*args: Any, **kwargs: Any) -> Any:
            if not checking.is_outermost():
                checking.state.nested += 1
                return real(*args, **kwargs)
            again = libraries.repeatable(fun, partial(real, *args, **kwargs))
            describe = partial(CheckedCall, fun, args, kwargs, again, partial(split, len(args)))
            output = checking.run_outermost(describe, real, args, kwargs)
            checking.check(describe, output, counted(output))
            return output

        return derivative

    return transformed


def _jvp(real: Callable[..., Any]) -> Callable[..., Any]:
    def split(output: Any) -> Parts:
        return [("loss", "jvp's primal", output[0]), ("gradient", "jvp's tangent", output[1])]

    def jvp(fun: Any, primals: Any, tangents: Any, has_aux: bool = False) -> Any:
        args = fun, primals, tangents, has_aux
        if not checking.is_outermost():
            checking.state.nested += 1
            return real(*args)
        call = partial(CheckedCall, fun, primals, {}, partial(real, *args), split)
        describe = partial(call, extra={TANGENT: tangents})
        output = checking.run_outermost(describe, real, args, {})
        checking.check(describe, output, output[:2])
        return output

    return jvp


class _Pullback(partial):  # type: ignore[type-arg]
    """Takes the place of the function inside JAX's own `VJP`, which so stays the same pytree."""

    forward: Callable[[], Any]
    function: Any
    primals: tuple[Any, ...]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        real = super().__call__(*args, **kwargs)
        if not (private.is_plain_pullback(args) and checking.is_outermost()):
            checking.state.nested += 1
            return real
        return partial(self._pull, real)

    def _pull(self, real: Callable[[Any], Any], cotangent: Any) -> Any:
        count = len(self.primals)
        split = partial(_gradients, self.function, range(count), count)
        call = partial(
            CheckedCall, self.function, self.primals, {}, lambda: self.forward()[1](cotangent)
        )
        describe = partial(call, split, extra={COTANGENT: cotangent})
        output = checking.run_outermost(describe, real, (cotangent,), {})
        checking.check(describe, output, output)
        return output


class _PartialPullback(_Pullback):
    """The same where a pullback is a `Partial`, whose function takes the cotangent last."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        real = partial(partial.__call__, self, *args[:-1], **kwargs)
        if checking.is_outermost():
            return self._pull(real, args[-1])
        checking.state.nested += 1
        return real(args[-1])


def _vjp(real: Callable[..., Any]) -> Callable[..., Any]:
    def vjp(fun: Any, *primals: Any, **settings: Any) -> Any:
        if not checking.is_outermost():
            checking.state.nested += 1
            return real(fun, *primals, **settings)
        forward = partial(real, fun, *primals, **settings)
        output = checking.run_outermost(
            partial(CheckedCall, fun, primals, {}, forward), forward, (), {}
        )
        if not private.PULLBACKS.usable():
            return output
        pullback: _Pullback
        if isinstance(output[1], jax.tree_util.Partial):
            pullback = _PartialPullback(output[1].func)
            output = output[0], jax.tree_util.Partial(pullback, *output[1].args), *output[2:]
        else:
            inner = output[1].fun
            pullback = output[1].fun = _Pullback(inner.func, *inner.args, **inner.keywords)
        pullback.forward = forward
        pullback.function, pullback.primals = fun, primals
        return output

    return vjp


def _around(real: Any, body: Any, args: Any, kwargs: Any, signature: Any) -> Any:
    """Call a map or a loop. It is checked if it holds something that would be on its own."""
    before = checking.state.nested
    describe = partial(_describe, body, signature, args, kwargs, partial(real, *args, **kwargs))
    output = checking.run_outermost(describe, real, args, kwargs)
    holds_one = checking.state.nested != before
    with suppress(TypeError):  # it takes no weak reference
        if holds_one:
            _checked_bodies.add(body)
        holds_one = body in _checked_bodies
    if holds_one:
        checking.check(describe, output, output)
    return output


def _describe(body: Any, signature: Any, args: Any, kwargs: Any, again: Any) -> CheckedCall:
    inputs = dict(zip(argument_names(signature, len(args)), args, strict=True))
    return CheckedCall(body, (), kwargs, again, extra=inputs)


def _vmap(transform: Callable[..., Any]) -> Callable[..., Any]:
    def vmap(fun: Any, *settings: Any, **more: Any) -> Any:
        real = transform(fun, *settings, **more)

        @functools.wraps(real)
        def mapped(*args: Any, **kwargs: Any) -> Any:
            if not checking.is_outermost():
                return real(*args, **kwargs)
            return _around(real, fun, args, kwargs, fun)

        return mapped

    return vmap


def _loop(position: int, keyword: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def loop(*args: Any, **kwargs: Any) -> Any:
        if not checking.is_outermost():
            return real(*args, **kwargs)
        body = args[position] if position < len(args) else kwargs.get(keyword)
        return _around(real, body, args, kwargs, real)

    return loop


def _shard_map(transform: Callable[..., Any]) -> Callable[..., Any]:
    def shard_map(f: Any = None, /, **settings: Any) -> Any:
        if f is None:
            return partial(shard_map, **settings)
        real = transform(f, **settings)

        @functools.wraps(real)
        def sharded(*args: Any) -> Any:
            if not checking.is_outermost():
                checking.state.nested += 1
                return real(*args)
            describe = partial(CheckedCall, f, args, {}, partial(real, *args))
            output = checking.run_outermost(describe, real, args, {})
            checking.check(describe, output, output)
            return output

        return sharded

    return shard_map


def _unchecked_pmap(real: Callable[..., Any]) -> Callable[..., Any]:
    def pmap(*args: Any, **kwargs: Any) -> Any:
        private.PMAP.usable()
        return real(*args, **kwargs)

    return pmap


_STAND_INS: list[tuple[Any, str, Callable[[Any], Any]]] = [
    *((jax, name, _derivative) for name in ("grad", "value_and_grad", "jacrev", "jacfwd")),
    (jax, "jacobian", _derivative),
    (jax, "hessian", _derivative),
    (jax, "jvp", _jvp),
    (jax, "vjp", _vjp),
    # A `grad` made before recording began finds this one when it is called.
    (private.api, "vjp", _vjp),
    (jax, "vmap", _vmap),
    (jax, "shard_map", _shard_map),
    (jax.lax, "scan", partial(_loop, 0, "f")),
    (jax.lax, "map", partial(_loop, 0, "f")),
    (jax.lax, "while_loop", partial(_loop, 1, "body_fun")),
    (jax.lax, "fori_loop", partial(_loop, 2, "body_fun")),
    *([(jax, "pmap", _unchecked_pmap)] if private.PMAP.missing else []),
]


def install(undo: ExitStack) -> None:
    replaced: dict[int, Any] = {}
    for module, name, make in _STAND_INS:
        if (real := getattr(module, name, None)) is None:
            continue
        if id(real) not in replaced:
            replaced[id(real)] = stand_in = functools.wraps(real)(make(real))
            stand_in.__module__ = module.__name__  # where pickle looks it up
        patch(undo, module, name, replaced[id(real)])
    for module in _running_modules():  # after `from jax import grad`
        for name, value in list(vars(module).items()):
            if id(value) in replaced:
                patch(undo, module, name, replaced[id(value)])


def _running_modules() -> list[Any]:
    """The user's modules that have a frame on the stack, and the script."""
    names = {"__main__"}
    frame: Any = sys._getframe()
    while frame is not None:
        if owner_of(frame.f_code.co_filename) == "user":
            names.add(frame.f_globals.get("__name__"))
        frame = frame.f_back
    return [sys.modules[name] for name in names if sys.modules.get(name) is not None]
