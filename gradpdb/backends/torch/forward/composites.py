"""Watch some ops whole that torch builds out of other ops, with the dispatch mode off inside.

Some take another algorithm under any mode, and would give other bits. The rest are many small ops
for one call of the program's: watching each would cost more and name the same line.
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .... import frames
from ....runtime import session
from ....runtime.faults import contained, report_fault
from ..compat import devices, dispatch, dynamo
from ..record import ops
from ..record.recording import recording
from ..tensors import PLAIN_TYPES, quiet
from . import writes
from .op_mode import leaving_op, recorder

MODE_SENSITIVE = ("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals", "matmul", "max_pool1d")
MANY_SMALL = (
    *("linear", "dropout", "batch_norm", "scaled_dot_product_attention"),
    *("rnn_tanh_cell", "rnn_relu_cell", "gru_cell", "lstm_cell"),
)
_PLAIN = frozenset((*PLAIN_TYPES, bool, int, float, type(None)))
_OPS = [getattr(torch.ops.aten, name).default for name in MODE_SENSITIVE + MANY_SMALL]


class _Kernels:
    """The library that holds gradpdb's kernels, while they are registered."""

    library: torch.library.Library | None = None

    def clear(self) -> None:
        """Torch would free a kernel under a thread that is entering it.

        So while another thread may be in torch, the kernels stay, and only pass calls on.
        """
        others = [frame for thread, frame in sys._current_frames().items() if thread != get_ident()]
        if self.library is not None and not any(map(_may_be_in_torch, others)):
            dispatch.destroy(self.library, _OPS)
            self.library = None


def install(undo: ExitStack) -> None:
    kernels = recording.feature(_Kernels)
    if kernels.library is not None:
        return
    kernels.library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for func in _OPS:
            kernel = _whole(func)
            for key in devices.AUTOGRAD_KEYS:
                kernels.library.impl(func, kernel, key)


def _may_be_in_torch(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_users = frames.owner_of(frame.f_code.co_filename) == "user"
    return is_users or package in ("torch", "gradpdb") or "torch" in frame.f_globals


def _whole(func: Any) -> Callable[..., Any]:
    op = ops.describe(func)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        # With a subclass, a transform or another mode, torch takes the other algorithm anyway.
        if not (dispatch.mode_count() and _are_plain(args) and dispatch.pop_if_alone(recorder)):
            try:
                return dispatch.call_composite(func, *args, **kwargs)
            except BaseException as error:
                leaving_op(error)
                raise
        recording.nodes.shared_snapshots[thread := get_ident()] = None
        try:
            if op.statistics_at and recording.checks.has_seen_buffers():
                with contained("recording a write"), dispatch.no_torch_function():
                    writes.before_statistics(op, args)
            result = dispatch.call_composite(func, *args, **kwargs)
            if recording.active and not session.pauses and result is not args[0]:
                try:
                    if _is_only_noted(args[0]):
                        recorder.observe(op, args, kwargs, result, None)
                    else:
                        with quiet():
                            recorder.observe(op, args, kwargs, result, None)
                except Exception as error:
                    report_fault("recording an op", error)
            return result
        except BaseException as error:
            leaving_op(error)
            raise
        finally:
            recording.nodes.shared_snapshots.pop(thread, None)
            dispatch.push_mode(recorder)

    dynamo.hide(kernel)
    return kernel


def _is_only_noted(operand: Tensor) -> bool:
    """Whether to observe an op on it runs no other op, and calls no function mode."""
    if recording.sizes.is_on or dispatch.has_function_mode():
        return False
    return recording.checks.forced or not operand.is_cpu


def _are_plain(args: tuple[Any, ...]) -> bool:
    is_plain = _PLAIN.issuperset(map(type, args)) or not any(
        type(each) not in PLAIN_TYPES and isinstance(each, Tensor) for each in args
    )
    return is_plain and not dispatch.in_transform()
