"""A call of the program's whose results are checked, and how to make it again."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.tree_util import keystr

from ... import frames
from ...model import Stack, blamed_frame, user_frame
from . import libraries
from .arrays import floats
from .names import labelled, leaves_with_path, names_in, result_label

#: Any NaN or inf in a "gradient" or a "loss" has arrived. In an "output", it depends on its origin.
Role = Literal["gradient", "loss", "output"]
#: What the gradient that a pullback starts from is called among its inputs, and likewise for `jvp`.
COTANGENT, TANGENT = "the cotangent", "the tangent"


class Leaf(NamedTuple):
    """One array among a call's results, with what it is and what to call it."""

    role: Role
    label: str
    array: Any


@dataclass(eq=False)
class CheckedCall:
    """An outermost call of a jitted or differentiated function."""

    #: The user's function: it gives the names, and what is learned about it is filed under it.
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    again: Callable[[], Any]
    #: Splits what it returned into (role, label, pytree). By default it is all one output.
    split: Callable[[Any], Sequence[tuple[Role, str, Any]]] | None = None
    #: For a jitted function, gives its jaxpr.
    jaxpr: Callable[[], Any] | None = None
    #: Further inputs, by what to call them.
    extra: dict[str, Any] | None = None
    #: Of the program, down to the user's line that made the call. Set by `take_names_from`.
    stack: Stack = ()
    #: If a library made the call for the user: its file, and what the user calls the arrays.
    _library: str = ""
    _names: dict[int, str] = field(default_factory=dict)

    def take_names_from(self, stack: Stack) -> None:
        self.stack = to_users_line(stack)
        if len(self.stack) < len(stack):
            self._library, self._names = stack[-1].file, names_in(self.stack[-1])

    @property
    def name(self) -> str:
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        if getattr(function, "__module__", None) == jax.pmap.__module__:
            return "pmap"
        return str(getattr(function, "__name__", type(function).__name__))

    def results(self, output: Any) -> list[Leaf]:
        if self.split is None:
            updated, workspaces = self._updated(), libraries.workspaces(output)
            skipped = int(libraries.wraps_results(self._library))
            return [
                Leaf(
                    "output",
                    updated.get(keystr(path)) or result_label(self.name, path[skipped:]),
                    x,
                )
                for path, x in leaves_with_path(output)
                if not keystr(path).startswith(workspaces)
            ]
        renamed = {gradient_label(raw): gradient_label(name) for raw, name in self._renamed()}
        return [
            Leaf(role, renamed.get(label, label), array)
            for role, name, tree in self.split(output)
            for label, array in labelled(name, tree)
        ]

    def _updated(self) -> dict[str, str]:
        """By their paths among the results, the user's names for arguments that were changed."""
        if not libraries.returns_arguments(self._library):
            return {}
        leaves = labelled("", (self.args, self.kwargs))
        return {path: self._names[id(x)] for path, x in leaves if id(x) in self._names}

    def _renamed(self) -> Iterator[tuple[str, str]]:
        return ((raw, self._names[id(x)]) for raw, x in self._inputs() if id(x) in self._names)

    def inputs(self) -> Iterator[tuple[str, Any]]:
        return ((self._names.get(id(array), raw), array) for raw, array in self._inputs())

    def _inputs(self) -> Iterator[tuple[str, Any]]:
        names = argument_names(self.function, len(self.args))
        trees = {**dict(zip(names, self.args, strict=True)), **self.kwargs, **(self.extra or {})}
        for name, tree in trees.items():
            yield from labelled(name, tree)


def gradient_label(name: str) -> str:
    return f"the gradient of {name}"


def program_stack() -> Stack:
    """The running stack, without the frames of JAX and gradpdb at its end."""
    stack = frames.stack_of_frame(sys._getframe())
    frame = blamed_frame(stack)
    return () if frame is None else stack[: stack.index(frame) + 1]


def to_users_line(stack: Stack) -> Stack:
    """The stack without a library's frames at its end, unless it has no others."""
    frame = user_frame(stack)
    return stack if frame is None else stack[: stack.index(frame) + 1]


def argument_names(function: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()  # type: ignore[assignment]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"args[{i}]" for i in range(len(names), count)]


def badness(array: Any) -> tuple[bool, bool]:
    """Whether it holds NaN, and whether inf."""
    host = floats(array)
    if host is None or np.isfinite(host).all():
        return False, False
    return bool(np.isnan(host).any()), bool(np.isinf(host).any())
