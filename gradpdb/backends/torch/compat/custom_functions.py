"""Private names for standing in the way of a custom `Function`'s `apply`."""

import inspect
from collections.abc import Callable
from functools import partial
from types import ClassMethodDescriptorType
from typing import Any

from torch.autograd import Function

from .autodiff import PythonNode
from .lookup import optional

_BUILT_IN_APPLY = vars(PythonNode)["apply"]
#: Up to torch 2.13, `Function.apply` is written in Python and calls that of its base class. A patch
#: there also sees an `apply` that was bound before recording. Later ones are built in.
SEES_EVERY_APPLY = not isinstance(vars(Function)["apply"], ClassMethodDescriptorType)
#: The class whose `apply` to patch.
APPLY_OWNER: Any = (
    optional("autograd.function._SingleLevelFunction") if SEES_EVERY_APPLY else Function
)
#: The built-in `apply` makes an instance of a subclass, and then looks up the function's `forward`.
Context: Any = optional("autograd.function.BackwardCFunction")


def unpatched_apply(function: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    return partial(_BUILT_IN_APPLY.__get__(None, function), **kwargs)


def function_of(node: Any) -> Any:
    return node._forward_cls


def takes_context(function: Any) -> bool:
    """Whether its forward's first parameter is the context, and no input."""
    return function.setup_context is Function.setup_context


def by_position(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments in the order of their gradients. None if the forward does not take them."""
    if not kwargs:
        return args, kwargs
    context = (None,) if takes_context(function) else ()
    try:
        bound = inspect.signature(function.forward).bind(*context, *args, **kwargs)
    except TypeError:
        return None
    if bound.kwargs:  # they may come after one that was left out
        bound.apply_defaults()
    return bound.args[len(context) :], bound.kwargs
