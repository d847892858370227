"""Private names of TorchScript."""

import operator
from types import FunctionType
from typing import Any

import torch

from .lookup import exists, optional

_FOLDING = "_jit_pass_constant_propagation"
#: These trace a function, or run its ops to fold constants. Each is an owner and a name.
COMPILERS: list[tuple[Any, str]] = [
    (torch.jit._trace, "_trace_impl") if exists("jit._trace._trace_impl") else (torch.jit, "trace"),
    (torch._C.ScriptModule, "_create_method_from_trace"),
    (torch._C, "_freeze_module"),
    (torch._C, "_jit_pass_optimize_frozen_graph"),
    (torch._C, "_jit_pass_optimize_for_inference"),
    (torch._C, _FOLDING),
]
#: Calling one of these runs the interpreter.
CALLABLES = (torch._C.ScriptFunction, torch._C.ScriptMethod)
_fold = getattr(torch._C, _FOLDING, None)


def fold_constants_in_a_copy(function: Any) -> None:
    """As the interpreter does with the function itself, at its first call.

    If an op's error is left set, this raises `SystemError`. A direct call would do that only until
    Python has specialised it, and then let the error surface somewhere later.
    """
    if _fold is not None:
        operator.call(_fold, function.inlined_graph)


def is_compiled(file: str, name: str) -> bool:
    """Whether TorchScript has made its own copy of the function with this qualified name."""
    functions = list(optional("jit._state._jit_caching_layer") or ())
    for cls in optional("jit._recursive.concrete_type_store.type_store") or ():
        functions += [method for base in cls.__mro__ for method in vars(base).values()]
    codes = (each.__code__ for each in functions if type(each) is FunctionType)
    return any(
        (code.co_filename, code.co_qualname.replace(".<locals>", "")) == (file, name)
        for code in codes
    )
