"""Watch some ops whole that torch builds out of other ops, with the dispatch mode off inside.

Some take another algorithm under any mode, and would give other bits. The rest are many small ops
for one call of the program's: watching each would cost more and name the same line.
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from ... import session
from ...faults import report_fault
from . import ops, private, tokens
from .forward import recorder
from .tensors import PLAIN_TYPES, quiet

MODE_SENSITIVE = ("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals", "matmul")
MANY_SMALL = (
    *("linear", "dropout", "batch_norm", "scaled_dot_product_attention"),
    *("rnn_tanh_cell", "rnn_relu_cell", "gru_cell", "lstm_cell"),
)


def install(undo: ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(private.destroy, library)
    with warnings.catch_warnings(action="ignore"):
        for name in MODE_SENSITIVE + MANY_SMALL:
            kernel = _whole(getattr(torch.ops.aten, name).default)
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl(name, kernel, key)


def _whole(func: Any) -> Callable[..., Any]:
    op = ops.describe(func)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        # With a subclass, a transform or another mode, torch takes the other algorithm anyway.
        if not (_are_plain(args) and private.pop_if_alone(recorder)):
            return private.call_composite(func, *args, **kwargs)
        tokens.whole[thread := get_ident()] = None
        try:
            result = private.call_composite(func, *args, **kwargs)
            if recorder.active and not session.pauses and result is not args[0]:
                try:
                    with quiet():
                        recorder.observe(op, args, kwargs, result, None)
                except Exception as error:
                    report_fault("recording an op", error)
            return result
        finally:
            tokens.whole.pop(thread, None)
            private.push_mode(recorder)

    private.hide_from_dynamo(kernel)
    return kernel


def _are_plain(args: tuple[Any, ...]) -> bool:
    for value in args:
        if type(value) not in PLAIN_TYPES and isinstance(value, Tensor):
            return False
    return not private.in_transform()
