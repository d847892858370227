"""An op has raised: find out whether that was because of a bad operand."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..compat import messages
from ..record import ops
from ..record.links import Link, urgency
from ..record.recording import recording
from ..tensors import FLOATS, quiet
from . import derived
from .births import HARMLESS

_ATTRIBUTE = "_gradpdb_refused"
#: They raise because of what an earlier op found, which it hands them as integers or booleans.
_REPORTERS = ("linalg_check_errors", "assert_async")


class _Refused:
    """Rides on the exception. It is left behind if that is sent to another process."""

    def __init__(self, link: Link) -> None:
        self.link = link

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def note(op: ops.Op, args: Sequence[Any], kwargs: dict[str, Any], error: Exception) -> None:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return
    if recording.checks.waiting:
        recording.checks.flush()
    with quiet():
        suspects = {
            id(tensor): found.link
            for tensor in derived.tensors_among([*args, *kwargs.values()])
            if (found := derived.behind(tensor, is_cast=True)) is not None
            and (found.is_cast or op.name in _REPORTERS)
        }
        if suspects and not _raises_anyway(op, args, kwargs, set(suspects), error):
            vars(error)[_ATTRIBUTE] = _Refused(min(suspects.values(), key=urgency))


def link_of(error: BaseException) -> Link | None:
    refused = vars(error).get(_ATTRIBUTE)
    return None if refused is None else refused.link  # type: ignore[no-any-return]


def _raises_anyway(
    op: ops.Op, args: Sequence[Any], kwargs: dict[str, Any], bad: set[int], error: Exception
) -> bool:
    """With harmless numbers in place of the bad ones, as it would for shapes that do not fit."""
    if isinstance(error, torch.linalg.LinAlgError) or op.name in _REPORTERS:
        return False  # any stand-in might be singular too

    def clean(value: Any) -> Any:
        if type(value) in (list, tuple):
            return [clean(each) for each in value]
        if isinstance(value, torch.Generator):
            return None
        if not isinstance(value, Tensor):
            return value
        if id(value) not in bad:
            return value.clone() if op.writes else value
        if value.dtype in FLOATS:
            return value.nan_to_num(HARMLESS, HARMLESS, HARMLESS)
        return torch.zeros_like(value)

    tensors = derived.tensors_among(args)
    devices = list({each.device.index or 0 for each in tensors if each.is_cuda})
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        try:
            op.call(*clean(args), **{name: clean(value) for name, value in kwargs.items()})
        except Exception as again:
            return messages.gist_of(again) == messages.gist_of(error)
    return False
