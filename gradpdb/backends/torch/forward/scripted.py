"""Run TorchScript's interpreter, which does not expect an op's error to come from Python."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from ....runtime import session
from ....runtime.faults import hide_own_frames
from ....runtime.patching import patch
from ..compat import dispatch, dynamo, messages, script
from ..record.recording import recording
from .op_mode import recorder

#: A cache of `_must_run_unwatched`.
_known: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def install(undo: ExitStack) -> None:
    for cls in script.CALLABLES:
        patch(undo, cls, "__call__", _interpreting(cls.__call__))


def _interpreting(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def call_script(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if dispatch.is_alone(recorder) and _must_run_unwatched(function):
                with dispatch.without_mode(recorder):
                    return call(function, *args, **kwargs)
            recording.op_error = None
            return call(function, *args, **kwargs)
        except BaseException as error:
            if type(error) is RuntimeError and recording.op_error is not None:
                messages.restore_in_script_error(error, *recording.op_error)
            hide_own_frames(error)
            raise

    dynamo.hide(call_script, and_callees=False)
    return call_script


def _must_run_unwatched(function: Any) -> bool:
    """Whether it has an op on constants that raises, as a branch that is never taken may.

    The interpreter tries such ops ahead of time, and drops their errors. One that came through the
    dispatch mode would stay set, and break whatever Python runs next.
    """
    if function not in _known:
        recording.op_error = None
        with session.paused(), suppress(SystemError, RuntimeError):
            script.fold_constants_in_a_copy(function)
        _known[function] = recording.op_error is not None
    return _known[function]
