"""A call of the program's whose results are checked, and how to make it again."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from .arrays import floats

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

    @property
    def name(self) -> str:
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        if getattr(function, "__module__", None) == jax.pmap.__module__:
            return "pmap"
        return str(getattr(function, "__name__", type(function).__name__))

    def results(self, output: Any) -> list[Leaf]:
        parts: Sequence[tuple[Role, str, Any]] = [("output", f"{self.name}(...)", output)]
        parts = self.split(output) if self.split else parts
        return [Leaf(role, *leaf) for role, label, tree in parts for leaf in labelled(label, tree)]

    def inputs(self) -> Iterator[tuple[str, Any]]:
        names = argument_names(self.function, len(self.args))
        trees = {**dict(zip(names, self.args, strict=True)), **self.kwargs, **(self.extra or {})}
        for name, tree in trees.items():
            yield from labelled(name, tree)


def labelled(label: str, tree: Any) -> list[tuple[str, Any]]:
    return [(label + jax.tree_util.keystr(path), x) for path, x in jax.tree.leaves_with_path(tree)]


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
