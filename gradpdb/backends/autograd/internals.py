"""Every private name of HIPS autograd that the backend relies on."""

import importlib.util
import inspect
import os
from functools import lru_cache
from types import FrameType, FunctionType, MethodType
from typing import Any

import numpy as np

from ...runtime.faults import UnsupportedError

try:
    from autograd import core
    from autograd.core import SparseObject, VJPNode, add_outgrads, backward_pass
    from autograd.numpy.numpy_boxes import ArrayBox
    from autograd.tracer import Box, box_types, notrace_primitives
    from autograd.util import toposort
except ImportError as error:
    raise UnsupportedError(
        f"this version of autograd is not supported ({error}); the program runs unrecorded"
    ) from None

__all__ = [
    "ArrayBox",
    "Box",
    "SparseObject",
    "VJPNode",
    "add_outgrads",
    "backward_pass",
    "box_types",
    "core",
    "notrace_primitives",
    "toposort",
]

_NODE_PARAMETERS = ["self", "value", "fun", "args", "kwargs", "parent_argnums", "parents"]
_PRIMITIVE = ArrayBox.__getitem__.__code__
_PACKAGES = ("autograd", "numpy", "scipy")
_OP_NAMES = {
    "__getitem__": "index",
    "container_take": "item",
    "array_from_args": "array",
    "_array_from_scalar_or_array": "array",
    "concatenate_args": "concatenate",
    "make_sequence": "sequence",
    "_make_dict": "dict",
    "absolute": "abs",
    "true_divide": "divide",
}


def check() -> None:
    """Raise `UnsupportedError` unless the two hooks have the shape that we replace."""
    if (
        list(inspect.signature(VJPNode.__init__).parameters) != _NODE_PARAMETERS
        or len(inspect.signature(backward_pass).parameters) != 2
        or not {"VJPNode", "backward_pass"} <= _names_used(core.make_vjp)
    ):
        raise UnsupportedError(
            "this version of autograd is not supported (VJPNode or backward_pass has changed); "
            "the program runs unrecorded"
        )


def _names_used(function: FunctionType) -> set[str]:
    code = function.__code__
    inner = [each for each in code.co_consts if inspect.iscode(each)]
    return {name for each in (code, *inner) for name in each.co_names}


def directories() -> list[str]:
    """Where autograd and the libraries that it wraps are installed."""
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    return [os.path.dirname(spec.origin) for spec in specs if spec.origin]


def unbox(value: Any) -> Any:
    while type(value) in box_types:
        value = value._value
    return value


def node_of(value: Any) -> Any:
    """The node of a box; any other value as it is."""
    return value._node if type(value) in box_types else value


def nodes_of(value: Any) -> list[Any]:
    """A box's node at each level of nesting."""
    found = []
    while type(value) in box_types:
        found.append(value._node)
        value = value._value
    return found


def densify(sparse: Any) -> Any:
    return sparse.mut_add(sparse.vs.zeros())


def raw_function(primitive: Any) -> Any:
    return getattr(primitive, "fun", primitive)


def op_name(primitive: Any) -> str:
    name = str(getattr(primitive, "__name__", "primitive"))
    return _OP_NAMES.get(name) or name.lstrip("_")


@lru_cache(maxsize=256)
def _is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _PACKAGES


def is_builtin(primitive: Any) -> bool:
    """Whether calling it again runs none of the user's code."""
    function = getattr(primitive, "fun", primitive)
    return type(function) is np.ufunc or _is_ours(getattr(function, "__module__", None))


def is_tracing_op(frame: FrameType) -> bool:
    """Whether this is a primitive's frame that has found boxes among its arguments."""
    return frame.f_code is _PRIMITIVE and (frame.f_back and frame.f_back.f_code) is _PRIMITIVE


def traced_argument(make_vjp: FrameType) -> tuple[Any, Any]:
    """From the frame that makes a root node: the argument, and its name or names if known."""
    if make_vjp.f_code is not core.make_vjp.__code__:
        return None, None
    variables = make_vjp.f_locals
    return variables.get("x"), _parameter(variables.get("fun"), 0)


def _parameter(function: Any, argnum: Any) -> str | tuple[Any, ...] | None:
    """Look through autograd's wrappers for the user's name for a parameter."""
    if type(argnum) in (tuple, list):
        return tuple(_parameter(function, each) for each in argnum)
    if type(function) is MethodType:
        function, argnum = function.__func__, argnum + 1
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    if not str(function.__globals__.get("__name__")).startswith("autograd."):
        return code.co_varnames[argnum] if 0 <= argnum < code.co_argcount else None
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    if "fun" not in cells:
        return None
    if code.co_name == "unary_f" and "argnum" in cells:
        argnum = cells["argnum"].cell_contents
    return _parameter(cells["fun"].cell_contents, argnum)
